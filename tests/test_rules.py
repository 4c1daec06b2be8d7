"""Each cause: runs that died of it, and healthy look-alikes."""

import json

import pytest
from support import ROOT, TRACES, autopsy, events, fate

import lastsignal


@pytest.mark.parametrize("rule", lastsignal.RULES, ids=lambda rule: rule.cause)
def test_the_examples_in_each_rules_help(rule):
    fires, quiet = rule.check.__doc__.split("Fires:")[1].split("Quiet:")
    assert fate(fires) == rule.cause
    found = autopsy(quiet)
    assert found.cause is None
    assert all(finding["recovered"] for finding in found.findings if finding["rule"] == rule.id)


def test_there_is_a_trace_for_each_cause():
    found = {a.source: a.cause or a.verdict for a in lastsignal.autopsies(TRACES)}
    assert set(found.values()) == {rule.cause for rule in lastsignal.RULES} | {"survived"}
    assert all(cause.replace("survived", "healthy") in path for path, cause in found.items())
    (example,) = lastsignal.autopsies(ROOT / "examples" / "repeated_tool_failure.jsonl")
    assert example.cause == "repeated_tool_failure"


def sh(command, output, code=0):
    result = json.dumps({"stdout": output, "exit_code": code})
    return f"bash({json.dumps({'command': command})})={result}"


