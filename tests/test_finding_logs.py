"""`--from AGENT`: this folder's sessions, wherever each coding agent keeps them."""

import hashlib
import json
import os
import re
from pathlib import Path

import pytest
from support import fixture_rows, write


def slug(folder):
    return re.sub(r"[^A-Za-z0-9]", "-", folder)


def session(agent, folder):
    """Where in the home folder a session for a project lies, and its rows."""
    name = {"claude": "claude-code", "qwen": "claude-code", "codex": "codex-rollout"}
    name |= {"gemini": "gemini-chat", "copilot": "copilot-cli", "kimi": "messages"}
    rows = fixture_rows(name.get(agent, "pi"))
    head = rows[0].get("payload") or rows[0].get("data", {}).get("context") or rows[0]
    if agent == "gemini":
        head["projectHash"] = hashlib.sha256(folder.encode()).hexdigest()
    else:
        head["cwd"] = folder
    place = {
        "claude": f".claude/projects/{slug(folder)}/%s.jsonl",
        "qwen": f".qwen/projects/{slug(folder)}/chats/%s.jsonl",
        "codex": ".codex/sessions/2026/11/02/rollout-%s.jsonl",
        "gemini": ".gemini/tmp/shop/chats/session-%s.jsonl",
        "copilot": ".copilot/session-state/%s/events.jsonl",
        "kimi": f".kimi/sessions/{hashlib.md5(folder.encode()).hexdigest()}/%s/context.jsonl",
        "pi": ".pi/agent/sessions/shop/%s.jsonl",
        "openclaw": ".openclaw/agents/main/sessions/%s.jsonl",
    }
    return str(Path(os.environ["HOME"], place[agent])), rows


def sources(done):
    return [json.loads(line)["source"] for line in done.out.splitlines()]


@pytest.mark.parametrize(
    "agent", ["claude", "codex", "gemini", "copilot", "qwen", "kimi", "pi", "openclaw"]
)
def test_the_newest_session_of_this_folder_or_all_of_some_time(cli, agent):
    assert cli("--from", agent).code == 2
    place, rows = session(agent, os.getcwd())
    for name, age in (("ancient", 40), ("old", 3), ("new", 2)):
        path = write(rows, place % name)
        os.utime(path, (path.stat().st_mtime - age * 86_400,) * 2)
    elsewhere, other_rows = session(agent, "/x")
    write(other_rows, elsewhere % "other")
    assert sources(cli("--from", agent, "--json")) == [place % "new"]
    assert sources(cli("--from", agent, "--since", "30d", "--json")) == [
        place % "new",
        place % "old",
    ]
    assert "card expired" in cli("show", "--from", agent).out


def test_nested_sub_agents_come_with_their_session_and_helpers_do_not(cli):
    place, rows = session("claude", os.getcwd())
    write(rows, place % "s")
    for name in ("workflows/w/agent-a1", "agent-acompact-1"):
        marks = {"isSidechain": True, "agentId": name.partition("agent-")[2]}
        write([row | marks for row in rows], place % f"s/subagents/{name}")
    done = cli("--from", "claude", "--json")
    assert (done.code, [Path(path).stem for path in sources(done)]) == (1, ["s", "agent-a1"])


def test_a_codex_sub_agent_comes_with_its_session(cli):
    place, rows = session("codex", os.getcwd())
    os.utime(write(rows, place % "main"), (1, 1))
    source = {"subagent": {"thread_spawn": {"parent_thread_id": rows[0]["payload"]["id"]}}}
    rows[0]["payload"] |= {"id": "child", "source": source}
    write(rows, place % "child")
    assert sources(cli("--from", "codex", "--json")) == [place % "main", place % "child"]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no path that long")
def test_a_long_project_path(cli):
    deep = Path("a" * 120, "b" * 120).absolute()
    deep.mkdir(parents=True)
    os.chdir(deep)
    place, rows = session("claude", str(deep))
    path = write(rows, place.replace(slug(str(deep)), slug(str(deep))[:200] + "-1x9k") % "s")
    assert sources(cli("--from", "claude", "--json")) == [str(path)]


@pytest.mark.parametrize(
    ("agent", "variable", "inside"),
    [("claude", "CLAUDE_CONFIG_DIR", ".claude"), ("gemini", "GEMINI_CLI_HOME", "")],
)
def test_a_folder_that_a_variable_has_moved(cli, monkeypatch, agent, variable, inside):
    place, rows = session(agent, os.getcwd())
    write(rows, place % "s")
    monkeypatch.setenv(variable, str(Path(os.environ["HOME"], inside)))
    monkeypatch.setenv("HOME", os.getcwd())
    assert sources(cli("--from", agent, "--json")) == [place % "s"]
