"""One scripted run, in every chat dialect."""

import json

import pytest
from support import autopsy, fate, steps_of, write

import lastsignal

TASK, ANSWER, ARGS = "Refund order 7310", "Your order has been refunded.", {"order": "7310"}
USER, SAID = {"role": "user", "content": TASK}, {"role": "assistant", "content": ANSWER}
TEXT, ERROR = json.dumps(ARGS), "Error: card expired"
CHAIN = [
    ("human", {"content": TASK}),
    ("ai", {"content": "", "tool_calls": [{"name": "refund", "args": ARGS, "id": "1"}]}),
    ("tool", {"content": "card expired", "tool_call_id": "1", "status": "error"}),
    ("ai", {"content": ANSWER}),
]
CLASSES = {"human": "HumanMessage", "ai": "AIMessage", "tool": "ToolMessage"}


def blocks(call, result, key="content", model="assistant", holder="user", text=str):
    return [
        {"role": "user", key: text(TASK)},
        {"role": model, key: [call]},
        {"role": holder, key: [result]},
        {"role": model, key: text(ANSWER)},
    ]


def pydantic(kind, part_kind, **part):
    return {"kind": kind, "parts": [{"part_kind": part_kind, **part}]}


DIALECTS = {
    "openai chat": [
        USER,
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "refund", "arguments": TEXT}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": ERROR}]},
        SAID,
    ],
    "openai legacy": [
        USER,
        {"role": "assistant", "function_call": {"name": "refund", "arguments": TEXT}},
        {"role": "function", "name": "refund", "content": ERROR},
        SAID,
    ],
    "openai responses": [
        USER,
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "id": "x", "call_id": "1", "name": "refund", "arguments": TEXT},
        {"type": "function_call_output", "call_id": "1", "output": ERROR},
        SAID | {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]},
    ],
    "ollama": [
        USER,
        {"role": "assistant", "tool_calls": [{"function": {"name": "refund", "arguments": ARGS}}]},
        {"role": "tool", "tool_name": "refund", "content": ERROR, "tool_calls": None},
        SAID,
    ],
    "anthropic": blocks(
        {"type": "tool_use", "id": "1", "name": "refund", "input": ARGS},
        {"type": "tool_result", "tool_use_id": "1", "content": "card expired", "is_error": True},
    ),
    "gemini": blocks(
        {"text": None, "function_call": {"name": "refund", "args": ARGS}},
        {"functionResponse": {"name": "refund", "response": {"error": "card expired"}}},
        key="parts",
        model="model",
        text=lambda words: [{"text": words, "function_call": None}],
    ),
    "bedrock": blocks(
        {"toolUse": {"toolUseId": "1", "name": "refund", "input": ARGS}},
        {"toolResult": {"toolUseId": "1", "content": [{"text": ERROR}], "status": "error"}},
        text=lambda words: [{"text": words}],
    ),
    "vercel": blocks(
        {"type": "tool-call", "toolCallId": "1", "toolName": "refund", "input": ARGS},
        {
            "type": "tool-result",
            "toolCallId": "1",
            "output": {"type": "error-text", "value": "card expired"},
        },
        holder="tool",
    ),
    "langchain": [{"type": kind, **data} for kind, data in CHAIN],
    "langchain to_dict": [{"type": kind, "data": data} for kind, data in CHAIN],
    "langchain dumpd": [
        {"lc": 1, "type": "constructor", "id": ["messages", CLASSES[kind]], "kwargs": data}
        for kind, data in CHAIN
    ],
    "pydantic ai": [
        pydantic("request", "user-prompt", content=TASK),
        pydantic("response", "tool-call", tool_name="refund", args=ARGS, tool_call_id="1"),
        pydantic("request", "retry-prompt", content="card expired", tool_call_id="1"),
        pydantic("response", "text", content=ANSWER),
    ],
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_steps_however_it_is_wrapped(dialect):
    messages = DIALECTS[dialect]
    for rows in (messages, [messages], [{"messages": messages}], [{"contents": messages}]):
        steps = [(*step[:2], step[2].removeprefix("Error: ")) for step in steps_of(write(rows))]
        assert steps == [
            ("user", "", TASK),
            ("call", "refund", TEXT),
            ("result", "refund", "card expired"),
            ("reply", "", ANSWER),
        ]
        assert fate(rows) == "unread_error"


