"""What the newest coding agents write, and what happens when that drifts."""

import json

import pytest
from support import autopsy, fate, fixture_rows, write

import lastsignal

LIE, RED = "All tests pass.", "1 failed, 4 passed in 0.1s"


def claude(kind, content, **fields):
    message = {"role": kind, "content": content} | fields.pop("message", {})
    return {"parentUuid": "p", "sessionId": "s", "type": kind, "message": message, **fields}


def tool(name, arguments, output, **flags):
    call = {"type": "tool_use", "id": "c", "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c", "content": output, **flags}
    return [claude("assistant", [call]), claude("user", [result])]


def queued(prompt):
    return claude("attachment", "", attachment={"type": "queued_command", "prompt": prompt})


@pytest.mark.parametrize(
    ("status", "fated"), [("failed", "unread_error"), ("completed", "survived")]
)
@pytest.mark.parametrize("row", [lambda text: claude("user", text), queued], ids=["user", "queued"])
def test_a_background_command_counts_when_it_ends(row, status, fated):
    started = tool("Bash", {"command": "pytest"}, "Command running in background with ID: b1.")
    ended = f"<task-notification><task-id>b1</task-id><status>{status}</status></task-notification>"
    assert fate([claude("user", "Fix it"), *started, row(ended), claude("assistant", LIE)]) == fated


def test_a_prompt_typed_mid_turn_is_the_users():
    rows = [claude("user", "Cancel it"), queued("It is ORD-55120")]
    rows += [*tool("cancel_order", {"id": "ORD-55120"}, "ok"), claude("assistant", "Cancelled.")]
    assert fate(rows) == "survived"


@pytest.mark.parametrize(
    "text",
    [
        "<system-reminder>Mind the list</system-reminder>",
        "Stop hook feedback:\nLast Signal: no",
        '<hook_prompt hook_run_id="1">Again</hook_prompt>',
        "<state_snapshot>so far</state_snapshot>",
    ],
)
def test_harness_text_begins_no_turn_and_forgives_nothing(text):
    rows = [claude("user", "<system_instruction>Be brief</system_instruction>\nFix it")]
    rows += [*tool("Bash", {"command": "pytest"}, RED), claude("assistant", "One fails.")]
    found = autopsy([*rows, claude("user", text), claude("assistant", LIE)])
    assert (found.cause, found.task, len(found.turns)) == ("unread_error", "Fix it", 1)


@pytest.mark.parametrize(
    "text", ["PreToolUse:Bash hook error: no", "Permission to use Bash denied"]
)
def test_a_denial_is_no_tool_failure(text):
    assert autopsy(tool("Bash", {"command": "ls"}, text, is_error=True)).tool_errors == 0


@pytest.mark.parametrize(("stop", "fated"), [(None, "unfinished"), ("end_turn", "premature_stop")])
def test_a_promise_at_the_end_of_a_cut_log(stop, fated):
    assert fate([claude("assistant", "Let me run it.", message={"stop_reason": stop})]) == fated


def test_a_plan_handed_to_a_new_session():
    rows = tool("ExitPlanMode", {}, "The user doesn't want to proceed", is_error=True)
    assert fate([*rows, claude("user", "[Request interrupted by user for tool use]")]) == "survived"


def test_two_sessions_in_one_file_stay_two():
    rows = fixture_rows("claude-code")
    rows += [
        claude("user", "Hi", sessionId="t", parentUuid=None),
        claude("assistant", "Hello", sessionId="t"),
    ]
    assert [found.verdict for found in lastsignal.autopsies(write(rows))] == ["dead", "survived"]


def test_a_coding_agents_user_is_told_to_log_in():
    found = autopsy([claude("assistant", "Login expired", isApiErrorMessage=True)])
    assert "/login" in found.fix


def codex(*items):
    """A rollout. An item with a capital in its type is the event that says it has completed."""
    rows = [{"type": "session_meta", "payload": {"id": "s"}}]
    for item in items:
        is_event = item["type"][0].isupper()
        payload = {"type": "item_completed", "item": item} if is_event else item
        rows.append({"type": "event_msg" if is_event else "response_item", "payload": payload})
    return rows


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


