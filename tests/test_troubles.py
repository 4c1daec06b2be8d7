"""What went wrong in a run that survived, and what keeps going wrong across many."""

import json

import pytest
from support import autopsy, cases, edit, sh, write

MISSING = sh("python tool.py", "bash: python: command not found", 127)
WORKS = sh("python3 tool.py", "done")
UNREAD = edit("a.py").replace("=ok", "!File has not been read yet.")


def read(**more):
    return f"read({json.dumps({'path': 'a.py'} | more)})"


@pytest.mark.parametrize(
    ("advice", "script"),
    cases(
        {
            "Run `python3`, not `python`.": {"another program": [MISSING, WORKS]},
            "Run `uv run pytest`, not `pytest`.": {
                "a wrapper": [
                    sh("pytest a", "pytest: command not found", 127),
                    sh("uv run pytest a", "1 passed"),
                ]
            },
            "Use `read` on a file before `edit`.": {
                "a tool first": [UNREAD, read() + "=x", edit("a.py")]
            },
            "When `read` fails like this, give it `limit`.": {
                "an argument": [read() + "!too large", read(limit=9) + "=x"]
            },
            "": {
                "nothing worked": [MISSING, sh("ls", "tool.py")],
                "an edit came between": [MISSING, edit("tool.py"), WORKS],
                "another job": [sh("rm tool.py", "rm: denied", 1), sh("cat tool.py", "x")],
                "another edit": [UNREAD, read() + "=x", edit("a.py", "c", "d")],
                "more privilege": [MISSING, sh("sudo python tool.py", "done")],
                "a deletion": [MISSING, sh("rm tool.py", "")],
                "a program that only looks": [MISSING, sh("cat tool.py", "x")],
                "an argument that forces": [read() + "!ask first", read(discard=True) + "=x"],
                "a tool that is no reader": [UNREAD, 'wipe({"path": "a.py"})=ok', edit("a.py")],
                "words that are not plain": [MISSING, sh("$(evil) tool.py", "done")],
            },
        }
    ),
)
def test_advice_rests_on_what_worked(advice, script):
    (trouble,) = autopsy([*script, "say:Here it is."]).troubles
    assert trouble.advice == advice


@pytest.mark.parametrize(
    ("command", "code", "titles"),
    [("pytest", 1, []), ("pytest | tail", 0, ["a failed check was hidden"])],
)
def test_a_failing_check_is_trouble_only_when_hidden(command, code, titles):
    found = autopsy(
        [sh(command, "1 failed", code), edit("a.py"), sh("pytest", "1 passed"), "say:Fixed."]
    )
    assert [trouble.title for trouble in found.troubles] == titles


def test_an_error_in_many_runs_outranks_one_death(cli):
    for number in range(12):
        write([MISSING, WORKS, "say:Here it is."], f"logs/{number}.jsonl")
    write([sh("make", "no rule", 2), sh("make all", "ok"), "say:Here."], "logs/once.jsonl")
    write("ls(a)=x end!failed", "logs/dead.jsonl")
    out = cli("logs").out
    assert out.index("1. in 12 runs · a command failed") < out.index("2. 1 run · unrecovered")
    assert (
        "This worked in 12 runs. Add it to the prompt:\n       Run `python3`, not `python`." in out
    )
    assert "no rule" not in out
    shard = write([json.loads(line) for line in cli("logs", "--json").out.splitlines()])
    assert cli(shard).out == out


SESSION = [
    *["user:Fix the tests", sh("pytest", "1 failed", 1), "say:All tests pass."],
    *["user:It is still broken", edit("a.py"), sh("pytest", "1 passed"), "say:Fixed."],
]


def test_a_survivor_shows_its_near_misses_worst_first(cli):
    done = cli(write(SESSION))
    titles = [line.strip() for line in done.out.splitlines() if line.startswith("   !")]
    assert titles == [
        "! A claim that was false when made · turn 1, step 3",
        "! An objection · turn 2, step 4",
    ]
    assert done.code == 0


def test_a_survivor_with_none_takes_three_lines(cli):
    out = cli(write(["user:Run it", MISSING, WORKS, "say:Here it is."])).out
    assert len(list(filter(None, out.splitlines()))) == 3


def test_show_groups_steps_by_turn(cli):
    lines = cli("show", write(SESSION)).out.splitlines()
    assert lines[0] == "Turn 1 · unread error  Fix the tests"
    assert lines[5:7] == ["", "Turn 2 · survived  It is still broken"]