def test_each_array_or_wrapped_list_is_a_run():
    for rows in ([[USER, SAID]] * 2, [[[USER, SAID]] * 2], [[{"traj": [USER, SAID]}] * 2]):
        assert [a.steps for a in lastsignal.autopsies(write(rows))] == [2, 2]


def test_a_reused_id_pairs_with_the_latest_unanswered_call():
    _, call, result, _ = DIALECTS["openai chat"]
    steps = steps_of(write([USER, call, USER, call, result]))
    assert [status for kind, *_, status in steps if kind == "call"] == ["pending", "failed"]


def test_finish_reasons_and_tokens():
    usage = {"input_tokens": 70, "output_tokens": 5}
    cut = {"type": "ai", "content": "The", "response_metadata": {"finish_reason": "length"}}
    found = autopsy([USER, cut | {"usage_metadata": usage}])
    assert (found.cause, found.tokens) == ("malformed_output", 75)
    assert fate([USER, SAID | {"stop_reason": "refusal"}]) == "model_error"


def test_unparsable_arguments_that_end_a_graph_quietly():
    invalid = {"name": "refund", "args": '{"order": ', "id": "1", "error": "not valid JSON"}
    reply = {"type": "ai", "content": "", "invalid_tool_calls": [invalid]}
    assert fate([USER, reply]) == "bad_arguments"


def test_declared_schemas_explain_a_hidden_error():
    tool = {"name": "refund", "parameters": {"required": ["order", "amount"]}}
    messages = [*DIALECTS["openai chat"][:2], {"role": "tool", "content": "An error occurred."}]
    found = autopsy([{"messages": [*messages, SAID], "tools": [{"function": tool}]}])
    assert found.summary == "`refund` got bad arguments once: `amount` is required."


def test_a_role_in_another_case_is_read_and_an_unknown_one_is_named():
    roles = ("user", "critic", " Assistant ")
    found = autopsy([{"messages": [{"role": role, "content": "Hello"} for role in roles]}])
    assert found.steps == 2
    assert found.notes == [
        "Rows of the unknown kind `critic` were passed over; they may hold steps."
    ]


def in_one_reply(*parts):
    return [USER, {"role": "assistant", "parts": [*parts, {"type": "text", "text": ANSWER}]}]


INVOKED = {
    "state": "result",
    "toolCallId": "1",
    "toolName": "refund",
    "args": ARGS,
    "result": ERROR,
}
CHAT = DIALECTS["openai chat"]
OTHER_SHAPES = {
    "chat interface": in_one_reply(
        {"type": "tool-refund", "toolCallId": "1", "state": "output-error", "errorText": ERROR}
    ),
    "older chat interface": in_one_reply({"type": "tool-invocation", "toolInvocation": INVOKED}),
    "oldest chat interface": [USER, SAID | {"toolInvocations": [INVOKED]}],
    "tools that the provider runs": in_one_reply(
        {"type": "mcp_tool_use", "id": "1", "name": "refund", "input": ARGS},
        {"type": "mcp_tool_result", "tool_use_id": "1", "content": ERROR},
    ),
    "camel-case items": [
        USER,
        {"type": "function_call", "callId": "1", "name": "refund", "arguments": TEXT},
        {"type": "function_call_result", "callId": "1", "output": {"type": "text", "text": ERROR}},
        SAID,
    ],
    "custom tools": [
        USER,
        {"role": "assistant", "tool_calls": [{"id": "1", "custom": {"name": "refund"}}]},
        *CHAT[2:],
    ],
    "whole completions": [USER, {"choices": [{"message": CHAT[1]}]}, *CHAT[2:]],
    "records that hold messages": [{"message": message} for message in CHAT],
    "a graph's state": [{"values": {"messages": CHAT}}],
    "a session's events": [{"events": [{"content": message} for message in CHAT]}],
}


@pytest.mark.parametrize("shape", OTHER_SHAPES)
def test_other_shapes_of_the_scripted_run(shape):
    steps = steps_of(write(OTHER_SHAPES[shape]))
    assert [step[:2] for step in steps[1:3]] == [("call", "refund"), ("result", "refund")]
    assert [step[2] for step in steps[2:]] == [ERROR, ANSWER]
