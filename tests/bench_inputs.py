"""Generators of the benchmark's inputs. Each yields the lines of a log, about `size` of them."""

import json
import random
from itertools import islice

TOOLS = ("read_file", "search", "get_order", "update_order", "bash")
WORDS = ("order", "parcel", "invoice", "def", "return", "value", "the", "of", "ledger", "42\n")
TEXT = " ".join(random.Random(1).choices(WORDS, k=20_000))


def text(number, length):
    start = number * 37 % (len(TEXT) - length)
    return f"{number} {TEXT[start : start + length]}"


def stamp(number):
    return f"2026-03-01T{number // 3600 % 24:02}:{number // 60 % 60:02}:{number % 60:02}Z"


def arguments(number):
    if TOOLS[number % 5] == "bash":
        return {"command": f"python check.py --case {number}"}
    return {"path": f"data/item-{number}.txt"}


def event(number, kind, run="night", **fields):
    return json.dumps({"timestamp": stamp(number), "trace_id": run, "event_type": kind, **fields})


def native(size, output=30):
    """Model call, tool call, result; one call in 50 fails."""
    yield event(0, "agent_start", metadata={"task": "Reconcile the ledger"})
    for n in range(size // 3):
        tool, usage = TOOLS[n % 5], {"prompt_tokens": 900 + n % 999, "completion_tokens": 40}
        yield event(3 * n, "model_call", operation="planner", status="success", metadata=usage)
        yield event(3 * n + 1, "tool_call", operation=tool, metadata={"args": arguments(n)})
        outcome = {"status": "success", "metadata": {"output": text(n, output)}}
        if n % 50 == 7:
            outcome = {"status": "failed", "error_message": f"HTTP 503 for item {n}"}
        yield event(3 * n + 2, "tool_result", operation=tool, **outcome)
    yield event(size, "agent_end", status="success", metadata={"output": "The ledger is done."})


def native_large(size):
    return native(size, output=8600)


def shape(size, same=False, failing=False, answered=True, runs=1):
    for n in range(size // 2):
        run, which = f"run-{n % runs}", 0 if same else n
        yield event(n, "tool_call", run, tool="search", metadata={"args": {"page": which}})
        if not answered:
            yield event(n, "tool_call", run, tool="fetch", metadata={"args": {"page": which}})
        elif failing:
            yield event(n, "tool_result", run, tool="search", error=f"no page {which}")
        else:
            yield event(n, "tool_result", run, tool="search", metadata={"output": text(which, 30)})


def parallel(size):
    """Every call, and then every result, with no ids to pair them."""
    for start in (0, 1):
        yield from islice(shape(size), start, None, 2)


def indented(size):
    yield "starting"
    yield from (json.dumps(json.loads(line), indent=2) for line in native(size))


def one_line(size):
    yield event(0, "tool_call", tool="read_file", metadata={"args": {"path": "big.log"}})
    yield event(1, "tool_result", tool="read_file", metadata={"output": TEXT * (size // len(TEXT))})


HOSTILE = (
    "a",
    "1",
    " ",
    "\n",
    ".",
    "'",
    '"',
    "\\",
    "<think>",
    "```",
    "password=",
    "://a:",
    "-----",
    "I have ",
    "Error: ",
    '{"a": [',
    "\x1b[",
    "at a (",
    "Traceback (most recent call last):",
)


def hostile(size):
    """One run for each piece of text that could make a regex backtrack, with it in every field."""
    for n, piece in enumerate(HOSTILE):
        long, run = piece * (size // len(piece)), f"run-{n}"
        yield event(0, "user_message", run, metadata={"text": long})
        for tool in ("bash", "send", long) * 3:
            yield event(1, "tool_call", run, tool=tool, metadata={"args": {"command": long}})
            outcome = {"error": long} if n % 2 else {"metadata": {"output": long}}
            yield event(2, "tool_result", run, tool=tool, **outcome)
        yield event(3, "assistant_message", run, metadata={"output": long})
        yield event(4, "agent_end", run, **{"error": long} if n % 3 else {})


def claude(size):
    def row(n, kind, message, **more):
        ids = {"parentUuid": f"{n - 1:036}", "uuid": f"{n:036}", "sessionId": "s" * 36}
        place = {"cwd": "/srv/shop", "version": "2.1.0", "gitBranch": "main", "isSidechain": False}
        body = {"type": kind, "message": {"role": kind, **message}, "timestamp": stamp(n)}
        return json.dumps({**ids, **place, "userType": "external", **body, **more})

    yield row(0, "user", {"content": "Reconcile the ledger"})
    for n in range(1, size // 3):
        usage = {"input_tokens": 9, "cache_creation_input_tokens": 300, "output_tokens": 70}
        usage |= {"cache_read_input_tokens": 9000 + n, "service_tier": "standard"}
        reply = {"id": f"msg_{n}", "type": "message", "model": "m", "usage": usage}
        call = {"type": "tool_use", "id": f"t{n}", "name": TOOLS[n % 5], "input": arguments(n)}
        output = text(n, 200 + n * 97 % 3000)
        result = {"type": "tool_result", "tool_use_id": f"t{n}", "content": output}
        yield row(3 * n, "assistant", reply | {"content": [{"type": "text", "text": text(n, 120)}]})
        yield row(3 * n + 1, "assistant", reply | {"content": [call]})
        yield row(3 * n + 2, "user", {"content": [result]}, toolUseResult={"stdout": output})


def claude_as_saved(size):
    """Sessions in Claude Code's own spelling. A quarter of the bytes are progress rows, and nearly
    a third repeat a result; each turn edits, tests, and says that the tests pass."""

    def row(n, kind, **fields):
        ids = {"parentUuid": f"{n - 1:036}", "isSidechain": False, "userType": "external"}
        place = {"cwd": "/srv/shop", "sessionId": "s" * 36, "version": "2.1.0", "gitBranch": "main"}
        own = {"type": kind, **fields, "uuid": f"{n:036}", "timestamp": stamp(n)}
        return json.dumps(ids | place | own, separators=(",", ":"))

    def reply(n, block):
        usage = {"input_tokens": 9, "cache_read_input_tokens": 9000 + n, "output_tokens": 70}
        message = {"model": "m", "id": f"msg_{n}", "role": "assistant", "content": [block]}
        return row(n, "assistant", message=message | {"usage": usage})

    for n in range(size // 6):
        at, place, output = 9 * n, n % 20, text(n, 500 + n * 97 % 7000)
        tool, given = ("Read", "Grep", "Edit")[n % 3], {"file_path": f"src/part{n}.py"}
        if place == 0:
            yield row(at, "user", message={"role": "user", "content": f"Mend part {n}"})
        elif place % 5 == 4:
            tool, given = "Bash", {"command": f"pytest tests/test_{n}.py 2>&1 | tail -40"}
            output += "\n1 failed, 8 passed" if place == 9 else "\n9 passed in 0.4s"
        yield reply(at + 1, {"type": "tool_use", "id": f"t{n}", "name": tool, "input": given})
        for k in range(4):
            data = {"type": "hook_progress", "hookEvent": "PreToolUse", "command": text(n, 540)}
            yield row(at + 2 + k, "progress", data=data)
        result = [{"tool_use_id": f"t{n}", "type": "tool_result", "content": output}]
        again = {"toolUseResult": {"stdout": output}, "sourceToolAssistantUUID": f"{at + 1:036}"}
        yield row(at + 6, "user", message={"role": "user", "content": result}, **again)
        if place == 19:
            words = f"I updated the parser. {text(n, 600)}. All 9 tests pass."
            yield reply(at + 7, {"type": "text", "text": words})


def scored(size, tasks=None):
    """Trials of `tasks` tasks, by default four of each; one in three picks the wrong item."""
    for n in range(size):
        task, is_wrong = n % (tasks or size // 4 or 1), n % 3 == 0
        history = [{"role": "user", "content": f"Exchange the item in order {task}"}]
        for turn, tool in enumerate(("get_order", "search", "get_order", "search", "update_order")):
            given = {"order": task, "page": turn, "item": 4410 + n % 7 if is_wrong else 8127}
            call = {"id": f"c{turn}", "function": {"name": tool, "arguments": json.dumps(given)}}
            result = {"role": "tool", "tool_call_id": f"c{turn}", "content": text(n + turn, 900)}
            history += [{"role": "assistant", "tool_calls": [call]}, result]
        history.append({"role": "assistant", "content": f"Order {task} is updated."})
        yield json.dumps({"task_id": task, "reward": 1 - is_wrong, "messages": history})


def codex(size):
    def row(n, kind, **payload):
        return json.dumps({"timestamp": stamp(n), "type": kind, "payload": payload})

    yield row(0, "session_meta", id="night", cwd="/srv/shop")
    for n in range(size // 4):
        usage = {"input_tokens": 9000 + n, "cached_input_tokens": 8000, "output_tokens": 70}
        info = {"total_token_usage": usage, "last_token_usage": usage, "model_context_window": 9}
        limits = {"primary": {"used_percent": 1.0, "window_minutes": 300, "resets_at": 1777213359}}
        call = {"name": "exec_command", "arguments": json.dumps({"cmd": f"python check.py {n}"})}
        head = f"Chunk ID: {n:x}\nWall time: 0.1 seconds\nProcess exited with code {n % 50 // 49}"
        output = f"{head}\nOutput:\n{text(n, 200 + n * 97 % 3000)}"
        yield row(n, "response_item", type="reasoning", summary=[], encrypted_content="gA" * 400)
        yield row(n, "response_item", type="function_call", call_id=f"c{n}", **call)
        yield row(n, "event_msg", type="token_count", info=info, rate_limits=limits)
        yield row(n, "response_item", type="function_call_output", call_id=f"c{n}", output=output)


def typed(fields):
    def value(v):
        if isinstance(v, list):
            return {"arrayValue": {"values": [value(item) for item in v]}}
        return {"intValue": str(v)} if isinstance(v, int) else {"stringValue": v}

    return [{"key": key, "value": value(v)} for key, v in fields.items()]


def span(trace, n, name, fields, parent="f" * 16):
    start = 1_772_000_000_000_000_000 + (trace * 100 + n) * 10**9
    ids = {"traceId": f"{trace:032x}", "spanId": f"{n:016x}" if parent else "f" * 16}
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 10**8)}
    rest = {"kind": 3, "attributes": typed(fields), "status": {}, "flags": 256}
    return ids | {"parentSpanId": parent, "name": name} | times | rest


SERVICE = {"service.name": "ledger", "telemetry.sdk.name": "opentelemetry", "host.name": "night"}
SERVICE |= {"telemetry.sdk.language": "python", "telemetry.sdk.version": "1.40.0"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "server.port": 443}
CHAT |= {"gen_ai.request.model": "m", "gen_ai.response.model": "m", "server.address": "models"}
CHAT |= {"gen_ai.usage.input_tokens": 900, "gen_ai.usage.output_tokens": 40}
CHAT |= {"gen_ai.response.finish_reasons": ["tool_calls"], "gen_ai.agent.name": "clerk"}
CHAT["gen_ai.tool.definitions"] = json.dumps(
    [{"name": name, "description": text(0, 80), "parameters": SCHEMA} for name in TOOLS]
)


def otlp(size, turns=10):
    """GenAI spans, a batch on each line; each model span repeats its run's history."""
    for trace in range(size // turns):
        history = [{"role": "user", "parts": [{"type": "text", "content": "Reconcile the ledger"}]}]
        for n in range(turns):
            ident, tool, output = f"c{trace}-{n}", TOOLS[n % 5], text(trace + n, 600)
            call = {"type": "tool_call", "id": ident, "name": tool, "arguments": arguments(n)}
            said = {"role": "assistant", "parts": [call]}
            chat = CHAT | {
                "gen_ai.response.id": ident,
                "gen_ai.input.messages": json.dumps(history),
                "gen_ai.output.messages": json.dumps([said]),
            }
            work = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
            work |= {"gen_ai.tool.call.id": ident, "gen_ai.tool.call.result": output}
            work |= {"gen_ai.tool.call.arguments": json.dumps(arguments(n))}
            spans = [span(trace, 2 * n, "chat", chat), span(trace, 2 * n + 1, tool, work)]
            if n == turns - 1:
                root = {"gen_ai.operation.name": "invoke_agent"}
                spans.append(span(trace, 2 * turns, "agent", root, ""))
            scoped = [{"scope": {"name": "agent", "version": "2.0"}, "spans": spans}]
            batch = {"resource": {"attributes": typed(SERVICE)}, "scopeSpans": scoped}
            yield json.dumps({"resourceSpans": [batch]})
            result = {"type": "tool_call_response", "id": ident, "response": output}
            history += [said, {"role": "tool", "parts": [result]}]


def chat(turns, start=0):
    messages = [{"role": "user", "content": "Reconcile the ledger"}]
    for n in range(start, start + turns):
        function = {"name": TOOLS[n % 5], "arguments": json.dumps(arguments(n))}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"c{n}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{n}", "content": text(n, 600)},
        ]
    return [*messages, {"role": "assistant", "content": "The ledger is done."}]


def messages(size):
    for n in range(size):
        yield json.dumps({"messages": chat(20, n)})


def copies(path):
    """A fixture's records, repeated: for the formats that have no generator of their own."""

    def lines(size):
        source = path.read_text("utf-8")
        records = source.splitlines() if path.suffix == ".jsonl" else [source]
        records = [json.dumps(json.loads(record)) for record in records]
        for n in range(size // len(records)):
            yield from (record.replace("ID", f"n{n}x") for record in records)

    return lines
