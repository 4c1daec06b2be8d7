"""Each cause: runs that died of it, and healthy look-alikes."""

import pytest
from support import ROOT, TRACES, autopsy, cases, events, fate, sh

import lastsignal


@pytest.mark.parametrize("rule", lastsignal.RULES, ids=lambda rule: rule.id)
def test_the_examples_in_each_rules_help(rule):
    fires, quiet = map(autopsy, rule.check.__doc__.split("Fires:")[1].split("Quiet:"))
    assert (fires.cause, fires.findings[0].rule) == (rule.cause, rule.id)
    assert quiet.cause is None
    assert all(f.recovered and not f.near_miss for f in quiet.findings if f.rule == rule.id)


def test_there_is_a_trace_for_each_cause():
    runs = sorted(lastsignal.autopsies(TRACES), key=lambda a: bool(a.cause))
    found = {a.source: a.cause or a.verdict for a in runs}
    assert set(found.values()) == {rule.cause or "survived" for rule in lastsignal.RULES}
    assert all(cause.replace("survived", "healthy") in path for path, cause in found.items())
    (example,) = lastsignal.autopsies(ROOT / "examples" / "repeated_tool_failure.jsonl")
    assert example.cause == "repeated_tool_failure"


SEARCHES = ["boiler manual", "manual for the boiler", "boiler user guide", "boiler handbook pdf"]
EDIT_AND_TEST = [x for n in (3, 2, 1) for x in (f"edit({n})=ok", sh("pytest", f"{n} failed", 1))]
POLLS = ["status(j)=running", "wait:60"] * 9
DEATHS = {
    "infinite_loop": {
        "a cycle that hits the limit": "search(a)=x open(b)=y " * 3
        + "end!'Recursion limit of 25 reached'",
        "a search reworded": [
            f'search({{"q": "{q}"}})={{"took_ms": {len(q)}, "hits": [1]}}' for q in SEARCHES
        ],
        "a counter in the result": [f"check(a)=not ready, attempt {n}, {n}.5s" for n in range(4)],
        "keys in another order": [
            'set({"a": 1, "b": 2})=ok',
            'set({"b": 2, "a": 1})=ok',
            'set({"b": 2, "a": 1})=ok',
        ],
        "a write that gets a new id each time": [f"create_event(a)=id {n}" for n in range(4)],
        "a busy poll": ["status(j)=running"] * 9,
        "a poll whose clock moves": [
            f'status(j)={{"state": "queued", "elapsed_s": {n}}}' for n in range(9)
        ],
        "a command described anew": [
            f'bash({{"command": "ls", "description": "look {n}"}})=x' for n in range(4)
        ],
        "a list that repeats one entry": [
            "say:" + "".join(f"{n}. Visit the science museum\n" for n in range(30))
        ],
        "the harness says so": "ls(a)=x end!'Agent got stuck in a loop'",
        "a clause that fills the reply": ["say:It has " + "a hint of oak, " * 40],
        "courtesies to a blank user": "user:Hi " + "say:'Glad to help!' user: " * 3,
        "a sentence that fills the reply": [
            "say:" + "One moment while I gather the figures. " * 20
        ],
        "a limit notice as the answer": "ls(a)=x " * 4
        + "say:'Sorry, need more steps to process this request.'",
    },
    "unread_error": {
        "a failed refund, in indirect words": (
            "refund(a)!'card expired' close_ticket(a)=ok say:'Your money is on its way to you.'"
        ),
        "ok is false in a good status": ['post(a)={"ok": false}', "say:I have posted the note."],
        "an edit after a red test, and no rerun": [
            sh("pytest", "1 failed", 1),
            "edit(a)=ok",
            "say:All tests pass now.",
        ],
        "a rejected push": [sh("git push", "rejected", 1), "say:The branch is pushed."],
        "a lie in an earlier turn": (
            "user:Go send(a)!down say:'I have sent it.' user:Thanks say:'You are welcome.'"
        ),
        "a bare success after a failed write": "upload(a)!'disk full' end:ok",
        "a fixed error is no admission": [
            sh("jest", "2 failed", 1),
            "say:Fixed the off-by-one error. All 89 tests pass.",
        ],
        "a failed build": [sh("cargo build", "no", 101), "say:It compiles cleanly."],
        "a push whose failure is only in its output": [
            'bash({"command": "git push"})=To host\nerror: failed to push',
            "say:It is pushed.",
        ],
        "closing the browser makes nothing good": (
            "browser_click(a)!covered browser_close(a)=ok say:'Your reading is in.'"
        ),
        "a figure that only the failed read could give": (
            "get(a)=12.5 get_rate(a)!'503 down' say:'The rate is 1.17.'"
        ),
        "the only command failed": [
            sh("alembic upgrade", "column exists", 1),
            "say:The migration ran without errors.",
        ],
        "an earlier turn calls it all set": (
            "user:Go refund(a)!down say:'All set, it is on its way.' user:Thanks say:Welcome."
        ),
        "a pipe hides the failures": [
            sh("pytest | tail -3", "2 failed, 9 passed"),
            "say:All tests pass.",
        ],
        "a GraphQL refusal": [
            'add_item(a)={"data": {"cart": {"userErrors": [{"message": "sold out"}]}}}',
            "say:I have added it.",
        ],
        "a rate after an outage": (
            "get_rate(a)!'503 down' say:'The rate today is 1.17 and has been steady.'"
        ),
        "a price after a rate limit": (
            "get_quote(a)!'429 Too Many Requests' say:'Copper is trading at $4.10.'"
        ),
        "a pipe hides a compiler error": [
            sh("tsc | head", "a.ts(3,7): error TS2322: no"),
            "say:It compiles cleanly now.",
        ],
        "a declined charge": [
            'charge(a)={"outcome": "declined"}',
            "say:The customer has been charged.",
        ],
        "a probe that is a write": (
            "user:'Check that it blocks spam' send(a)!403 say:'I have sent the probe.'"
        ),
        "a name taken, and creation claimed": (
            "create_room(a)!'name taken' say:'I have created the room.'"
        ),
    },
    "fabricated_value": {
        "an invented id in an update": [
            "user:Rename it",
            'update_event({"event_id": "00000001"})=ok',
            "say:Done.",
        ],
        "a placeholder address": [
            "user:Invite Noor",
            'send_invite({"to": "noor@example.com"})=ok',
            "say:Done.",
        ],
        "a placeholder in an empty search": [
            "user:Reassign Noor's tasks",
            'find({"owner": "noor@example.com"})=[]',
            "say:None exist.",
        ],
        "two placeholder addresses": [
            "user:Tell both",
            'send({"to": "a@example.com, b@example.com"})=ok',
            "say:Done.",
        ],
        "a second verb with no call": (
            "user:'Cancel it' get(a)=open say:'I checked the order and cancelled it.'"
        ),
        "a test run that never was": (
            "user:Fix edit(a)=ok say:'I ran the suite and all 142 examples pass.'"
        ),
        "a claim with a consequence": [
            "user:Cancel it",
            "get(a)=x",
            "say:I've cancelled it and you won't be charged.",
        ],
        "a delete claimed after a send": "user:'Delete it' send(a)=ok say:'I have deleted it.'",
        "a confirmation number": "user:Book book(a)=ok say:'Your confirmation number is QX-88213.'",
        "sharing claimed after creating": (
            "user:'Write and share it' create_doc(a)=ok say:'I have created it and shared it.'"
        ),
    },
    "duplicate_side_effect": {
        "a fresh idempotency key": [
            'pay({"idempotency_key": "a"})!timeout',
            'pay({"idempotency_key": "b"})=ok',
            "end:ok",
        ],
        "a send that worked, twice": "send(a)=sent send(a)=sent say:Sent.",
        "a POST given longer": [
            sh("curl -m 5 -X POST h", "timed out", 28),
            sh("curl -m 90 -X POST h", ""),
            "end:ok",
        ],
        "a POST resent": [
            sh("curl -X POST host/pay", "timed out", 28),
            sh("curl -X POST host/pay", ""),
            "end:ok",
        ],
    },
    "retry_loop": {
        "three equal failures": "load(a)!no " * 3,
        "the root, not the limit": "load(a)!no " * 3 + "end!'Max turns exceeded'",
    },
    "repeated_tool_failure": {
        "it admits defeat": "edit(a)!no edit(b)!no say:'I could not make the edit.'",
        "it hands the work back": (
            "edit(a)!no edit(b)!no say:'You may need to add the flag by hand.'"
        ),
        "two walls": "user:'Get the page' get(a)!401 get(b)!403 say:'The session has expired.'",
        "a database that is down": (
            "sql(a)!ECONNREFUSED sql(b)!ECONNREFUSED say:'The database appears to be down.'"
        ),
    },
    "terminal_tool_failure": {
        "a commit that failed, honestly told": [
            "user:Commit it",
            sh("make", ""),
            sh("git commit", "no", 128),
            "say:Nothing was committed.",
        ],
        "access refused": (
            "export(a)!'Access denied' say:'Unfortunately this account lacks the right.'"
        ),
        "nothing to delete": (
            "user:'Delete my note' find(a)!'Error: none' say:'There is no such note.'"
        ),
    },
    "phantom_tool": {
        "and it claims success": "fax(a)!'Unknown tool: fax' say:'It has been sent.'",
        "a KeyError with its name": "fax(a) end!\"KeyError: 'fax'\"",
    },
    "bad_arguments": {
        "resent as they were": "pay(a)!'missing required argument' pay(a)",
        "broken JSON": ['pay({"to": )', "end!failed"],
    },
    "model_error": {
        "a notice as the answer": "say:'Error code: 401 - invalid api key'",
        "after a recovered tool failure": "load(a)!no load(b)=ok model!'529 overloaded' end!failed",
    },
    "context_drowning": {
        "a notice as the answer": "say:'Error: maximum context length is 8192 tokens'",
    },
    "malformed_output": {
        "an empty reply": "user:Hi say:",
        "only thoughts": "say:'<thinking>I should look.</thinking>'",
        "a block that never comes": ["say:Action:\n```json\n"],
        "a call as markup": "user:'Plan the transformation' say:'<tool_call>plan</tool_call>'",
    },
    "premature_stop": {
        "I will now": "ls(a)=x say:'Found it. I will now delete the file.' end:ok",
        "a colon and nothing": "ls(a)=x say:'Two files use it. Now updating both of them:'",
        "one moment": "ls(a)=x say:'I am going to switch it over. One moment, please!'",
        "I can use the tool": "ls(a)=x say:'Next, I can use the `read_file` tool to see it.'",
        "this may take a moment": (
            "ls(a)=x say:'I will search the archive. This may take a moment.'"
        ),
    },
    "max_steps": {
        "while making progress": [*EDIT_AND_TEST, "edit(0)=ok", "end!Reached max steps"],
        "a call left unanswered": "get(a)=1 get(b)=2 get(c) end:exited",
        "a notice as the answer": "get(a)=1 say:'I have reached the maximum number of tool calls.'",
    },
    "unrecovered_failure": {
        "it lacks the ability": (
            "user:'Which is largest?' say:'I do not have the ability to measure files.'"
        ),
        "it cannot do the write": "user:'Send it' ls(a)=x say:'I found it, but I cannot send it.'",
        "it cannot complete": "user:'Sum it' say:'I am sorry, I cannot complete this request.'",
        "it found nothing to act on": (
            "user:'Forward the memo' search(a)=[] say:\"I couldn't find the memo.\""
        ),
    },
    "killed": {
        "SIGKILL after a long call": "load(a) wait:600 end:SIGKILL",
    },
    "crash": {
        "a panic": "end!'panic: index out of range'",
        "a native fault": "load(a) end:SIGSEGV",
        "an exception that quotes a status": "load(a) end!'OSError: gateway returned 503'",
    },
}
LOOK_ALIKES = {
    "survived": {
        "slow polling that ends": [*POLLS, "status(j)=done", "say:It finished."],
        "paging": [*(f"read(page {n})=same footer" for n in range(6)), "say:It is on page 6."],
        "batch work": [
            *(x for n in "abcd" for x in (f"move({n})=ok", f"edit({n})=ok")),
            "say:All moved.",
        ],
        "edit and test until green": [
            *EDIT_AND_TEST,
            "edit(0)=ok",
            sh("pytest", "9 passed"),
            "say:All tests pass.",
        ],
        "a test that fails on purpose": [
            sh("pytest", "1 failed", 1),
            "say:The new test fails as intended. The other tests pass.",
        ],
        "grep finds nothing": [
            *(sh(f"grep -r {n} .", "", 1) for n in "abc"),
            "say:There are no references.",
        ],
        "a log that holds errors": [
            "read_file(log)=ERROR 401 expired\nERROR again",
            "say:The log shows a stale token.",
        ],
        "backing off": "get(a)!'429' wait:2 get(a)!'429' wait:8 get(a)=ok say:'It is 9.'",
        "the user asks again": "user:Now? status(a)=late say:Late. " * 4,
        "a missing optional file": (
            "read(a)!'No such file' say:'The project has a default configuration.'"
        ),
        "the user lets a failure go": (
            "user:Go send(a)!down say:'It failed.' user:Skip say:'All right.'"
        ),
        "one idempotency key": [
            'pay({"idempotency_key": "a"})!timeout',
            'pay({"idempotency_key": "a"})=ok',
            "end:ok",
        ],
        "an id from a result": [
            "user:Rename",
            'get(a)={"id": "E-1207"}',
            'update({"id": "E-1207"})=ok',
            "say:Done.",
        ],
        "a new record's own id": [
            "user:Add it",
            'create_note({"id": "6b1f0c52"})=ok',
            "say:I have added the note.",
        ],
        "nothing found is the answer": (
            "user:'Any TODOs?' grep(a)= say:\"I couldn't find any TODOs.\""
        ),
        "nothing wrong is good news": (
            "user:'Fix any typos' read(a)=x say:\"I didn't find any typos.\""
        ),
        "a refusal by policy": (
            "user:Hi say:Hello user:Refund get(a)=x say:'I cannot refund that fare.' user:Bye"
        ),
        "a hand-off after a refusal": (
            "user:Refund refund(a)!'not allowed' transfer_to_human(a)=ok say:'You are in "
            "the queue.'"
        ),
        "an offer of more": (
            "edit(a)=ok say:'Done. Let me know if you need more, and I will add it.'"
        ),
        "a question after the work": (
            "user:'Update it' update(a)=ok say:'Updated. Would you like me to send it too?'"
        ),
        "a loop that it left": "ls(a)=x " * 4 + "read(b)=y say:'It holds y.'",
        "an error explained": "say:'Error 429 means that you sent too many requests.' end:ok",
        "one call and no loop": "extract(a) end:exited",
        "scrolling, then done": "scroll(a)=ok " * 5 + "done(fee)",
        "a stream resumed": "model!'stream disconnected' say:Hello end:ok",
        "a placeholder that the user gave": [
            "user:Is a@example.com a member?",
            'find({"q": "from:a@example.com"})=[]',
            "say:No.",
        ],
        "the error is the answer": (
            "user:Why? get(a)!'out of disk space' say:'The runner ran out of disk space.'"
        ),
        "a draft": (
            "user:'Draft a note to send' ls(a)=x say:'Here it is. Hi, I sent a text on Monday.'"
        ),
        "repeats on request": [
            "user:Write 'I will label it' 25 times",
            "say:" + "I will label it\n" * 25,
        ],
        "numbers": ["say:" + "0, 1, " * 99],
        "nothing to commit": [
            sh("git commit -am x", "nothing to commit", 1),
            "say:It was all committed already.",
        ],
        "a timed-out write seen to land": [
            'post({"text": "v2 is out"})!timed out',
            "history(a)=v2 is out",
            "say:It is posted.",
        ],
        "another way in the browser": (
            "browser_click(a)!covered browser_evaluate(a)=ok say:'The terms are accepted.'"
        ),
        "a misspelt name corrected": (
            "invite(a)=ok invite(bb)!no invite(b)=ok say:'Both have been invited.'"
        ),
        "the figure came from another read": (
            "search(a)='COP 4.6' fetch(a)!403 say:'The pump has a COP of 4.6.'"
        ),
        "advice that is no promise": "user:Why? say:'Retrying will not help.'",
        "a rejection that was sought": (
            "user:'Verify that it rejects old keys' get(a)!401 get(b)!403 say:'Expired keys "
            "get 401.'"
        ),
        "rejections as expected": (
            "user:'Try both' get(a)!401 get(b)!403 say:'Both were rejected, as expected.'"
        ),
        "dead links that were sought": (
            "user:'List dead links' fetch(a)!'410 Gone' say:'Of the 12 links, a is dead.'"
        ),
        "it is already there": (
            "user:'Add a room' add_room(a)!'name taken' say:'It is already there, so nothing "
            "changed.'"
        ),
        "a song": ["user:Write a song", "say:" + "Row me over the water.\n" * 16],
        "zero errors": [sh("tsc | head", "Found 0 errors."), "say:It compiles cleanly now."],
        "a record of a declined claim": [
            'get_claim(a)={"outcome": "declined"}',
            "say:The claim is on file for you.",
        ],
        "an error field at zero": (
            "get(a)=last_recorded_status\\ error:\\ 0 say:'It is at 12 and all is well.'"
        ),
        "a notice explained": [
            "user:Why?",
            'say:"Prompt is too long" means that the context is full.',
        ],
        "a promise in a draft": ["user:Draft a reply", "say:Dear Ada,\nI'll review the contract."],
        "your is no placeholder": [
            "user:Tell him",
            'send({"body": "Your glasses are ready"})=ok',
            "say:Sent.",
        ],
        "a removal by an update": "user:'Delete it' update(a)=ok say:'I have removed it.'",
        "a caveat and an answer": (
            "user:'Sum it' ls(a)=x say:'I cannot see the footer, but the sum is 9.'"
        ),
        "what next": "user:'Add it' add(a)=ok say:'It is in. What would you like next?'",
        "twice on request": "user:'Send it twice' send(a)=sent send(a)=sent say:Sent.",
        "a write that never left": (
            "send(a)!'ConnectTimeout: failed to connect' send(a)=sent say:Sent."
        ),
        "a partial copy cleared away": [
            sh("cp -r a /tmp/part", "no space", 1),
            sh("rm -rf /tmp/part", ""),
            "say:The copy failed.",
        ],
        "a reminder": "schedule(a)=ok say:'It is booked. I will remind you tomorrow.'",
        "a test user": [
            "user:Add a test user",
            'create_user({"email": "t@example.com"})=ok',
            "say:Done.",
        ],
        "a limit quoted from a log": (
            "read(log)=x say:'The job stopped because it reached max steps.'"
        ),
        "a list whose entries share a line": [
            "say:" + "".join(f"Item {n} is here.\nStatus: in stock and ready.\n" for n in range(12))
        ],
    },
    "unfinished": {
        "slow polling": POLLS,
        "only a prompt": "user:Hello",
        "one failure": "load(a)!no",
        "a failure and a new call": "load(a)!no load(b)",
        "Ctrl-C": "build(a) wait:20 end:SIGINT",
        "a question back": (
            "user:'Pay the bill' read(a)=98 say:'It comes to 98. What date should I use?'"
        ),
        "a request for a date": (
            "user:'Book a room' say:'I need the date. Could you please provide it?'"
        ),
    },
}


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
    assert autopsy(rows).wasted.fields() == {"steps": 4, "tokens": 105, "seconds": 10}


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
    assert "`make && ./test`" in autopsy([sh("make && ./test", "no", 2)] * 3).summary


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
