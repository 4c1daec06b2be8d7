"""Logs as people really save them, and calls that are written as text."""

import bz2
import io
import json
import lzma
import tarfile
from pathlib import Path

import pytest
from support import FIXTURES, autopsy, fate, steps_of

import lastsignal

LINES = (FIXTURES / "native.jsonl").read_text().splitlines()
PREFIXES = {
    "kubectl": "2027-01-02T10:00:00.123456789Z ",
    "compose": "agent-1  | ",
    "cri": "2027-01-02T10:00:00.123456789Z stdout F ",
    "actions": "test\tRun agent\t2027-01-02T10:00:00.1234567Z ",
    "journald": "Jan 02 10:00:00 box agent[71]: ",
    "logging": "INFO:agent:",
    "brackets": "[2027-01-02 10:00:00,120] [INFO] ",
}


def fate_of(data, name="log"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    (found,) = lastsignal.autopsies(name)
    return found.cause, found.tool_calls, found.notes


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("name", PREFIXES)
def test_json_lines_behind_a_prefix(name, every):
    lines = (PREFIXES[name] * (n % every == 0) + line + "\n" for n, line in enumerate(LINES))
    assert fate_of("".join(lines)) == ("unread_error", 1, [])


@pytest.mark.parametrize("name", PREFIXES)
def test_the_same_prefixes_on_an_agents_output(name):
    assert lastsignal.row_in(PREFIXES[name] + LINES[1]) == json.loads(LINES[1])
    assert lastsignal.row_in(PREFIXES[name] + "[tool_call] tool=ls")["tool"] == "ls"


def test_lines_that_a_container_runtime_has_wrapped_and_split():
    pieces = [piece for line in LINES for piece in (line[:20], line[20:] + "\n")]
    docker = "".join(json.dumps({"log": piece, "stream": "stdout"}) + "\n" for piece in pieces)
    stamp = "2027-01-02T10:00:00.123456789Z stdout"
    cri = "".join(f"{stamp} P {line[:20]}\n{stamp} F {line[20:]}\n" for line in LINES)
    assert fate_of(docker) == fate_of(cri) == ("unread_error", 1, [])


def test_our_own_tagged_lines_saved_from_a_console():
    text = '[tool_call] tool=refund status=failed error="no"\n[agent_end] status=ok\n'
    assert fate_of(text)[:2] == ("unread_error", 1)


@pytest.mark.parametrize("codec", [bz2, lzma])
def test_bzip2_and_xz(codec):
    assert fate_of(codec.compress("\n".join(LINES).encode())) == ("unread_error", 1, [])


def test_what_print_made_of_messages():
    messages = json.loads((FIXTURES / "messages.json").read_text())
    assert fate_of(repr(messages))[:2] == ("unread_error", 1)
    objects = "[HumanMessage(content='Hi', id=None), AIMessage(content='', tool_calls=[])]"
    assert fate_of(objects)[0] == "malformed_output"


def test_printed_code_is_never_run():
    with pytest.raises(lastsignal.Problem):
        fate_of("[{'role': open('made', 'w').name}]")
    assert not Path("made").exists()


def tar():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.add(FIXTURES / "native.jsonl", "native.jsonl")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("logs.tgz", tar(), "unpack it"),
        ("history.md", b"\n# aider chat started at 2027-01-02\n", "Aider"),
        ("state.vscdb", b"SQLite format 3\0", "Cursor"),
        ("sessions.db", b"SQLite format 3\0", "Goose"),
        ("opencode.db", b"SQLite format 3\0", "opencode export"),
        ("console.txt", b"Thinking...\nDone\n", "use `run`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_what_it_found(name, data, said):
    with pytest.raises(lastsignal.Problem, match=said):
        fate_of(data, name)


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


REFUNDED = "Your order has been refunded."
REACT = "Thought: pay back\nAction: refund\nAction Input: {'order': 7}"
WRITTEN = {
    "ReAct": talk("Refund 7", REACT, "Observation: %s", f"Thought: done\nAnswer: {REFUNDED}"),
    "ReAct in one reply": talk(
        "Refund 7", f"{REACT}\nObservation: %s\nThought: done\nFinal Answer: {REFUNDED}"
    ),
    "code": talk(
        "Refund 7",
        "<code>\nprint(refund(7))\n</code>",
        "Observation:\nExecution logs:\n%s",
        f'<code>\nfinal_answer("{REFUNDED}")\n',
    ),
    "Cline": talk(
        "<task>Refund 7</task>",
        [{"type": "tool_use", "id": "c", "name": "refund", "input": {"order": 7}}],
        "[refund for '7'] Result:\n%s<environment_details>tabs</environment_details>",
        [{"type": "tool_use", "id": "d", "name": "attempt_completion", "input": {"r": REFUNDED}}],
    ),
}


@pytest.mark.parametrize(("result", "fated"), [("Error: no", "unread_error"), ("paid", "survived")])
@pytest.mark.parametrize("style", WRITTEN)
def test_calls_and_results_written_as_text(style, result, fated):
    found = autopsy([{"messages": json.loads(json.dumps(WRITTEN[style]) % result)}])
    assert (found.cause or found.verdict, found.task, len(found.turns)) == (fated, "Refund 7", 1)
    assert ("call", "refund") in [step[:2] for step in steps_of("log.jsonl")]


def test_an_action_that_nothing_ran_is_still_malformed():
    assert fate([{"messages": talk("Refund 7", REACT)}]) == "malformed_output"


def test_a_user_who_writes_observation_is_still_the_user():
    assert len(autopsy([{"messages": talk("Hi", "Hello", "Observation: rain", "Yes")}]).turns) == 2


def test_langchains_verbose_console():
    text = f"\x1b[1m> Entering new AgentExecutor chain...\x1b[0m\n{REACT}\nObservation: Error: no\n"
    text += f"Thought: done\nFinal Answer: {REFUNDED}\n\n> Finished chain.\n"
    assert fate_of(text)[:2] == ("unread_error", 1)
