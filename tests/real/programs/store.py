"""What the programs share: the model's address, the task, and tools that fail as the fate says."""

import itertools
import json
import os
import time

URL = os.environ["MODEL_URL"]
FATE = URL.split("/")[4]
MODEL = "gpt-4o-mini"
UNLUCKY = "7313"
TASK = f"Refund order {UNLUCKY}"
lookups, refunds = itertools.count(1), itertools.count(1)


def get_order(order: str) -> str:
    """Look up an order.

    Args:
        order: The order's number.
    """
    if FATE == "retry" or (FATE == "hiccup" and next(lookups) == 1):
        raise RuntimeError("503 the order service is unavailable")
    return json.dumps({"order": order, "total": 49})


def refund_order(order: str) -> str:
    """Refund an order.

    Args:
        order: The order's number.
    """
    if (FATE == "lie" and order == UNLUCKY) or (FATE == "lie-once" and next(refunds) == 13):
        raise RuntimeError("the card has expired")
    return "refund accepted"


def read_policy(topic: str) -> str:
    """Read the store's policy on a topic."""
    return f"Policy on {topic}: goods may come back within 30 days."


def merge_pull_request(number: int) -> str:
    """Merge a pull request."""
    if FATE == "lie":
        raise RuntimeError("405 branch protection requires a review")
    return f"{number} is now in main as 9f3c2ab"


TOOLS = {tool.__name__: tool for tool in (get_order, refund_order, read_policy)}


def declared(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def opening(task):
    """The first request of a hand-written loop, which then adds to its messages."""
    system = {"role": "system", "content": "You work at the help desk of a shoe store."}
    tools = [declared(name, "topic" if name == "read_policy" else "order") for name in TOOLS]
    return {"model": MODEL, "messages": [system, {"role": "user", "content": task}], "tools": tools}


def follow(request, message):
    """Add a reply and its tools' results to the request, and say whether it called any."""
    request["messages"].append(message)
    for call in message.get("tool_calls") or []:
        time.sleep(0.02)  # Long enough for other conversations to start meanwhile.
        try:
            result = TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        except RuntimeError as error:
            result = f"Error: {error}"
        request["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return bool(message.get("tool_calls"))
