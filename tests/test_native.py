"""The native format, and pairing calls with results."""

import pytest
from support import autopsy, fate, run_in, steps_of, write

import lastsignal


@pytest.mark.parametrize(
    "keys",
    [
        ("event_type", "operation", "status", "error_message", "attempt", "timestamp", "trace_id"),
        ("event", "tool", "state", "error", "attempt_number", "time", "session_id"),
        ("type", "tool_name", "outcome", "err", "try_count", "ts", "trace_id"),
        ("TYPE", "Action", "Outcome", "Exception", "Attempt", "TS", "Trace_ID"),
    ],
)
def test_every_alias(keys):
    call = ("tool_call", "load", "Timed_Out", "no answer", "2", "2026-01-01T00:00:00Z", "night")
    end = ("AGENT_END", None, "fatal", None, None, "2026-01-01T00:00:09Z", "night")
    found = autopsy([dict(zip(keys, values, strict=True)) for values in (call, end)])
    assert (found.run, found.cause, found.tool) == ("night", "retry_loop", "load")
    assert (found.error, found.seconds) == ("no answer", 9)


def test_a_call_and_its_result_that_both_say_failed_are_one_failure():
    rows = [
        {"event": kind, "tool": "load", "status": "failed", "error": "no"}
        for kind in ("tool_call", "tool_result")
    ]
    found = autopsy(rows * 2)
    assert (found.tool_calls, found.tool_errors, found.steps) == (2, 2, 4)


def test_interleaved_runs_are_kept_apart_and_in_order():
    rows = [{"event": "agent_start", "trace_id": run} for run in "ba"]
    rows += [{"event": "agent_end", "trace_id": "a", "status": "ok"}]
    rows += [{"event": "agent_end", "trace_id": "b", "status": "failed"}]
    found = lastsignal.autopsies(write(rows))
    assert [(a.run, a.verdict) for a in found] == [("b", "dead"), ("a", "survived")]


def test_a_start_after_an_end_begins_another_run():
    rows = [{"event": "agent_start"}, {"event": "agent_end", "status": "failed"}]
    assert [a.run for a in lastsignal.autopsies(write(rows * 2))] == ["log", "log"]


def test_parallel_results_find_their_calls_by_id_or_else_by_name():
    rows = [{"event": "tool_call", "tool": t, "metadata": {"call_id": t}} for t in ("a", "b")]
    rows += [{"event": "tool_call", "tool": "c"}, {"event": "tool_result", "tool": "c"}]
    rows += [{"event": "tool_result", "error": "no", "metadata": {"call_id": "b"}}]
    calls = [(name, status) for kind, name, _, status in steps_of(write(rows)) if kind == "call"]
    assert calls == [("a", "pending"), ("b", "failed"), ("c", "ok")]


def test_calls_with_no_arguments_are_no_loop_and_the_autopsy_says_why():
    rows = [{"event": "tool_call", "tool": "read", "status": "success"}] * 9
    assert fate(rows) == "unfinished"
    assert "no arguments" in autopsy(rows).notes[0]


def test_past_the_text_budget_loops_still_show_and_origins_are_not_guessed():
    def examined(script):
        run = run_in(write(script), budget=0)
        return lastsignal.examine(run, "log")

    page = "word " * 500
    assert examined([f"read(a)={page}"] * 3).cause == "infinite_loop"
    assert examined([f"read(a)={page}{n}{page}" for n in "xyz"]).cause is None
    script = ["user:Cancel it", f"get(a)={page}AB-1234 {page}", 'cancel({"id": "AB-1234"})=ok']
    assert examined([*script, "say:Done."]).verdict == "survived"


def test_lines_and_times_are_exact_all_through_a_long_run():
    rows = [{"event": "agent_start", "ts": 1000}, {"event": "retry"}]
    for n in range(1500):  # each result repeats its call's outcome, and so replaces a step
        fields = {"tool": "get", "status": "failed", "ts": 2000 + n}
        rows += [{"event": "tool_call", **fields}, {"event": "tool_result", **fields}]
    for shift in (0, 1):
        run = run_in(write(rows[shift:]))
        assert [step.line for step in run.steps] == list(range(1, len(rows) + 1 - shift))
        assert [step.time for step in run.steps[2 - shift :: 2]] == list(range(2000, 3500))


def test_many_parallel_calls_without_ids_are_answered_in_order():
    calls = [{"event": "tool_call", "tool": "get", "args": str(n)} for n in range(200)]
    results = [{"event": "tool_result", "metadata": {"output": str(n)}} for n in range(200)]
    run = run_in(write(calls + results))
    assert [step.call.text for step in run.steps[200:]] == [step.text for step in run.steps[200:]]
