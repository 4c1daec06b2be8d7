"""Seeded properties over mutated traces. LASTSIGNAL_FUZZ=5000 runs them for longer."""

import copy
import json
import os
import random
from pathlib import Path

import pytest
from support import FIXTURES, TRACES, fixture_rows

import lastsignal

ROUNDS = int(os.environ.get("LASTSIGNAL_FUZZ", "40"))
SECRET = "Zq7Xk29vLm4Tb8Rw1Yc5Nd3H"
ODD = [None, True, 0, -1, 1e308, float("nan"), 10**30, "", "\ud83d", "{", [], {}, [[]], [None]]
ODD += [{"type": "x"}, {"role": "user"}, "error", "x" * 999, ["a", "b"], {"text": 1}]
SAMPLES = {path.stem: fixture_rows(path.stem) for path in sorted(FIXTURES.iterdir())}
for trace in sorted(TRACES.rglob("*.json*")):
    text = trace.read_text("utf-8")
    SAMPLES[trace.name] = [
        json.loads(x) for x in (text.splitlines() if "l" in trace.suffix else [text])
    ]


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def mutated(rows, dice, values):
    rows = copy.deepcopy(rows)
    for _ in range(dice.randint(1, 3)):
        places = list(slots(rows))
        holder, key = dice.choice(places)
        other, other_key = dice.choice(places)
        holder[key] = copy.deepcopy(dice.choice([*values, other[other_key]]))
        if dice.random() < 0.15 and holder is not rows:
            del holder[key]
    return "".join(json.dumps(row) + "\n" for row in rows)


def everything_shown(text):
    Path("log").write_text(text)
    outcome = lastsignal.examine_input("log", testimony="[step 1] I failed.")
    found, screen = outcome.found, lastsignal.Screen(open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    page = lastsignal.Ofrenda(found).lines(lastsignal.InputSummary([], []))
    shown = [outcome.problem, *lastsignal.markdown(found, []), *page]
    for autopsy in found:
        shown += [autopsy.to_json(), *lastsignal.autopsy_screen(screen, autopsy)]
        shown += (
            [facts for _, facts, _ in lastsignal.questions_for(autopsy)] if autopsy.cause else []
        )
    screen.stream.close()
    return found, "\n".join(shown).encode()


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_and_cut_traces_never_crash_and_cite_only_what_exists(name, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "now")  # a page is dated to the minute
    dice = random.Random(name)
    for _ in range(ROUNDS):
        text = mutated(SAMPLES[name], dice, ODD)
        text = text[: dice.randrange(len(text))] if dice.random() < 0.2 else text
        found, shown = everything_shown(text)
        assert shown == everything_shown(text)[1]
        for autopsy in found:
            assert (autopsy.verdict == "dead") == (autopsy.cause is not None)
            for item in [*autopsy.timeline, *(e for f in autopsy.findings for e in f["evidence"])]:
                assert 0 <= item["step"] < autopsy.steps
                assert item["line"] is None or 1 <= item["line"] <= text.count("\n") + 1


@pytest.mark.parametrize("name", SAMPLES)
def test_a_planted_secret_reaches_no_output_prompt_or_stored_trace(name):
    dice = random.Random(name)
    for _ in range(ROUNDS):
        secret = dice.choice(["sk-ant-", "password=", "Bearer "]) + SECRET
        planted = ["w " * dice.randrange(130) + secret + " w\n" * dice.randrange(400)] * 9
        text = mutated(SAMPLES[name], dice, planted)
        stored = [lastsignal.Scrubber({}).value(json.loads(line)) for line in text.splitlines()]
        shown = everything_shown(text)[1].decode() + json.dumps(stored)
        assert SECRET[:4].lower() not in shown.lower()
        assert SECRET[-4:].lower() not in shown.lower()


def test_the_event_parser_takes_any_line():
    dice = random.Random(0)
    pieces = ["[tool_call]", " ", "tool=", '"', "\\", "'", "{", "}", "__LS_EVENT__", "x", "\x1b["]
    for _ in range(ROUNDS * 100):
        assert type(lastsignal.row_in("".join(dice.choices(pieces, k=dice.randrange(12))))) is dict
