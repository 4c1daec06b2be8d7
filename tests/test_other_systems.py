"""What macOS and Windows do otherwise than Linux, imitated. real/test_windows.py has the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from supervised import ENTRY, agent, recorded, run, wait_for
from support import ROOT, TRACES
from terminal import Terminal

import lastsignal

# XNU discards a SIGCHLD that has no handler, even while it is blocked. It has no /proc, and it
# refuses to signal a group that holds only processes that have ended.
MACOS = """
import glob, os, signal
real_wait, real_glob = signal.sigwait, glob.glob
def sigwait(wanted):
    is_ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
    return real_wait(set(wanted) - {signal.SIGCHLD} if is_ignored else wanted)
signal.sigwait = sigwait
glob.glob = lambda path, **more: [] if path.startswith("/proc") else real_glob(path, **more)
"""
REFUSED_GROUP = """
def killpg(*_):
    raise PermissionError(1, "Operation not permitted")
os.killpg = killpg
"""


def on_macos(command, more=""):
    return [MACOS + more + word if word == ENTRY else word for word in command]


def test_a_run_on_a_mac_terminal_ends_with_its_agent():
    terminal = Terminal(on_macos(agent("print('hello'); sys.exit(3)")))
    terminal.expect(b"hello")
    assert terminal.status() == 3


def test_ctrl_c_on_a_mac_terminal_ends_it():
    terminal = Terminal(on_macos(agent("print('ready'); time.sleep(60)")))
    terminal.expect(b"ready")
    terminal.type(b"\x03")
    assert terminal.status() == -2


def test_a_signal_that_a_mac_refuses_to_pass_on_loses_no_exit_status():
    code = "import signal; os.kill(os.getppid(), signal.SIGCONT); time.sleep(0.5); sys.exit(3)"
    assert Terminal(on_macos(agent(code), REFUSED_GROUP)).status() == 3


def test_with_no_proc_the_timeout_finds_the_agents_children_through_ps():
    code = """
        import subprocess
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        open("pid", "w").write(str(child.pid))
        child.wait()
    """
    assert run(on_macos(agent(code, "--timeout", "2"))).returncode == 124
    state = ["ps", "-o", "stat=", "-p", Path("pid").read_text()]
    wait_for(lambda: run(state).stdout.strip()[:1] in (b"", b"Z"))


def test_a_temporary_folder_behind_a_link_as_on_a_mac(monkeypatch):
    os.symlink(os.environ["TMPDIR"], "var")
    monkeypatch.setenv("TMPDIR", os.path.abspath("var"))
    run([*agent("")[:-1], ROOT / "examples" / "plain_agent.py"])
    assert recorded().cause == "unread_error"
    assert not os.listdir("var")


def test_workers_that_are_spawned_and_not_forked_give_the_same_verdicts(cli):
    code = "import multiprocessing, lastsignal; multiprocessing.set_start_method('spawn'); "
    code += "lastsignal.POOL_BYTES = 0; lastsignal.main()"
    command = [sys.executable, "-c", code, TRACES, "--json", "--no-ai"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == cli(TRACES, "--json").out


def test_a_clock_that_stands_still_keeps_the_taps_records_in_order():
    example = str(ROOT / "examples" / "plain_agent.py")
    code = "import runpy; now = time.time_ns(); time.time_ns = lambda: now\n"
    run(agent(code + f"runpy.run_path({example!r}, run_name='__main__')"))
    assert (recorded().cause, recorded().tool_calls) == ("unread_error", 2)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("traces\\a.json", "traces\\a.json"),
        ("my logs & more", '"my logs & more"'),
        ('$(calc)%PATH%"`', '"?(calc)?PATH???"'),
    ],
)
def test_a_suggested_word_is_plain_to_cmd_and_powershell(monkeypatch, text, word):
    monkeypatch.setattr(lastsignal, "IS_POSIX", False)
    assert lastsignal.shell_word(text) == word


def test_wildcards_that_no_shell_expanded(cli):
    assert cli(TRACES / "healthy_*.jsonl", "--json").out.count("\n") == 2
    assert "nothing*.json: No such file" in cli("nothing*.json").err
