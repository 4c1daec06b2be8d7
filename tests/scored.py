"""Short ways to write a scored conversation."""

import json

from support import TRACES

BEFORE, AFTER = (TRACES / "wrong_result" / f"{side}.jsonl" for side in ("before", "after"))
LOOK = ("get_order", {"order": 7}, "4410 or 8127, total 96")


def swap(item, result="ok", **more):
    return "exchange_items", {"order": 7, "item": item, **more}, result


def chat(*calls, answer="Here you are."):
    messages = [{"role": "user", "content": "Help with order 7"}]
    for n, (name, given, result) in enumerate(calls):
        call = {"id": f"c{n}", "function": {"name": name, "arguments": json.dumps(given)}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": result})
    return [*messages, {"role": "assistant", "content": answer}]


def trial(reward, *calls, task="t", **how):
    return {"task_id": task, "reward": reward, "messages": chat(*calls, **how)}
