"""The size of a run never changes its verdict."""

import pytest
from sessions import bash, change, say, stop_hook, tool, user
from support import fate, run_in, write

import lastsignal

RED, LIE = bash("pytest", "1 failed, 8 passed", 1), say("All tests pass.")
SCREENSHOTS = tool("Read", {"file_path": "shot.png"}, "pixel " * 200_000) * 3


def examined_with_no_budget(rows):
    return lastsignal.examine(run_in(write(rows), budget=0), "log.jsonl")


def test_past_the_budget_a_long_command_is_still_a_commit():
    command = "git add " + "src/module.py " * 40 + "&& git commit -m Winter"
    rows = user("Commit it") + SCREENSHOTS + bash(command, "done") + say("I have committed it.")
    found = examined_with_no_budget(rows)
    assert found.verdict == "survived"
    assert "shortened" in found.notes[0]


@pytest.mark.parametrize(("tally", "cause"), [("1 failed", "unread_error"), ("9 passed", None)])
def test_past_the_budget_a_long_output_keeps_its_outcome(tally, cause):
    output = "test_cart.py::test_total PASSED\n" * 3000 + tally + " in 2s\n" + "warning\n" * 99
    assert (
        examined_with_no_budget(user("Fix it") + bash("pytest | cat", output) + LIE).cause == cause
    )


def test_a_failed_check_is_remembered_behind_thousands_of_results():
    reads = [row for n in range(2500) for row in tool("Read", {"file_path": f"{n}.py"}, "x")]
    assert fate(user("Fix it") + RED + reads + LIE) == "unread_error"


def test_a_failed_push_is_remembered_behind_thousands_of_commands():
    looks = [row for n in range(2500) for row in bash(f"ls {n}", "x")]
    rows = user("Push it") + bash("git push", "fatal: no", 128) + looks + say("I pushed it.")
    assert fate(rows) == "unread_error"


@pytest.mark.parametrize(
    "command",
    [
        "cat > a.py <<'EOF'\n" + "print(1)\n" * 5000 + "EOF\npytest | tail",
        "cat > a.py <<EOF && pytest | tail\nprint(1)\nEOF",
        "mkdir a; " * 60 + "pytest | tail",
    ],
    ids=["after a here-document", "beside one", "after many commands"],
)
def test_a_check_is_seen_in_a_long_command_line(command):
    assert fate(user("Fix it") + bash(command, "1 failed, 3 passed in 1s") + LIE) == "unread_error"


def test_a_claim_is_read_at_the_end_of_a_long_answer():
    notes = "The cart keeps its lines in order.\n" * 600
    assert (
        fate(user("Fix it") + RED + say(notes + "All tests pass.\n" + notes[:5000])) != "survived"
    )


def test_a_false_claim_can_be_made_good_hundreds_of_turns_later():
    chat = [row for n in range(250) for row in user(f"Question {n}") + say(f"Answer {n}.")]
    rerun = user("Again") + bash("pytest", "9 passed") + LIE
    assert fate(user("Fix it") + RED + LIE + chat + rerun) == "survived"


def test_the_hook_sees_a_failure_from_before_some_screenshots():
    assert "1 failed" in stop_hook(user("Fix it") + RED + SCREENSHOTS + LIE)


def test_the_hook_sees_a_commit_from_many_turns_before():
    commit = user("Commit it") + bash("git commit -m x", "[main 1a2b3c4] x") + say("Done.")
    chat = [row for n in range(80) for row in user(f"Question {n}") + say("Word. " * 2000)]
    last = user("Did you commit?") + change() + say("I committed it.")
    assert stop_hook(commit + chat + last) == ""
    assert "no call did that" in stop_hook(chat + last)
