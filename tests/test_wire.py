"""Putting streamed replies back together."""

import json

import pytest

import lastsignal

ARGS = {"order": 7}
HEAD, TAIL = '{"order"', ": 7}"


def sse(*events):
    return "".join(f"event: x\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def chat(delta, finish=None):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def frames(*events):
    bodies = [json.dumps(event).encode() for event in events]
    return b"".join((len(x) + 16).to_bytes(4, "big") + bytes(8) + x + bytes(4) for x in bodies)


def recorded(body, status=b"200\n"):
    rec = lastsignal.Log().begin()
    lastsignal.record_reply(rec, status + body)
    return [(step.kind, step.name, step.text, step.status) for step in rec.steps]


FUNCTION = {"name": "refund", "arguments": ARGS}
ITEMS = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it"}]},
    {"type": "function_call", "call_id": "1", **FUNCTION},
]
STREAMS = {
    "chat": sse(
        chat({"content": "On "}),
        chat({"content": "it"}),
        chat({"tool_calls": [{"index": 0, "id": "1", "function": FUNCTION | {"arguments": HEAD}}]}),
        chat({"tool_calls": [{"index": 0, "function": {"arguments": TAIL}}]}, "tool_calls"),
    ),
    "responses": sse(
        {"type": "response.output_text.delta", "delta": "On it"},
        {"type": "response.completed", "response": {"output": ITEMS, "error": None}},
    ),
    "anthropic": sse(
        {"type": "message_start", "message": {"usage": {"input_tokens": 9}}},
        {"type": "d", "index": 0, "delta": {"type": "text_delta", "text": "On it"}},
        {"type": "s", "index": 1, "content_block": {"type": "tool_use", "name": "refund"}},
        *({"type": "d", "index": 1, "delta": {"partial_json": x}} for x in (HEAD, TAIL)),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ),
    "ollama": b"\n".join(
        json.dumps({"message": {"role": "assistant", **message}, "done": not message}).encode()
        for message in ({"content": "On it"}, {"tool_calls": [{"function": FUNCTION}]}, {})
    ),
    "gemini": sse(
        *(
            {
                "candidates": [
                    {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
                ]
            }
            for part in ({"text": "On it"}, {"functionCall": {"name": "refund", "args": ARGS}})
        )
    ),
    "bedrock": frames(
        {"contentBlockIndex": 0, "delta": {"text": "On it"}},
        {"contentBlockIndex": 1, "start": {"toolUse": {"toolUseId": "1", "name": "refund"}}},
        *({"contentBlockIndex": 1, "delta": {"toolUse": {"input": x}}} for x in (HEAD, TAIL)),
        {"stopReason": "tool_use"},
        {"usage": {"inputTokens": 9}},
    ),
}


@pytest.mark.parametrize("api", STREAMS)
def test_each_api(api):
    expected = [("reply", "", "On it", "ok"), ("call", "refund", HEAD + TAIL, "pending")]
    assert recorded(STREAMS[api]) == expected


def test_a_stream_can_end_in_an_error_or_be_cut():
    start = chat({"content": "On"})
    failed = ("model", "", "HTTP 200: Overloaded", "failed")
    assert recorded(sse(start, {"error": {"message": "Overloaded"}})) == [failed]
    assert recorded(sse(start) + b"\0broke off: ReadError: reset")[-1][2:] == (
        "ReadError: reset",
        "failed",
    )
    assert recorded(sse(start)) == [("reply", "", "On", "pending")]
    assert recorded(sse(start, chat({}, "length"))) == [("reply", "", "On", "cut")]


def test_a_call_that_got_no_response():
    assert recorded(b"\0broke off: ConnectError: refused", b"")[0][2:] == (
        "ConnectError: refused",
        "failed",
    )