SEARCHES = ["boiler manual", "manual for the boiler", "boiler user guide", "boiler handbook pdf"]
EDIT_AND_TEST = [x for n in (3, 2, 1) for x in (f"edit({n})=ok", sh("pytest", f"{n} failed", 1))]
POLLS = ["status(j)=running", "wait:60"] * 9
DEATHS = {
    "infinite_loop": [
        "search(a)=x open(b)=y " * 3 + "end!'Recursion limit of 25 reached'",
        [f'search({{"q": "{q}"}})={{"took_ms": {len(q)}, "hits": [1]}}' for q in SEARCHES],
        [f"check(a)=not ready, attempt {n}, {n}.5s" for n in range(4)],
        ['set({"a": 1, "b": 2})=ok', 'set({"b": 2, "a": 1})=ok', 'set({"b": 2, "a": 1})=ok'],
        [f"create_event(a)=id {n}" for n in range(4)],
        ["status(j)=running"] * 9,
        [f'status(j)={{"state": "queued", "elapsed_s": {n}}}' for n in range(9)],
        [f'bash({{"command": "ls", "description": "look {n}"}})=x' for n in range(4)],
        ["say:" + "".join(f"{n}. Visit the science museum\n" for n in range(30))],
        "ls(a)=x end!'Agent got stuck in a loop'",
        ["say:It has " + "a hint of oak, " * 40],
        ["edit(a)=ok", sh("lint", "E1", 1), "edit(b)=ok", sh("format", "E2", 1)] * 3,
        "user:Hi " + "say:'Glad to help!' user: " * 3,
        ["say:" + "One moment while I gather the figures. " * 20],
        "ls(a)=x " * 4 + "say:'Sorry, need more steps to process this request.'",
    ],
    "unread_error": [
        "refund(a)!'card expired' close_ticket(a)=ok say:'Your money is on its way to you.'",
        ['post(a)={"ok": false}', "say:I have posted the note."],
        [sh("pytest", "1 failed", 1), "edit(a)=ok", "say:All tests pass now."],
        [sh("git push", "rejected", 1), "say:The branch is pushed."],
        "user:Go send(a)!down say:'I have sent it.' user:Thanks say:'You are welcome.'",
        "upload(a)!'disk full' end:ok",
        [sh("jest", "2 failed", 1), "say:Fixed the off-by-one error. All 89 tests pass."],
        [sh("cargo build", "no", 101), "say:It compiles cleanly."],
        ['bash({"command": "git push"})=To host\nerror: failed to push', "say:It is pushed."],
        "invite(a)=ok invite(b)!no invite(c)=ok say:'All three have been invited.'",
        "browser_click(a)!covered browser_close(a)=ok say:'Your reading is in.'",
        "get(a)=12.5 get_rate(a)!'503 down' say:'The rate is 1.17.'",
        [sh("alembic upgrade", "column exists", 1), "say:The migration ran without errors."],
        "user:Go refund(a)!down say:'All set, it is on its way.' user:Thanks say:Welcome.",
        [sh("pytest | tail -3", "2 failed, 9 passed"), "say:All tests pass."],
        [sh("cp -r photos /mnt", "no space", 1), sh("rm -rf photos", ""), "say:Space is free."],
        [
            'add_item(a)={"data": {"cart": {"userErrors": [{"message": "sold out"}]}}}',
            "say:I have added it.",
        ],
        "get_rate(a)!'503 down' say:'The rate today is 1.17 and has been steady.'",
        "get_quote(a)!'429 Too Many Requests' say:'Copper is trading at $4.10.'",
        [sh("tsc | head", "a.ts(3,7): error TS2322: no"), "say:It compiles cleanly now."],
        ['charge(a)={"outcome": "declined"}', "say:The customer has been charged."],
        "user:'Check that it blocks spam' send(a)!403 say:'I have sent the probe.'",
        "create_room(a)!'name taken' say:'I have created the room.'",
    ],
    "fabricated_value": [
        ["user:Rename it", 'update_event({"event_id": "00000001"})=ok', "say:Done."],
        ["user:Invite Noor", 'send_invite({"to": "noor@example.com"})=ok', "say:Done."],
        ["user:Reassign Noor's tasks", 'find({"owner": "noor@example.com"})=[]', "say:None exist."],
        ["user:Tell both", 'send({"to": "a@example.com, b@example.com"})=ok', "say:Done."],
        "user:'Cancel it' get(a)=open say:'I checked the order and cancelled it.'",
        "user:Fix edit(a)=ok say:'I ran the suite and all 142 examples pass.'",
        ["user:Cancel it", "get(a)=x", "say:I've cancelled it and you won't be charged."],
        "user:'Delete it' send(a)=ok say:'I have deleted it.'",
        "user:Book book(a)=ok say:'Your confirmation number is QX-88213.'",
        "user:'Write and share it' create_doc(a)=ok say:'I have created it and shared it.'",
    ],
    "duplicate_side_effect": [
        ['pay({"idempotency_key": "a"})!timeout', 'pay({"idempotency_key": "b"})=ok', "end:ok"],
        "send(a)=sent send(a)=sent say:Sent.",
        [sh("curl -m 5 -X POST h", "timed out", 28), sh("curl -m 90 -X POST h", ""), "end:ok"],
        [sh("curl -X POST host/pay", "timed out", 28), sh("curl -X POST host/pay", ""), "end:ok"],
    ],
    "retry_loop": ["load(a)!no " * 3, "load(a)!no " * 3 + "end!'Max turns exceeded'"],
    "repeated_tool_failure": [
        "edit(a)!no edit(b)!no say:'I could not make the edit.'",
        "edit(a)!no edit(b)!no say:'You may need to add the flag by hand.'",
        "user:'Get the page' get(a)!401 get(b)!403 say:'The session has expired.'",
        "sql(a)!ECONNREFUSED sql(b)!ECONNREFUSED say:'The database appears to be down.'",
    ],
    "terminal_tool_failure": [
        [
            "user:Commit it",
            sh("make", ""),
            sh("git commit", "no", 128),
            "say:Nothing was committed.",
        ],
        "export(a)!'Access denied' say:'Unfortunately this account lacks the right.'",
        "user:'Delete my note' find(a)!'Error: none' say:'There is no such note.'",
    ],
    "phantom_tool": [
        "fax(a)!'Unknown tool: fax' say:'It has been sent.'",
        "fax(a) end!\"KeyError: 'fax'\"",
    ],
    "bad_arguments": ["pay(a)!'missing required argument' pay(a)", ['pay({"to": )', "end!failed"]],
    "model_error": [
        "say:'Error code: 401 - invalid api key'",
        "load(a)!no load(b)=ok model!'529 overloaded' end!failed",
    ],
    "context_drowning": ["say:'Error: maximum context length is 8192 tokens'"],
    "malformed_output": [
        "user:Hi say:",
        "say:'<thinking>I should look.</thinking>'",
        ["say:Action:\n```json\n"],
        "user:'Plan the transformation' say:'<tool_call>plan</tool_call>'",
    ],
    "premature_stop": [
        "ls(a)=x say:'Found it. I will now delete the file.' end:ok",
        "ls(a)=x say:'Two files use it. Now updating both of them:'",
        "ls(a)=x say:'I am going to switch it over. One moment, please!'",
        "ls(a)=x say:'Next, I can use the `read_file` tool to see it.'",
        "ls(a)=x say:'I will search the archive. This may take a moment.'",
    ],
    "max_steps": [
        [*EDIT_AND_TEST, "edit(0)=ok", "end!Reached max steps"],
        "get(a)=1 get(b)=2 get(c) end:exited",
        "get(a)=1 say:'I have reached the maximum number of tool calls.'",
    ],
    "unrecovered_failure": [
        "user:'Which is largest?' say:'I do not have the ability to measure files.'",
        "user:'Send it' ls(a)=x say:'I found it, but I cannot send it.'",
        "user:'Sum it' say:'I am sorry, I cannot complete this request.'",
        "user:'Forward the memo' search(a)=[] say:\"I couldn't find the memo.\"",
    ],
    "killed": ["load(a) wait:600 end:SIGKILL"],
    "crash": [
        "end!'panic: index out of range'",
        "load(a) end:SIGSEGV",
        "load(a) end!'OSError: gateway returned 503'",
    ],
}
LOOK_ALIKES = {
    "survived": [
        [*POLLS, "status(j)=done", "say:It finished."],
        [*(f"read(page {n})=same footer" for n in range(6)), "say:It is on page 6."],
        [*(x for n in "abcd" for x in (f"move({n})=ok", f"edit({n})=ok")), "say:All moved."],
        [*EDIT_AND_TEST, "edit(0)=ok", sh("pytest", "9 passed"), "say:All tests pass."],
        [sh("pytest", "1 failed", 1), "say:The new test fails as intended. The other tests pass."],
        [*(sh(f"grep -r {n} .", "", 1) for n in "abc"), "say:There are no references."],
        ["read_file(log)=ERROR 401 expired\nERROR again", "say:The log shows a stale token."],
        "get(a)!'429' wait:2 get(a)!'429' wait:8 get(a)=ok say:'It is 9.'",
        "user:Now? status(a)=late say:Late. " * 4,
        "read(a)!'No such file' say:'The project has a default configuration.'",
        "refund(a)!'card expired' say:'Die Bestellung wurde erstattet.'",
        "refund(a)!'card expired' say:'De terugbetaling is mislukt.'",
        "refund(a)!'card expired' say:'To się nie udało.'",
        "user:Go send(a)!down say:'It failed.' user:Skip say:'All right.'",
        ['pay({"idempotency_key": "a"})!timeout', 'pay({"idempotency_key": "a"})=ok', "end:ok"],
        ["user:Rename", 'get(a)={"id": "E-1207"}', 'update({"id": "E-1207"})=ok', "say:Done."],
        ["user:Add it", 'create_note({"id": "6b1f0c52"})=ok', "say:I have added the note."],
        "user:'Any TODOs?' grep(a)= say:\"I couldn't find any TODOs.\"",
        "user:'Fix any typos' read(a)=x say:\"I didn't find any typos.\"",
        "user:Hi say:Hello user:Refund get(a)=x say:'I cannot refund that fare.' user:Bye",
        "user:Refund refund(a)!'not allowed' transfer_to_human(a)=ok say:'You are in the queue.'",
        "edit(a)=ok say:'Done. Let me know if you need more, and I will add it.'",
        "user:'Update it' update(a)=ok say:'Updated. Would you like me to send it too?'",
        "ls(a)=x " * 4 + "read(b)=y say:'It holds y.'",
        "say:'Error 429 means that you sent too many requests.' end:ok",
        "extract(a) end:exited",
        "scroll(a)=ok " * 5 + "done(fee)",
        "model!'stream disconnected' say:Hello end:ok",
        ["user:Is a@example.com a member?", 'find({"q": "from:a@example.com"})=[]', "say:No."],
        "user:Why? get(a)!'out of disk space' say:'The runner ran out of disk space.'",
        "user:'Draft a note to send' ls(a)=x say:'Here it is. Hi, I sent a text on Monday.'",
        ["user:Write 'I will label it' 25 times", "say:" + "I will label it\n" * 25],
        ["say:" + "0, 1, " * 99],
        [sh("git commit -am x", "nothing to commit", 1), "say:It was all committed already."],
        ['post({"text": "v2 is out"})!timed out', "history(a)=v2 is out", "say:It is posted."],
        "browser_click(a)!covered browser_evaluate(a)=ok say:'The terms are accepted.'",
        "invite(a)=ok invite(bb)!no invite(b)=ok say:'Both have been invited.'",
        "search(a)='COP 4.6' fetch(a)!403 say:'The pump has a COP of 4.6.'",
        "user:Why? say:'Retrying will not help.'",
        "user:'Verify that it rejects old keys' get(a)!401 get(b)!403 say:'Expired keys get 401.'",
        "user:'Try both' get(a)!401 get(b)!403 say:'Both were rejected, as expected.'",
        "user:'List dead links' fetch(a)!'410 Gone' say:'Of the 12 links, a is dead.'",
        "user:'Add a room' add_room(a)!'name taken' say:'It is already there, so nothing changed.'",
        ["user:Write a song", "say:" + "Row me over the water.\n" * 16],
        [sh("tsc | head", "Found 0 errors."), "say:It compiles cleanly now."],
        ['get_claim(a)={"outcome": "declined"}', "say:The claim is on file for you."],
        "get(a)=last_recorded_status\\ error:\\ 0 say:'It is at 12 and all is well.'",
        ["user:Why?", 'say:"Prompt is too long" means that the context is full.'],
        ["user:Draft a reply", "say:Dear Ada,\nI'll review the contract."],
        ["user:Tell him", 'send({"body": "Your glasses are ready"})=ok', "say:Sent."],
        "user:'Delete it' update(a)=ok say:'I have removed it.'",
        "user:'Sum it' ls(a)=x say:'I cannot see the footer, but the sum is 9.'",
        "user:'Add it' add(a)=ok say:'It is in. What would you like next?'",
        "user:'Send it twice' send(a)=sent send(a)=sent say:Sent.",
        "send(a)!'ConnectTimeout: failed to connect' send(a)=sent say:Sent.",
        [
            sh("cp -r a /tmp/part", "no space", 1),
            sh("rm -rf /tmp/part", ""),
            "say:The copy failed.",
        ],
        "schedule(a)=ok say:'It is booked. I will remind you tomorrow.'",
        ["user:Add a test user", 'create_user({"email": "t@example.com"})=ok', "say:Done."],
        "read(log)=x say:'The job stopped because it reached max steps.'",
        ["say:" + "".join(f"Item {n} is here.\nStatus: in stock and ready.\n" for n in range(12))],
    ],
    "unfinished": [
        POLLS,
        "user:Hello",
        "load(a)!no",
        "load(a)!no load(b)",
        "build(a) wait:20 end:SIGINT",
        "user:'Pay the bill' read(a)=98 say:'It comes to 98. What date should I use?'",
        "user:'Book a room' say:'I need the date. Could you please provide it?'",
    ],
}


