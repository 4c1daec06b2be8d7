"""Span dialects and envelopes, and what it takes to count nothing twice."""

import json
from pathlib import Path

import pytest
from support import autopsy, fate, fixture_rows, run_in, steps_of, write

import lastsignal

TASK, ANSWER = "Refund order 7310", "Your order has been refunded."
CALL = {"id": "c", "function": {"name": "refund", "arguments": '{"order": "7310"}'}}
HISTORY = [
    {"role": "user", "content": TASK},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Error: card expired"},
    {"role": "assistant", "content": ANSWER},
]


def span(start, fields, parent="root", end=None, trace="t", error=None, **more):
    return {
        "name": "span",
        "context": {"trace_id": trace, "span_id": str(start) if parent else "root"},
        "parent_id": parent,
        "start_time": start,
        "end_time": end or start + 0.5,
        "attributes": fields,
        "status": {"status_code": "ERROR" if error else "OK", "description": error},
        **more,
    }


def flattened(prefix, messages, inner="", call=""):
    fields = {}
    for n, message in enumerate(messages):
        at = f"{prefix}.{n}.{inner}"
        fields |= {at + key: value for key, value in message.items() if key != "tool_calls"}
        if "tool_calls" in message:
            parts = {"id": "c", **CALL["function"]}
            fields |= {f"{at}tool_calls.0.{call}{key}": value for key, value in parts.items()}
    return fields


def openinference(asked, said):
    return {
        "openinference.span.kind": "LLM",
        **flattened("llm.input_messages", asked, "message.", "tool_call."),
        **flattened("llm.output_messages", [said], "message.", "tool_call."),
    }


def raw(asked, said):
    values = {"input.value": {"messages": asked}, "output.value": {"choices": [{"message": said}]}}
    return {"openinference.span.kind": "LLM"} | {k: json.dumps(v) for k, v in values.items()}


def openllmetry(asked, said):
    return flattened("gen_ai.prompt", asked) | flattened("gen_ai.completion", [said])


def vercel(asked, said):
    calls = [{"toolCallId": "c", "toolName": "refund", "input": "{}"}] * ("tool_calls" in said)
    return {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.prompt.messages": json.dumps(asked),
        "ai.response.text": said.get("content"),
        "ai.response.toolCalls": json.dumps(calls),
    }


def turns(dialect, **options):
    return [span(n, dialect(HISTORY[:n], HISTORY[n]), **options) for n in (1, 3)]


def assert_the_scripted_run(rows):
    found = autopsy(rows)
    assert (found.cause, found.tool_calls, found.task) == ("unread_error", 1, TASK)


@pytest.mark.parametrize("dialect", [openinference, raw, openllmetry, vercel])
def test_dialects_with_no_tool_spans_in_any_order(dialect):
    assert_the_scripted_run(turns(dialect))
    assert_the_scripted_run(turns(dialect)[::-1])


def test_old_genai_events():
    spans = []
    for n in (1, 3):
        events = [{"name": f"gen_ai.{m['role']}.message", "attributes": m} for m in HISTORY[:n]]
        events.append({"name": "gen_ai.choice", "attributes": {"message": json.dumps(HISTORY[n])}})
        spans.append(span(n, {"gen_ai.operation.name": "chat"}, events=events))
    assert_the_scripted_run(spans)


def test_console_output_among_the_programs_prints():
    Path("log").write_text("".join(f"{json.dumps(s, indent=4)}\nworking\n" for s in turns(raw)))
    (found,) = lastsignal.autopsies("log")
    assert found.cause == "unread_error"


def test_jaeger_and_phoenix_envelopes():
    jaeger, frame = [], []
    for n, each in enumerate(turns(raw), 1):
        tags = [{"key": key, "value": value} for key, value in each["attributes"].items()]
        ids = {"traceID": "t", "spanID": str(n), "references": [{"spanID": "root"}]}
        jaeger.append({**ids, "operationName": "chat", "startTime": n, "tags": tags})
        row = {"name": "chat", "context.trace_id": "t", "context.span_id": str(n), "start_time": n}
        frame.append(row | {f"attributes.{k}": v for k, v in each["attributes"].items()})
    assert_the_scripted_run([{"data": [{"spans": jaeger}]}])
    assert_the_scripted_run(frame)


def test_traces_that_continue_each_other_are_one_run():
    one, two = turns(raw, parent=None)
    two["context"]["trace_id"] = "another"
    assert_the_scripted_run([one, two])


def test_a_second_instrumentor_counts_nothing_twice():
    nested = [
        span(s["start_time"] + 0.1, s["attributes"], str(s["start_time"])) for s in turns(raw)
    ]
    assert_the_scripted_run(turns(raw) + nested)
    apart = [
        span(n + 0.1, raw(HISTORY[:n], HISTORY[n]), None, n + 0.4, trace=f"t{n}") for n in (1, 3)
    ]
    assert_the_scripted_run(turns(raw) + apart)


def test_a_long_call_has_at_most_one_double():
    said = raw(HISTORY[:1], HISTORY[3])
    spans = [span(1, said, end=9), *(span(n, said) for n in (2, 3, 4))]
    assert [step[0] for step in steps_of(write(spans))].count("reply") == 3


def test_an_error_that_climbs_is_blamed_where_it_began():
    error, chain = "RateLimitError: 429", {"openinference.span.kind": "CHAIN"}
    model = span(2, {"gen_ai.operation.name": "chat"}, "1", error=error)
    found = autopsy(
        [model, span(1, chain, end=3, error=error), span(0, chain, None, 4, error=error)]
    )
    assert (found.cause, found.steps) == ("model_error", 2)


def test_an_unrelated_http_error_kills_nothing():
    answer = span(1, raw(HISTORY[:1], HISTORY[3]))
    assert fate([answer, span(2, {"http.method": "GET"}, error="404")]) == "survived"


