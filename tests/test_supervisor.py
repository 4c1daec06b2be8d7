"""The agent behaves under `run` as it would alone. With real processes."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from supervised import PIPES, RUN, agent, recorded, run, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
WAITS = "print(os.getpid()); time.sleep(30)"


def test_bytes_stdin_and_status_pass_unchanged():
    data = bytes(range(256)) * 999
    done = run(agent("os.write(2, b'e\\xff'); os.system('cat'); sys.exit(7)"), input=data)
    assert (done.returncode, done.stdout, done.stderr[:2]) == (7, data, b"e\xff")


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


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGALRM"])
def test_a_signal_that_the_agent_handles_reaches_it(name):
    code = f"import signal; signal.signal(signal.{name}, lambda *_: sys.exit(9)); {WAITS}"
    child = subprocess.Popen(agent(code, "--stall", "60"), **PIPES)
    child.stdout.readline()
    child.send_signal(getattr(signal, name))
    child.communicate()
    assert child.returncode == 9


def test_a_script_with_no_shebang_runs_as_it_would_in_a_shell():
    Path("plain").write_text("echo $1")
    Path("plain").chmod(0o755)
    assert run([*RUN, "--", "./plain", "hello"]).stdout == b"hello\n"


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
    wait_for(lambda: path.exists() and path.read_text().endswith("end"))
    assert re.fullmatch(r"late (\[redacted:\w+\]\n){2}end", path.read_text())
    assert (done.stdout, path.stat().st_mode & 0o777) == (b"early\n", 0o600)
    assert (path.parent / ".gitignore").read_text() == "*\n"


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
    wait_for(lambda: not list(Path(os.environ["TMPDIR"]).iterdir()))


def test_no_command():
    assert run([*RUN, "--"]).returncode == 2
    assert run([*RUN, sys.executable, "-c", "print(1)"]).stdout == b"1\n"