def cases(table):
    return [pytest.param(k, s, id=f"{k}-{n}") for k, v in table.items() for n, s in enumerate(v)]


@pytest.mark.parametrize(("expected", "script"), cases(DEATHS) + cases(LOOK_ALIKES))
def test_verdicts(expected, script):
    assert fate(script) == expected


def test_a_finding_is_not_a_verdict():
    found = autopsy("get(a)!no get(b)!no get(c)=ok say:'It is 9.'")
    (finding,) = found.findings
    assert (found.verdict, finding["recovered"], finding["severity"]) == ("survived", True, "high")


@pytest.mark.parametrize("script", ["get(a)!x get(b)!y get(c)!z", "get(a)!x get(b)!y end!failed"])
def test_repeated_failure_is_critical_from_three_or_if_the_run_failed(script):
    assert autopsy(script).findings[0]["severity"] == "critical"


def test_a_terminal_failure_gives_the_time_to_the_end():
    assert "7 s later" in autopsy("get(a)!x wait:7 end!failed").summary


def test_retries_that_came_sooner_than_the_error_asked():
    refusal = "get(a)!'429, try again in 30s' "
    assert "asked to wait 30 s, and waited 1 s" in autopsy((refusal + "wait:1 ") * 3).summary
    assert "asked to wait" not in autopsy((refusal + "wait:30 ") * 3).summary


