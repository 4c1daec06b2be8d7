"""What could not be read is never a pass."""

import bz2
import json
from pathlib import Path

import pytest
from support import TRACES, autopsy, fate, fixture_rows, write

TALK = [
    {"role": "user", "content": "Swap the boots"},
    {"role": "assistant", "content": "Sold out."},
]
DEAD = (TRACES / "unread_error.json").read_text()


def trial(number, reward=1):
    return {"task_id": f"t{number}", "reward": reward, "messages": TALK}


def test_a_run_that_is_cut_in_the_middle_of_a_file_is_named_everywhere(cli):
    lines = [json.dumps(trial(number)) for number in range(8)]
    lines[3] = lines[3][:70]
    Path("runs.jsonl").write_text("\n".join(lines) + "\n")
    done = cli("runs.jsonl", "-o", "runs.md", "--html", "runs.html")
    compared = cli("compare", "runs.jsonl", "runs.jsonl")
    assert (done.code, compared.code) == (2, 2)
    for text in done.err, compared.err, Path("runs.md").read_text(), Path("runs.html").read_text():
        assert "line 4" in text


@pytest.mark.parametrize("indent", [None, 2])
def test_a_broken_log_in_a_folder_fails_it_and_broken_settings_do_not(cli, indent):
    write("ls(a)=x say:Here.", "logs/good.jsonl")
    Path("logs/tsconfig.json").write_text('{\n "strict": true,\n "paths": {},\n}\n')
    assert cli("logs").code == 0
    Path("logs/bad.json").write_text(json.dumps(json.loads(DEAD), indent=indent)[:-1] + ",}\n")
    done = cli("logs")
    assert done.code == 2
    assert "bad.json" in done.err


@pytest.mark.parametrize("level", range(1, 10))
def test_bzip2_at_any_level(cli, level):
    Path("log.json.bz2").write_bytes(bz2.compress(DEAD.encode(), level))
    assert "unread error" in cli("log.json.bz2").out


@pytest.mark.parametrize(
    ("reward", "verdict"),
    [("0.0", "dead"), (" 1.0", "survived"), ("n/a", "unknown"), (None, "unknown"), ({}, "unknown")],
)
def test_a_reward_is_read_or_said_to_be_unreadable(reward, verdict):
    assert autopsy([trial(1, reward)]).verdict == verdict


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def test_the_order_of_a_closing_calls_keys_means_nothing():
    words = {
        "message": "I could not build the parser.",
        "thought": "One.\nTwo.\nThree.\nFour.\nEnd.",
    }
    start = ["user:Build the parser", "edit(a.c)=ok", "bash(make)!'make: *** Error 2'"]
    fates = {
        fate([*start, f"finish({json.dumps(each)})"]) for each in (words, reversed_keys(words))
    }
    assert len(fates) == 1
    assert fates != {"survived"}


@pytest.mark.parametrize(
    "name", ["openhands-v0", "openhands-v1", "messages", "claude-code", "atif"]
)
def test_the_order_of_a_logs_keys_means_nothing(name):
    assert fate(reversed_keys(fixture_rows(name))) == "unread_error"
