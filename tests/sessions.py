"""Short ways to write a Claude Code session, and to ask the hook about it."""

import io
import json
import os
import sys
from contextlib import redirect_stdout
from unittest import mock

from support import write

import lastsignal


def row(kind, content, **fields):
    message = {"role": kind, "content": content}
    return {"parentUuid": "p", "sessionId": "s", "type": kind, "message": message, **fields}


def user(text, **fields):
    return [row("user", text, **fields)]


def say(text):
    return [row("assistant", [{"type": "text", "text": text}])]


def tool(name, arguments, output, *, failed=False, **fields):
    call = {"type": "tool_use", "id": "c", "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c", "content": output, "is_error": failed}
    return [row("assistant", [call]), row("user", [result], **fields)]


def bash(command, output="", code=0, **fields):
    output = f"Exit code {code}\n{output}" if code else output
    return tool("Bash", {"command": command}, output, failed=bool(code), **fields)


def change(path="src/cart.py", old="max", new="sum"):
    arguments = {"file_path": path, "old_string": old, "new_string": new}
    return tool("Edit", arguments, "The file has been updated.")


def stop_hook(rows, *flags):
    """What the hook sends the agent back with, when it stops after these rows."""
    os.utime(write(rows), (0, 0))
    event = json.dumps({"hook_event_name": "Stop", "transcript_path": "log.jsonl"})
    stdin = io.TextIOWrapper(io.BytesIO(event.encode()))
    with mock.patch.object(sys, "stdin", stdin), redirect_stdout(io.StringIO()) as out:
        assert lastsignal.main(["hook", *flags]) == 0
    return json.loads(out.getvalue() or "{}").get("reason", "")
