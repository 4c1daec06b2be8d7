"""What `run` makes of an agent's output, and what it stores."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from supervised import PIPES, RUN, agent, recorded, run
from support import FIXTURES, PRODUCT, ROOT, steps_of

import lastsignal

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_the_three_kinds_of_event_on_either_stream():
    code = """
        print('progress __LS_EVENT__ {"event": "tool_call", "tool": "a", "status": "ok"}')
        print('{"unrelated": 1}\\n[info] tool=x\\n{"type": "warning", "text": "no event"}')
        print('{"event_type": "tool_call", "operation": "b"}')
        time.sleep(0.2)
        sys.stderr.write('[tool_result] tool=b status=failed attempt=2 error="no \\\\"way\\\\""')
    """
    run(agent(code))
    results = [step[1:] for step in steps_of("trace.jsonl") if step[0] == "result"]
    assert results == [("a", "", "ok"), ("b", 'no "way"', "failed")]


@pytest.mark.parametrize("name", ["claude-stream", "codex-exec", "spans", "native"])
def test_a_format_that_the_agent_prints_goes_to_its_reader(name):
    done = run([*RUN, "--strict", "--", "cat", FIXTURES / f"{name}.jsonl"])
    assert (done.returncode, recorded().cause, recorded().tool_calls) == (1, "unread_error", 1)


def test_the_demo_dies_by_default_and_lives_when_asked():
    demo = [*PRODUCT, "run", "--no-ai", "--", sys.executable, ROOT / "examples" / "demo_agent.py"]
    done = run([*demo, "--succeed"])
    assert (done.returncode, b"survived" in done.stderr, os.listdir()) == (0, True, [".lastsignal"])
    done = run(demo)
    assert (done.returncode, b"retry loop" in done.stderr) == (1, True)
    assert b"retry loop" not in done.stdout
    for folder in (Path("reports"), Path(".lastsignal/traces")):
        assert (folder / ".gitignore").is_file()
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("[!.]*")} == {0o600}


def test_a_false_done_is_dead_though_the_agent_exits_0():
    done = run([*RUN, "--", sys.executable, ROOT / "examples" / "plain_agent.py"])
    assert (done.returncode, recorded().cause) == (0, "unread_error")
    assert len(list(Path("reports").glob("*.md"))) == 1


CRASHES = {
    "plain": "x = {}\nx['name']",
    "chained": "try: 1 / 0\nexcept Exception: {}['name']",
    "note": "e = KeyError('name'); e.__notes__ = ['During task 7']\nraise e",
}
if sys.version_info >= (3, 11):
    CRASHES["group"] = (
        "try:\n    {}['name']\nexcept KeyError as e: raise ExceptionGroup('tasks', [e]) from None"
    )


@pytest.mark.parametrize("flags", [(), ("--no-tap",)])
@pytest.mark.parametrize("kind", CRASHES)
def test_a_crash_is_named_with_its_file_and_line(kind, flags):
    run(agent(CRASHES[kind], *flags))
    assert recorded().summary.startswith("It crashed at agent.py:3: KeyError: 'name'")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("class RateLimitError(Exception): pass\nraise RateLimitError('429')", "model_error"),
        ("raise RuntimeError('Max turns (10) exceeded')", "max_steps"),
        ("os.kill(os.getpid(), 9)", "killed"),
        ("sys.excepthook = lambda *_: None\n1 / 0", "crash"),
        ("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()", None),
        ("os.system(sys.executable + ' -c 1/0')", None),
        ("os.system(sys.executable + ' -c 1/0'); sys.exit(1)", "unrecovered_failure"),
    ],
)
def test_endings(code, cause):
    run(agent(code))
    assert recorded().cause == cause


def test_a_native_fault_and_a_crash_behind_a_launcher():
    run(agent("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nos.abort()"))
    assert recorded().summary == "It crashed at agent.py:3: SIGABRT"
    agent("1 / 0")
    run([*RUN, "--", "sh", "-c", f"{sys.executable} agent.py; exit $?"])
    assert "agent.py:2: ZeroDivisionError" in recorded().summary


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
@pytest.mark.parametrize("flags", [(), ("--no-tap",)])
def test_a_node_error(flags):
    Path("agent.js").write_text("\nnull.name;")
    run([*RUN, *flags, "--", "node", "agent.js"])
    assert recorded().summary.startswith("It crashed at agent.js:2: TypeError")


def test_a_panic_in_another_language():
    run([*RUN, "--", "sh", "-c", "echo 'panic: index out of range' >&2; exit 2"])
    assert recorded().summary == "It crashed: panic: index out of range"


def test_warnings_and_the_end_of_stderr_are_evidence():
    done = run(agent("import warnings; warnings.warn('odd', RuntimeWarning); sys.exit('no disk')"))
    notes = [text for kind, _, text, _ in steps_of("trace.jsonl") if kind == "note"]
    assert "RuntimeWarning: odd" in notes[0]
    assert "no disk" in recorded().summary
    assert b"help trace" in b" ".join(done.stderr.split())


def test_secrets_are_not_stored():
    code = """
        import json
        key = os.environ["SHOP_TOKEN"]
        meta = {"args": {"password": "hunter22", "note": "use " + key}}
        print(json.dumps({"event": "tool_call", "tool": "login", "metadata": meta}))
        raise ValueError("sk-ant-" + "a1" * 20 + " " + key)
    """
    run([*agent(code), "plain'words9"], env=os.environ | {"SHOP_TOKEN": "plain'words9"})
    stored = Path("trace.jsonl").read_text() + next(Path("reports").glob("*.md")).read_text("utf-8")
    assert "login" in stored
    assert not any(secret in stored for secret in ("hunter22", "words9", "a1a1"))


def test_a_secret_variable_is_not_stored_in_its_url_spelling():
    code = "print('[tool_call] tool=get args=https://host/?q=a%2Fb%2Bc%3D9917')"
    run(agent(code), env=os.environ | {"SHOP_KEY": "a/b+c=9917"})
    assert "9917" not in Path("trace.jsonl").read_text()


def test_each_run_that_one_process_prints_gets_its_ending():
    code = "for n in 'ab': print(f'[tool_call] trace_id={n} tool=ls status=ok')"
    found = [json.loads(line) for line in run(agent(code, "--json")).stderr.splitlines()]
    assert [(row["run"], row["verdict"]) for row in found] == [("a", "survived"), ("b", "survived")]


def test_an_earlier_trace_is_set_aside():
    run(agent(""))
    before = Path("trace.jsonl").read_text()
    assert b"trace.1.jsonl" in run(agent("")).stderr
    assert Path("trace.1.jsonl").read_text() == before


def test_a_file_that_is_no_trace_is_refused_as_one_and_the_agent_never_starts():
    Path("trace.jsonl").write_text("precious")
    done = run(agent("print('started')"))
    assert (done.returncode, done.stdout, Path("trace.jsonl").read_text()) == (2, b"", "precious")


def test_parallel_runs_with_one_id_each_leave_a_report():
    command = agent("print('[tool_call] trace_id=same tool=a error=no'); sys.exit(1)")
    command = [word for word in command if word not in ("-t", "trace.jsonl")]
    children = [subprocess.Popen(command, **PIPES) for _ in range(8)]
    assert [child.communicate() and child.returncode for child in children] == [1] * 8
    assert len([path for path in Path("reports").glob("*.md") if path.stat().st_size]) == 8


@pytest.mark.parametrize(("second", "cause"), [("tok_b_22", None), ("tok_a_11", "duplicate")])
def test_stored_secrets_stay_different_or_equal(second, cause):
    code = f"""
        import json
        for card in ("tok_a_11", "{second}"):
            meta = {{"args": {{"card_token": card}}, "output": "ok"}}
            print(json.dumps(dict(event="tool_call", tool="charge", status="ok", metadata=meta)))
        print("[agent_end] status=ok output=Charged.")
    """
    run(agent(code))
    assert recorded().cause == (cause and "duplicate_side_effect")
    assert "tok_" not in Path("trace.jsonl").read_text()


def test_a_secrets_tag_differs_from_run_to_run_so_that_no_guess_can_be_tested():
    assert len({lastsignal.Scrubber({}).text("password=hunter22") for _ in range(9)}) == 9


def test_a_password_that_is_a_word_renames_no_tool_and_hides_no_cause():
    code = "print('[tool_call] tool=postgres_query error=\"timeout for postgres\"'); sys.exit(1)"
    run(agent(code), env=os.environ | {"POSTGRES_PASSWORD": "postgres", "A_SECRET": "timeout"})
    assert (recorded().tool, recorded().error[:22]) == ("postgres_query", "timeout for [redacted:")


def test_a_trace_that_cannot_be_written_costs_one_warning():
    os.mkdir("trace.jsonl")
    done = run(agent("for _ in 'abc': print('[tool_call] tool=a error=no')"))
    assert (done.stdout.count(b"\n"), done.stderr.count(b"cannot write")) == (3, 1)
    assert b"retry loop" in done.stderr


def test_json_goes_to_stderr_and_matches_the_stored_trace():
    done = run(agent("for _ in 'abc': print('[tool_call] tool=a error=no')", "--json"))
    assert json.loads(done.stderr) == json.loads(recorded().to_json())
