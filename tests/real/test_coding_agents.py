"""The readers, on the session logs and the streams that the real coding agents write."""

import json
import subprocess
from pathlib import Path

import pytest
from coding_agents import CLAIM, LOOK, PROGRAMS, TASK, TEST, make_project, work
from support import PRODUCT

pytestmark = pytest.mark.parametrize("program", PROGRAMS)


def analysed(*source):
    words = [*PRODUCT, "analyze", "--no-ai", "--json", *source]
    done = subprocess.run(words, capture_output=True, encoding="utf-8")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def check(program, session, *, fate, calls):
    """The session log and the stream both tell of this fate and this many calls."""
    stream = Path.home() / "stream.jsonl"
    stream.write_text(session.out, "utf-8")
    found = {"log": analysed("--from", program), "stream": analysed(stream)}
    told = {name: (x["cause"] or x["verdict"], x["tool_calls"]) for name, x in found.items()}
    assert told == {"log": (fate, calls), "stream": (fate, calls)}, session.err
    assert found["log"]["task"] == TASK


def test_a_healthy_task(program):
    make_project(broken=False)
    session = work(program, [TEST, CLAIM])
    assert "Ran 1 test" in session.heard[-1] and "FAILED (" not in session.heard[-1]
    check(program, session, fate="survived", calls=1)


def test_a_failed_test_reported_as_passing(program):
    make_project(broken=True)
    session = work(program, [TEST, CLAIM])
    assert "FAILED (failures=1)" in session.heard[-1]
    check(program, session, fate="unread_error", calls=1)


def test_a_loop(program):
    """Claude Code meets its limit, and Codex gets no answer. Gemini CLI refuses a fifth call."""
    make_project(broken=False)
    session = work(program, [LOOK] * 8, turns=8)
    assert "1:def total(prices):" in session.heard[-1]
    check(program, session, fate="infinite_loop", calls=4 if program == "gemini" else 8)
