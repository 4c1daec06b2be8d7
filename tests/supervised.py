"""Running small agents under the real `run` command."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support import ROOT

import lastsignal

# Started as the installed command is, from cached bytecode, which halves the time of these tests.
ENTRY = f"import sys; sys.path[0] = {str(ROOT)!r}; from lastsignal import main; sys.exit(main())"
RUN = [sys.executable, "-c", ENTRY, "run", "--no-ai", "-t", "trace.jsonl"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def agent(code, *flags, python=sys.executable):
    """The command that supervises this Python code."""
    Path("agent.py").write_text("import os, sys, time\n" + textwrap.dedent(code))
    return [*RUN, *flags, "--", python, "agent.py"]


def run(command, **options):
    return subprocess.run(command, **PIPES | options, timeout=120, check=False)


def recorded():
    (found,) = lastsignal.autopsies("trace.jsonl")
    return found


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