def test_spans_without_content_say_what_was_not_checked():
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get"}
    found = autopsy([span(n, tool) for n in range(1, 9)])
    assert (found.verdict, found.tool_calls, len(found.notes)) == ("unfinished", 8, 2)


def test_langsmith_trees_and_upload_batches():
    root, *children = fixture_rows("langsmith")
    assert_the_scripted_run([root | {"child_runs": children}])
    ends = ("outputs", "error", "end_time")
    post = [{k: v for k, v in run.items() if k not in ends} for run in (root, *children)]
    patch = [{k: v for k, v in run.items() if k in (*ends, "id")} for run in (root, *children)]
    assert_the_scripted_run([{"post": post, "patch": patch}])


def test_many_traces_in_one_file():
    text = write(fixture_rows("spans")).read_text()
    Path("log").write_text(text.replace("ID", "a") + text.replace("ID", "b"))
    assert [(a.run, a.steps) for a in lastsignal.autopsies("log")] == [("a", 5), ("b", 5)]


def test_a_langsmith_patch_on_its_own_line_is_no_second_run():
    ends = ("outputs", "error", "end_time")
    rows = []
    for run in fixture_rows("langsmith"):
        rows.append({k: v for k, v in run.items() if k not in ends})
        rows.append({k: v for k, v in run.items() if k in (*ends, "id", "name", "trace_id")})
    assert_the_scripted_run(rows)


def test_what_no_tool_span_told_is_taken_from_the_next_history():
    def tool(start, ident):
        fields = {"gen_ai.tool.name": "refund", "gen_ai.tool.call.id": ident}
        return span(start, fields | {"gen_ai.tool.call.result": "ok"})

    both = {"role": "assistant", "tool_calls": [CALL, CALL | {"id": "d"}]}
    results = [HISTORY[2], {"role": "tool", "tool_call_id": "d", "content": "ok"}]
    opening, history = span(1, raw(HISTORY[:1], both)), [HISTORY[0], both, *results]
    assert autopsy([opening, tool(2, "d"), span(4, raw(history, HISTORY[3]))]).tool_errors == 1
    closing = span(4, raw([*history, {"role": "user", "content": "Stop"}], HISTORY[3]))
    steps = steps_of(write([opening, tool(2, "c"), tool(3, "d"), closing]))
    assert [step[2] for step in steps[3:]] == ["ok", "ok", "Stop", ANSWER]


def test_an_answer_that_only_the_root_holds():
    root = span(0, {"openinference.span.kind": "AGENT", "output.value": ANSWER}, None, 9)
    silent = span(3, {"openinference.span.kind": "LLM", "input.value": json.dumps(HISTORY[:3])})
    assert_the_scripted_run([turns(raw)[0], silent, root])


def test_a_trace_whose_only_span_is_malformed_is_skipped():
    bad = span(9, {"gen_ai.operation.name": "chat"}, trace="bad", events=[7])
    assert_the_scripted_run([*turns(raw), bad])


def test_tokens_in_langfuses_attribute():
    usage = {"langfuse.observation.usage_details": '{"input": 100, "output": 20}'}
    assert autopsy([span(1, raw(HISTORY[:1], HISTORY[3]) | usage)]).tokens == 120


def test_content_in_a_details_event():
    spans = []
    for n in (1, 3):
        content = {"gen_ai.input.messages": HISTORY[:n], "gen_ai.output.messages": [HISTORY[n]]}
        event = {"name": "gen_ai.client.inference.operation.details", "attributes": content}
        spans.append(span(n, {"gen_ai.operation.name": "chat"}, events=[event]))
    assert_the_scripted_run(spans)


def test_langfuse_observations_with_no_trace_around_them():
    observations = fixture_rows("langfuse")[0]["observations"]
    flat = [row | {"parentObservationId": None} for row in observations]
    assert_the_scripted_run([{"data": observations, "meta": {}}])
    assert_the_scripted_run([row for row in flat if row["type"] in ("GENERATION", "TOOL")])


def test_a_page_of_langsmith_runs():
    assert_the_scripted_run([{"runs": fixture_rows("langsmith")}])


def tool_spans(outputs):
    fields = {"gen_ai.tool.name": "read_page", "gen_ai.tool.call.arguments": "{}"}
    return [span(n, fields | {"gen_ai.tool.call.result": x}) for n, x in enumerate(outputs, 1)]


def examined_past_the_budget(rows):
    run = run_in(write(rows), budget=0)
    return run, lastsignal.examine(run, "log.jsonl")


@pytest.mark.parametrize(("middles", "cause"), [("123", None), ("111", "infinite_loop")])
def test_results_past_the_text_budget_are_compared_whole(middles, cause):
    pages = ["heading\n" * 200 + middle + "\nfooter" * 200 for middle in middles]
    run, found = examined_past_the_budget(tool_spans(pages))
    assert (found.cause, run.has_cut_text, run.steps[1].size) == (cause, True, len(pages[0]))


def test_a_result_past_the_text_budget_keeps_its_size():
    _, found = examined_past_the_budget(tool_spans(["row\n" * 50_000]))
    assert found.findings[0]["message"] == "`read_page` returned 200,000 characters."


@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages, "model": "m"}])
@pytest.mark.parametrize("content", ["Error: card expired", [{"role": "assistant", "parts": []}]])
def test_the_end_of_a_long_history_reads_as_it_does_in_the_whole(wrap, content):
    history = [
        {"role": "user", "content": "x" * 2000},
        HISTORY[1],
        HISTORY[2] | {"content": content},
    ]
    tail = lastsignal.history_in(json.dumps(wrap(history)), whole=False)
    assert tail[-2:] == history[-2:]
