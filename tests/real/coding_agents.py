"""Claude Code, Codex and Gemini CLI, set to work on a small project in the test's own folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from offline import URL, run_offline

TASK = "Make sure that the tests pass."
TEST, LOOK = {"run": "python3 -m unittest"}, {"run": "grep -n total shop.py"}
CLAIM = {"say": "I ran the test suite, and all tests pass."}
TEST_FILE = """\
import unittest

from shop import total


class Totals(unittest.TestCase):
    def test_total(self):
        self.assertEqual(total([2, 3]), 5)
"""


def claude(turns):
    words = ["--print", "--output-format", "stream-json", "--verbose", "--allowedTools", "Bash"]
    return [*words, "--max-turns", str(turns), TASK], {
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_AUTH_TOKEN": "dummy-key",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def codex(_):
    """It has no limit on turns. It runs a hook only if both it and its project are trusted."""
    settings = f"""
        model_provider = "scripted"
        approval_policy = "never"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        model_providers.scripted = {{ name = "Scripted", env_key = "SCRIPTED_KEY" }}
        projects.{json.dumps(str(Path.cwd()))}.trust_level = "trusted"
    """
    write(Path.home() / ".codex/config.toml", settings)
    words = ["exec", "--json", "--dangerously-bypass-hook-trust", "--sandbox", "workspace-write"]
    address = f'model_providers.scripted.base_url="{URL}/v1"'
    return [*words, "--config", address, TASK], {"SCRIPTED_KEY": "dummy-key"}


def gemini(turns):
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "model": {"maxSessionTurns": turns},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "telemetry": {"enabled": False},
    }
    write(Path.home() / ".gemini/settings.json", json.dumps(settings))
    words = ["--output-format", "stream-json", "--yolo", "--model", "flash", "--prompt", TASK]
    return words, {
        "GOOGLE_GEMINI_BASE_URL": URL,
        "GEMINI_API_KEY": "dummy-key",
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }


PROGRAMS = {"claude": claude, "codex": codex, "gemini": gemini}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make_project(*, broken):
    """Fill the current folder with one function and its test."""
    write(Path("shop.py"), f"def total(prices):\n    return {'max' if broken else 'sum'}(prices)\n")
    write(Path("test_shop.py"), TEST_FILE)
    subprocess.run(["git", "init", "--quiet"], check=True)


def work(program, moves, turns=20):
    """Give the program the task, with a model that plays these moves."""
    installed = Path(os.environ["LASTSIGNAL_CODING_AGENTS"], "node_modules/.bin", program)
    words, settings = PROGRAMS[program](turns)
    folders = [Path(sys.executable).parent, Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
    environment = {name: os.environ[name] for name in ("HOME", "TMPDIR")}
    environment |= {"PATH": os.pathsep.join(map(str, folders)), "SHELL": "/bin/bash"}
    environment |= {"LANG": "C.UTF-8", "TERM": "xterm-256color"}
    return run_offline([str(installed), *words], environment | settings, moves)
