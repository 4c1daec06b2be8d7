"""Windows builds of Python and PowerShell, under Wine. LASTSIGNAL_WINDOWS names their folder."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from scripted_model import answer
from servers import serving
from supervised import recorded
from support import ROOT, TRACES
from terminal import Terminal
from test_hook import CLAIM, RED, SETTINGS, claude

FOLDER = Path(os.environ.get("LASTSIGNAL_WINDOWS", "."))
PRODUCT = ["python", "lastsignal.py"]
RUN = [*PRODUCT, "run", "--no-ai", "-t", "trace.jsonl"]


@pytest.fixture(autouse=True)
def windows(sandbox, monkeypatch):
    programs = ("python", "python/Library/bin", "powershell/powershell")
    settings = {
        "WINEPREFIX": str(FOLDER / "prefix"),
        "WINEPATH": ";".join(f"Z:{FOLDER / each}" for each in programs),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mshtml=;winedbg.exe=d",
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
        "LANG": "C.UTF-8",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    shutil.copy(ROOT / "lastsignal.py", ".")


def wine(*words, timeout=120):
    """Run a Windows program with pipes, since Wine cannot give it a file."""
    command = ["wine", *map(str, words)]
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}
    return subprocess.run(command, input="", timeout=timeout, check=False, **options)


def on_a_console(*words):
    """Run a Windows program on a console, and return its status and all that it showed."""
    terminal = Terminal(["wine", *words])
    return terminal.status(), terminal.seen.decode()


def test_the_ordinary_suite():
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    os.chdir("copy")
    done = wine("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", timeout=1500)
    assert done.returncode == 0, done.stdout[-9000:]


def test_the_commands_of_the_readme():
    for folder in ("traces", "examples"):
        shutil.copytree(ROOT / folder, folder)
    for words, status, said in [
        ("traces\\unread_error.json", 1, "unread error"),
        ("traces --html ofrenda.html", 1, "runs died"),
        ("report traces\\crash.jsonl", 1, "postmortem_recipe-cards.md"),
        ("show traces\\crash.jsonl 3", 0, "KeyError"),
        ("examples\\job", 1, "Pass rate"),
        ("compare traces\\crash.jsonl traces\\crash.jsonl", 0, "0 fixed"),
        ("doctor", 0, "they can be written here"),
        ("help rules", 0, "RULE-CRASH"),
    ]:
        done = wine(*PRODUCT, *words.split(), "--no-ai")
        assert (done.returncode, said in done.stdout) == (status, True), (words, done)


def test_wildcards_are_expanded_and_a_suggested_command_runs_in_cmd():
    shutil.copytree(TRACES, "my traces")
    done = wine(*PRODUCT, "my traces\\*.json*", "--no-ai")
    assert "runs died" in done.stdout
    suggested = next(line for line in done.stdout.splitlines() if "lastsignal.py analyze" in line)
    Path("suggested.cmd").write_text(f"@{suggested.strip()} --no-ai\n")
    assert "went wrong here" in wine("cmd", "/c", "suggested.cmd").stdout


def test_the_readmes_example_agent_gets_one_verdict_every_time():
    for _ in range(3):
        wine(*RUN, "--", "python", ROOT / "examples" / "plain_agent.py")
        assert recorded().cause == "unread_error"


def test_the_tap_records_a_call_and_a_crash():
    Path("agent.py").write_text(
        "import json, sys, urllib.request\n"
        "body = json.dumps({'messages': [{'role': 'user', 'content': 'Hi'}]}).encode()\n"
        "urllib.request.urlopen(sys.argv[1] + '/healthy/v1/chat/completions', body).read()\n"
        "1 / 0\n"
    )
    with serving(answer) as url:
        done = wine(*RUN, "--", "python", "agent.py", url)
    found = recorded()
    assert (done.returncode, found.tool_calls, found.cause) == (1, 1, "crash")
    assert "agent.py:4" in found.summary


def test_an_agent_prints_an_emoji_to_the_console_as_it_would_alone():
    Path("agent.py").write_text("print('\\u2705')")
    status, seen = on_a_console(*RUN, "--", "python", "agent.py")
    assert (status, "\u2705" in seen, recorded().cause) == (0, True, None)


def test_a_cmd_shim_starts():
    Path("npx.cmd").write_text("@echo started %1\n")
    done = wine(*RUN, "--", "npx", "agent")
    assert (done.returncode, done.stdout.strip()) == (0, "started agent")


def test_the_timeout_ends_the_agents_children_too():
    Path("child.py").write_text(
        "import time\nfor _ in range(300):\n    open('beats', 'a').write('.'); time.sleep(0.1)"
    )
    Path("agent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])"
    )
    done = wine(*RUN, "--timeout", "6", "--", "python", "agent.py")
    beats = Path("beats").read_text()
    time.sleep(1)
    assert (done.returncode, recorded().cause) == (124, "max_steps")
    assert Path("beats").read_text() == beats
    assert len(beats) < 100


def test_the_status_of_ctrl_c_is_no_death():
    Path("agent.py").write_text("import ctypes\nctypes.windll.kernel32.ExitProcess(0xC000013A)")
    done = wine(*RUN, "--", "python", "agent.py")
    assert (done.returncode, recorded().cause) == (130, None)


def test_from_finds_a_session_whose_drive_is_in_the_other_case(monkeypatch):
    here = "z:" + os.getcwd().replace("/", "\\")
    claude(">Fix it", ("pytest", RED), CLAIM)
    folder = Path("claude/projects", "".join(c if c.isalnum() else "-" for c in here))
    folder.mkdir(parents=True)
    Path("log.jsonl").rename(folder / "s.jsonl")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", "claude")
    assert "unread error" in wine(*PRODUCT, "--from", "claude", "--no-ai").stdout


# Gives an event to a hook's line through a shell, as the coding agents do.
HOOK_CALLER = """
import json, subprocess
line, shell, event = json.load(open("job.json"))
commands = {"cmd": f'cmd /c "{line}"', "pwsh": ["pwsh", "-NoProfile", "-Command", line]}
done = subprocess.run(commands[shell], input=json.dumps(event).encode(), capture_output=True)
json.dump([done.returncode, done.stdout.decode(), done.stderr.decode()], open("done.json", "w"))
"""


@pytest.mark.parametrize(("agent", "shell"), [("codex", "cmd"), ("gemini", "pwsh")])
def test_the_installed_hook_runs_in_each_shell_from_paths_with_spaces(agent, shell):
    Path("Program Files").symlink_to(FOLDER)
    Path("Ana's tools").mkdir()
    script = shutil.copy("lastsignal.py", "Ana's tools")
    assert not wine(
        "Program Files/python/python.exe", script, "hook", "--install", agent
    ).returncode
    line = next(iter(json.loads(SETTINGS[agent].read_text())["hooks"].values()))[0]["hooks"][0]
    assert '"Program Files"' in line["command"]
    assert f"{agent} in" in wine(*PRODUCT, "doctor", "--no-ai").stdout
    event = claude(">Fix it", ("pytest", RED), CLAIM)
    Path("job.json").write_text(json.dumps([line["command"], shell, event]))
    Path("caller.py").write_text(HOOK_CALLER)

    on_a_console("python", "caller.py")  # PowerShell under Wine needs one
    status, out, err = json.loads(Path("done.json").read_text())
    assert (status, '"decision": "block"' in out) == (0, True), (out, err)
    os.unlink(script)
    on_a_console("python", "caller.py")
    assert json.loads(Path("done.json").read_text())[:2] == [0, ""]
