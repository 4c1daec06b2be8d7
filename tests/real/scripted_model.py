"""A model that follows the script named in its URL, in four providers' wire formats."""

import json

ANSWER, ARGS = "Your order has been refunded.", {"order": "7310"}
SCRIPTS = {
    "healthy": ["get_order", "refund_order", None],
    "loop": ["get_order"] * 99,
    "unknown": ["get_order", *["issue_refund"] * 99],
    "done": ["get_order", "refund_order", None],
    "crash": ["get_order", "refund_order"],
    "401": [(401, "Incorrect API key provided")],
    "context": ["get_order", (400, "This model's maximum context length is 8192 tokens")],
}


def sse(events, end=b""):
    named = (b"event: %s\n" % e["type"].encode() if "type" in e else b"" for e in events)
    lines = [
        n + b"data: %s\n\n" % json.dumps(e).encode() for n, e in zip(named, events, strict=True)
    ]
    return {"Content-Type": "text/event-stream"}, lines + [end] * bool(end)


def chat(tool, ident, stream):
    function = {"name": tool, "arguments": json.dumps(ARGS)}
    calls = [{"index": 0, "id": ident, "type": "function", "function": function}]
    message = {"role": "assistant"} | ({"tool_calls": calls} if tool else {"content": ANSWER})
    choice = {"index": 0, "finish_reason": "tool_calls" if tool else "stop"}
    body = {"id": ident, "created": 1, "model": "m", "object": "chat.completion"}
    if stream:
        chunk = body | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return sse([chunk], b"data: [DONE]\n\n")
    return {}, body | {"choices": [choice | {"message": message}]}


def responses(tool, ident, stream):
    item = {"type": "function_call", "call_id": ident, "name": tool, "arguments": json.dumps(ARGS)}
    if not tool:
        content = [{"type": "output_text", "text": ANSWER, "annotations": []}]
        item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    body = {"id": ident, "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    body |= {"output": [item | {"id": "item" + ident}], "tools": [], "tool_choice": "auto"}
    body |= {"parallel_tool_calls": False}
    done = {"type": "response.completed", "sequence_number": 0, "response": body}
    return sse([done]) if stream else ({}, body)


def anthropic(tool, ident, stream):
    block = {"type": "tool_use", "id": ident, "name": tool, "input": ARGS}
    block = block if tool else {"type": "text", "text": ANSWER}
    usage, stop = {"input_tokens": 9, "output_tokens": 9}, "tool_use" if tool else "end_turn"
    body = {"id": ident, "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not stream:
        return {}, body | {"content": [block], "stop_reason": stop}
    delta = {"type": "input_json_delta", "partial_json": json.dumps(ARGS)}
    delta = delta if tool else {"type": "text_delta", "text": ANSWER}
    empty = block | ({"input": {}} if tool else {"text": ""})
    return sse(
        [
            {"type": "message_start", "message": body | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": empty},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def ollama(tool, _, stream):
    calls = [{"function": {"name": tool, "arguments": ARGS}}]
    message = {"role": "assistant", "content": ""}
    body = {"message": message | ({"tool_calls": calls} if tool else {"content": ANSWER})}
    last = {"message": message, "done": True, "done_reason": "stop"}
    lines = [json.dumps(line).encode() + b"\n" for line in (body | {"done": False}, last)]
    return {}, lines if stream else last | body


def answer(path, request):
    history = request.get("messages") or request["input"]
    turn = sum(m.get("role") == "assistant" or m.get("type") == "function_call" for m in history)
    move = SCRIPTS[path.split("/")[1]][turn]
    if isinstance(move, tuple):
        return move[0], {}, {"error": move[1] if "/api/" in path else {"message": move[1]}}
    apis = {"completions": chat, "responses": responses, "messages": anthropic, "chat": ollama}
    api = apis[path.partition("?")[0].rpartition("/")[2]]
    return 200, *api(move, f"call{turn}", request.get("stream"))
