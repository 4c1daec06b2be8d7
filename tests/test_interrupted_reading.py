"""When reading has to stop, the runs that were whole by then are still told."""

from pathlib import Path

import pytest
from support import write

import lastsignal

ROW = '{"event": "warning", "metadata": {"text": "%s"}}'


def save(lines):
    Path("log").write_text("\n".join(lines) + "\n")
    return "log"


def test_runs_that_were_held_are_told_when_a_later_one_is_refused(cli, monkeypatch):
    monkeypatch.setattr(lastsignal, "MAX_STEPS", 1000)
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    done = cli(write([{"messages": said}] * 3 + [{"messages": said * 600}]), "--json")
    assert (done.code, len(done.out.splitlines())) == (2, 3)


def test_the_line_of_an_oversized_record_is_named(cli, monkeypatch):
    monkeypatch.setattr(lastsignal, "MAX_RECORD", 1000)
    assert "line 3 is over" in cli(save([ROW % "a", ROW % "b", ROW % ("c" * 900_000)])).err


HELLO = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


def test_runs_just_before_an_oversized_record_are_told(cli, monkeypatch):
    monkeypatch.setattr(lastsignal, "MAX_RECORD", 1000)
    done = cli(write([HELLO] * 4 + [{"messages": "x" * 900_000}]), "--json")
    assert (done.code, len(done.out.splitlines())) == (2, 3)  # the fourth was still open
    assert "line 5 is over" in done.err


@pytest.mark.parametrize("error", [OSError, MemoryError])
def test_runs_that_were_held_are_told_when_reading_fails(error):
    def rows():
        yield from [HELLO] * 4
        raise error

    runs = []
    with pytest.raises(error):
        runs.extend(lastsignal.read_rows(lastsignal.Log(), rows(), str))
    assert len(runs) == 3