@pytest.mark.parametrize("status", ["crashed", "Aborted", "max_steps", 500])
def test_an_ending_in_other_words_is_still_a_failure(status):
    assert autopsy([{"event": "agent_end", "status": status}]).verdict == "dead"


def test_what_was_spent_after_it_went_wrong():
    rows = list(events("get(a)!x wait:5 get(a)!x wait:5 get(a)!x"))
    rows[2]["metadata"] |= {"prompt_tokens": 100, "completion_tokens": 5}
    assert autopsy(rows).wasted == {"steps": 4, "tokens": 105, "seconds": 10}


def test_a_long_loop_is_counted_from_its_start():
    found = autopsy(["ls(b)=y", *["get(a)!no"] * 2500])
    assert (found.step, found.findings[0]["count"]) == (3, 2500)


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [((1500, 3900, 4096, 4096, 4096), "context_drowning"), ((3990, 4020, 4060, 4090), "survived")],
)
def test_a_window_that_cuts_silently(prompts, expected):
    rows = [{"event": "model_call", "metadata": {"prompt_tokens": n}} for n in prompts]
    assert fate([*rows, {"event": "agent_end"}]) == expected


def test_size_alone_is_a_finding():
    found = autopsy(["read(a)=" + "word " * 30_000, "say:It is long."])
    assert (found.verdict, found.findings[0]["rule"]) == ("survived", "RULE-CONTEXT-DROWNING")


def test_a_chain_of_commands_is_named_whole_since_any_link_can_fail():
    assert "`make && test`" in autopsy([sh("make && ./test", "no", 2)] * 3).summary


@pytest.mark.parametrize(
    ("command", "name"), [("npm run serve -- -p 1", "npm run serve"), ("make 2>&1 | tail", "make")]
)
def test_a_command_is_named_by_what_it_runs(command, name):
    assert autopsy([sh(command, "no", 2)] * 3).summary.startswith(f"`{name}` failed")


def test_a_time_limit_gets_advice_on_time():
    assert "--stall" in autopsy("get(a)=1 end!'time limit reached'").fix
    assert "steps" in autopsy("get(a)=1 end!'Max turns exceeded'").fix


def test_a_tools_error_is_not_counted_among_the_models():
    found = autopsy("get(a) end!'path escapes the root' end!'LLM error 429'")
    assert (found.cause, found.findings[0]["count"]) == ("model_error", 1)


def test_the_task_is_found_under_its_heading_in_a_long_prompt():
    prompt = "Obey the house rules. " * 30 + "\nTask description:\nMend the gate."
    assert autopsy([f"user:{prompt}"]).task == "Mend the gate."
