"""On a terminal, the agent gets a terminal."""

import shlex
import shutil
import time
from pathlib import Path

import pytest
from supervised import RUN, agent, recorded, wait_for
from terminal import Terminal


def test_the_window_has_its_size_and_a_resize_arrives():
    code = """
        import signal
        signal.signal(signal.SIGWINCH, lambda *_: sys.exit(f"now {os.get_terminal_size()[0]}"))
        print("width", os.get_terminal_size()[0], all(map(os.isatty, (0, 1, 2))))
        time.sleep(30)
    """
    terminal = Terminal(agent(code))
    terminal.expect(b"width 91 True\r\n")
    terminal.resize(57)
    terminal.expect(b"now 57")
    assert terminal.status() == 1


def test_input_has_line_editing_and_the_autopsy_is_in_colour():
    pytest.importorskip("readline")
    terminal = Terminal(agent("import readline; print('hello', input('name? ')); sys.exit(3)"))
    terminal.expect(b"name? ")
    terminal.type(b"da\x01A\r")
    terminal.expect(b"hello Ada")
    assert (terminal.status(), b"\x1b[1;38;5;214m" in terminal.seen) == (3, True)


def test_a_password_prompt_is_not_echoed():
    terminal = Terminal(agent("import getpass; print('length', len(getpass.getpass()))"))
    terminal.expect(b"Password: ")
    terminal.type(b"marigold\r")
    terminal.expect(b"length 8")
    assert (terminal.status(), b"marigold" in terminal.seen) == (0, False)


def test_curses_gets_a_single_key():
    pytest.importorskip("curses")
    code = "import curses; sys.exit(curses.wrapper(lambda s: s.addstr('ready') or s.getch()))"
    terminal = Terminal(agent(code))
    terminal.expect(b"ready")
    terminal.type(b"A")
    assert terminal.status() == ord("A")


@pytest.mark.skipif(not shutil.which("perl"), reason="needs Perl")
def test_perl_writes_each_line_as_it_comes():
    terminal = Terminal([*RUN, "--", "perl", "-e", 'print "first\\n"; sleep 1 until -e "go"'])
    terminal.expect(b"first")
    Path("go").touch()
    assert terminal.status() == 0


def test_a_pipe_stays_a_pipe_beside_a_terminal():
    command = agent("print([os.isatty(n) for n in (0, 1, 2)], os.get_terminal_size(2)[0])")
    terminal = Terminal(["sh", "-c", shlex.join(command) + " | cat"])
    assert (terminal.status(), b"[True, False, True] 91" in terminal.seen) == (0, True)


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
    terminal.type(b"\x03")
    assert (terminal.status(), b"got 1" in terminal.seen) == (0, True)


@pytest.mark.parametrize(
    ("code", "status", "cause"), [("os.kill(os.getpid(), 9)", 137, "killed"), ("1/0", 1, "crash")]
)
def test_how_the_agent_ended_is_known(code, status, cause):
    assert (Terminal(agent(code)).status(), recorded().cause) == (status, cause)


def test_what_the_agent_leaves_running_is_not_hung_up_on():
    script = "(until [ -e go ]; do sleep 0.1; done; touch alive) >/dev/null 2>&1 &"
    terminal = Terminal(["sh", "-c", shlex.join([*RUN, "--", "sh", "-c", script]) + "; read x"])
    terminal.expect(b"unknown")
    Path("go").touch()
    wait_for(Path("alive").exists)
    terminal.type(b"\r")
    assert terminal.status() == 0


@pytest.mark.skipif(not shutil.which("bash"), reason="needs a shell with job control")
def test_ctrl_z_gives_the_shell_back_and_the_pause_is_no_stall():
    code = "print('rea' + 'dy')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    Path("job").write_text("exec " + shlex.join(agent(code, "--stall", "2")))
    terminal = Terminal(["bash", "--norc", "--noediting"])
    terminal.type(b"sh job\r")
    terminal.expect(b"ready")
    terminal.type(b"\x1a")
    terminal.expect(b"Stopped")
    assert terminal.echoes()
    time.sleep(2.5)
    terminal.type(b"fg; exit $?\r")
    wait_for(lambda: not terminal.echoes())
    time.sleep(0.2)
    Path("go").touch()
    assert terminal.status() == 0


@pytest.mark.parametrize("setup", ["pass", "import readline"])
def test_waiting_for_the_user_is_no_stall(setup):
    terminal = Terminal(agent(f"{setup}; input('name? ')", "--stall", "1"))
    terminal.expect(b"name? ")
    time.sleep(2)
    terminal.type(b"Ada\r")
    assert terminal.status() == 0