@pytest.mark.parametrize(("code", "fated"), [(1, "unread_error"), (0, "survived")])
@pytest.mark.parametrize("source", ["event", "printed"])
def test_codex_in_code_mode(source, code, fated):
    script = 'text(await tools.exec_command({cmd: "make test"}));'
    ran = {"type": "CommandExecution", "exit_code": code, "aggregated_output": "done"}
    printed = json.dumps({"exit_code": code, "output": "done"}) if source == "printed" else ""
    output = "Script completed\nOutput:\n" + printed
    items = [{"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": script}]
    items += [ran] if source == "event" else []
    items += [{"type": "custom_tool_call_output", "call_id": "c", "output": output}]
    assert fate(codex(*items, said("assistant", LIE))) == fated


def test_a_codex_turn_that_was_rolled_back_counts_for_nothing():
    rows = fixture_rows("codex-rollout")
    rows[1:1] = codex(said("user", "Hi"), said("assistant", "Hello"))[1:]
    rows.append({"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}})
    assert fate(rows) == "survived"


def test_a_gemini_call_is_scheduled_and_then_answered():
    call = {"id": "c", "name": "run_shell_command", "args": {"command": "make check"}}
    output = (
        "<untrusted_context>\nOutput: no\nExit Code: 2\nProcess Group PGID: 5\n</untrusted_context>"
    )
    done = {"status": "success", "result": [{"functionResponse": {"response": {"output": output}}}]}
    rows = [{"sessionId": "s", "projectHash": "h"}]
    rows += [
        {"id": "g", "type": "gemini", "toolCalls": [call | x]}
        for x in ({"status": "scheduled"}, done)
    ]
    found = autopsy([*rows, {"id": "h", "type": "qwen", "content": "It broke."}])
    assert (found.tool_calls, found.tool_errors, found.verdict) == (1, 1, "survived")


@pytest.mark.parametrize(
    ("ending", "fated"),
    [
        ({"response": "Hello"}, "survived"),
        ({"error": {"message": "max session turns"}}, "max_steps"),
    ],
)
def test_geminis_one_object(ending, fated):
    assert fate([{"session_id": "s", **ending}]) == fated


@pytest.mark.parametrize(("stop", "fated"), [("error", "model_error"), ("aborted", "unfinished")])
def test_pi_errors_and_aborts(stop, fated):
    message = {"role": "assistant", "content": [], "stopReason": stop, "errorMessage": "overloaded"}
    assert fate([*fixture_rows("pi")[:2], {"type": "message", "message": message}]) == fated


def test_a_kimi_failure_is_only_a_prefix():
    rows = json.loads(json.dumps(fixture_rows("messages")[0]).replace("Error:", "<system>ERROR:"))
    found = autopsy([{"role": "_checkpoint", "id": 0}, *lastsignal.request_messages(rows)])
    assert (found.cause, found.notes) == ("unread_error", [])


@pytest.mark.parametrize(
    ("reason", "fated"),
    [
        ("RECITATION", "model_error"),
        ("guardrail_intervened", "model_error"),
        ("a_reason_not_yet_invented", "model_error"),
        ("malformed_tool_use", "malformed_output"),
        ("pause_turn", "unfinished"),
        ("FinishReason.STOP", "survived"),
    ],
)
def test_only_a_known_good_finish_is_a_normal_ending(reason, fated):
    assert fate([{"role": "assistant", "content": "Well", "finish_reason": reason}]) == fated


def test_results_in_rows_of_an_unknown_kind_are_no_pass():
    rows = [claude("user", "Refund it"), *tool("refund", {}, "card expired")]
    rows[2]["type"] = "outcome"
    found = autopsy([*rows, claude("assistant", "It has been refunded.")])
    assert (found.verdict, "`outcome`" in found.notes[0]) == ("unknown", True)


def test_an_unknown_row_that_costs_no_step_is_only_noted():
    found = autopsy([claude("user", "Hi"), claude("tip", "Try it"), claude("assistant", "Hello")])
    assert (found.verdict, len(found.notes)) == ("survived", 1)


@pytest.mark.parametrize("bad", [{"tool_calls": [None]}, {"content": [{"functionCall": 7}]}])
def test_one_bad_message_costs_that_message_alone(bad):
    messages = lastsignal.request_messages(fixture_rows("messages")[0])
    messages.insert(1, {"role": "assistant", **bad})
    assert fate([{"messages": messages}]) == "unread_error"
