"""The agent behaves under `run` as it would alone. Real processes, and a real pty."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from supervised import PIPES, RUN, agent, recorded, run, wait_for

import lastsignal

pty = pytest.importorskip("pty")
WAITS = "print(os.getpid()); time.sleep(30)"


class Terminal:
    def __init__(self, command):
        self.pid, self.end = pty.fork()
        if not self.pid:
            os.execv(command[0], command)
        self.seen = b""

    def expect(self, text):
        while text not in self.seen:
            self.seen += os.read(self.end, 999)

    def status(self):
        try:
            self.expect(b"the end of the stream")
        except OSError:
            os.close(self.end)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def test_bytes_stdin_and_status_pass_unchanged():
    data = bytes(range(256)) * 999
    done = run(agent("os.write(2, b'e\\xff'); os.system('cat'); sys.exit(7)"), input=data)
    assert (done.returncode, done.stdout, done.stderr[:2]) == (7, data, b"e\xff")


def test_a_prompt_shows_before_its_answer_and_the_autopsy_is_in_colour():
    terminal = Terminal(agent("print('hello', input('name? ')); open('/dev/tty'); sys.exit(3)"))
    terminal.expect(b"name? ")
    os.write(terminal.end, b"Ada\n")
    terminal.expect(b"hello Ada")
    assert (terminal.status(), b"\x1b[1;38;5;214m" in terminal.seen) == (3, True)


def test_ctrl_c_arrives_once():
    code = """
        import signal
        got = []
        signal.signal(signal.SIGINT, lambda *_: got.append(1))
        print("ready")
        while not got: time.sleep(0.01)
        time.sleep(0.3)
        print("got", len(got))
    """
    terminal = Terminal(agent(code))
    terminal.expect(b"ready")
    os.write(terminal.end, b"\x03")
    assert (terminal.status(), b"got 1" in terminal.seen) == (0, True)


@pytest.mark.parametrize(
    ("number", "status", "fate"),
    [("SIGTERM", 143, "killed"), ("SIGHUP", 129, "killed"), ("SIGINT", -2, None)],
)
def test_signals_are_forwarded(number, status, fate):
    child = subprocess.Popen(agent(WAITS), **PIPES, start_new_session=True)
    child.stdout.readline()
    child.send_signal(getattr(signal, number))
    child.communicate()
    assert (child.returncode, recorded().cause) == (status, fate)


def test_an_ignored_signal_stays_ignored():
    command = agent("import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)")
    assert run(["nohup", *command]).stdout == b"True\n"


def test_merged_streams_keep_their_order():
    command = agent("for n in range(999): os.write(1 + n % 2, b'%d\\n' % n)")
    out = run(command, stderr=subprocess.STDOUT).stdout
    assert out.split()[:999] == [b"%d" % n for n in range(999)]


def test_a_reader_that_leaves_stops_the_agent():
    child = subprocess.Popen([*RUN, "--", "yes"], **PIPES)
    child.stdout.readline()
    child.stdout.close()
    assert (child.wait(20), recorded().cause) == (141, None)


def test_a_command_that_cannot_start():
    Path("plain").touch()
    assert [run([*RUN, "--", name]).returncode for name in ("./absent", "./plain")] == [127, 126]


def test_a_grandchild_that_holds_the_pipe_causes_no_hang_and_no_loss():
    code = """
        import subprocess
        print(subprocess.Popen(["sleep", "99"]).pid)
        sys.stdout.write("x" * 300_000)
    """
    child = subprocess.Popen(agent(code), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    grandchild = int(child.stdout.readline())
    try:
        assert (len(child.stdout.read()), child.wait(20)) == (300_000, 0)
    finally:
        os.kill(grandchild, signal.SIGKILL)


def test_a_helper_that_outlives_the_agent_still_reaches_a_file():
    with open("out", "wb") as out:
        command = [*RUN, "--", "sh", "-c", "(sleep 2; echo late) & echo early"]
        run(command, stdout=out, stderr=subprocess.DEVNULL)
    wait_for(lambda: Path("out").read_text() == "early\nlate\n")


def test_what_comes_too_late_for_a_pipe_is_kept_in_a_private_file():
    late = "until [ -e go ]; do sleep 0.05; done; echo late $DEPLOY_TOKEN; "
    for line in ("-----BEGIN PRIVATE KEY-----", "MIIEvQIBADAN", "-----END PRIVATE KEY-----"):
        late += f"sleep 0.1; echo '{line}'; "
    late += "printf end"
    environ = os.environ | {"DEPLOY_TOKEN": "Zq7Xk29vLm4T"}
    try:
        done = run([*RUN, "--", "sh", "-c", f"({late}) & echo early"], env=environ)
    finally:
        Path("go").touch()
    path = Path(re.search(r"is in (\S+)", done.stderr.decode())[1])
    wait_for(lambda: path.exists() and path.read_text() == "late [redacted]\n[redacted]\nend")
    assert (done.stdout, path.stat().st_mode & 0o777) == (b"early\n", 0o600)
    assert (path.parent / ".gitignore").read_text() == "*\n"


def test_a_guard_spares_a_process_that_has_taken_over_an_id():
    known = [(10, "monday"), (11, "monday"), (12, "monday")]
    table = {(11, "friday"): 1, (20, "friday"): 11, (12, "monday"): 1, (21, "friday"): 12}
    assert lastsignal.with_descendants(known, table) == [(12, "monday"), (21, "friday")]


def test_a_guard_stops_what_a_launcher_started():
    agent("print(os.getpid()); time.sleep(30)")
    done = run([*RUN, "--timeout", "1", "--", "sh", "-c", f"{sys.executable} agent.py; echo"])
    state = Path(f"/proc/{int(done.stdout)}/stat")
    assert done.returncode == 124
    assert not state.exists() or ") Z " in state.read_text()


def test_a_non_blocking_stdout_loses_nothing():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    child = subprocess.Popen(agent("print('x' * 999_999)"), stdout=writer)
    os.close(writer)
    with open(reader, "rb") as stream:
        assert (len(stream.read()), child.wait()) == (1_000_000, 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_fails():
    with open("/dev/full", "w") as full:
        done = run([*RUN, "--", "echo", "hello"], stdout=full)
    assert (done.returncode, b"No space" in done.stderr) == (1, True)


def test_inherited_descriptors_stay_open():
    reader, writer = os.pipe()
    run(agent(f"os.write({writer}, b'hi')"), pass_fds=[writer])
    os.close(writer)
    with open(reader, "rb") as stream:
        assert stream.read() == b"hi"


def test_memory_stays_flat_under_one_endless_line():
    def peak(megabytes):
        command = agent(f"for _ in range({megabytes}): os.write(1, b'{{' * 2**20)")
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        usage, child.returncode = os.wait4(child.pid, 0)[2], 0
        return usage.ru_maxrss

    assert peak(300) < peak(1) * 1.5


def test_the_trace_survives_kill_9_and_no_capture_is_left():
    command = agent("print('[tool_call] tool=load'); " + WAITS)
    child = subprocess.Popen(command, **PIPES)
    child.stdout.readline()
    pid = int(child.stdout.readline())
    wait_for(lambda: "tool_call" in Path("trace.jsonl").read_text())
    child.kill()
    os.kill(pid, signal.SIGKILL)
    child.communicate()
    assert (recorded().verdict, recorded().tool_calls) == ("unfinished", 1)
    wait_for(lambda: not list(Path(os.environ["TMPDIR"]).glob("*/spool")))


def test_timeout():
    done = run(agent(WAITS, "--timeout", "0.3"))
    assert (done.returncode, recorded().cause) == (124, "max_steps")


@pytest.mark.parametrize(
    "code",
    [
        "def tool():\n    time.sleep(30)\nprint(); tool()",
        "async def tool():\n    await io.sleep(30)\nimport asyncio as io; print(); io.run(tool())",
    ],
    ids=["sync", "async"],
)
def test_stall_says_where_the_agent_is_stuck(code):
    assert run(agent(code, "--stall", "0.8")).returncode == 124
    assert (recorded().cause, "agent.py:3" in recorded().summary) == ("hang", True)


def test_stall_does_not_signal_a_process_that_has_no_tap():
    assert run([*RUN, "--stall", "0.2", "--", "sleep", "30"]).returncode == 124
    assert recorded().cause == "hang"


@pytest.mark.parametrize(("page", "status"), [("1", 124), ("{n}", 0)])
def test_stop_on_loop(page, status):
    code = f"""
        for n in range(30):
            print(f"[tool_call] tool=read args={page} status=ok output=same"); time.sleep(0.02)
        time.sleep({status} and 30)
    """
    assert run(agent(code, "--stop-on-loop")).returncode == status
    assert recorded().cause == ("infinite_loop" if status else None)


def test_no_command():
    assert run([*RUN, "--"]).returncode == 2
    assert run([*RUN, sys.executable, "-c", "print(1)"]).stdout == b"1\n"
