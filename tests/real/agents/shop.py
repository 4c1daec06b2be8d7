"""What every agent here shares: the task, the tools and the scripted model's address."""

import json
import sys

URL, MODE = sys.argv[1], sys.argv[2]
TASK = "Refund order 7310"


def get_order(order: str) -> str:
    """Look up an order."""
    return json.dumps({"order": order, "total": 49})


def refund_order(order: str) -> str:
    """Refund an order."""
    if "done" in URL or "crash" in URL:
        raise RuntimeError("the card has expired")
    return "refund accepted"


TOOLS = {"get_order": get_order, "refund_order": refund_order}
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
FUNCTIONS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in TOOLS]
CATCHES = "crash" not in URL


def call(name, arguments):
    if name not in TOOLS:
        return f"Error: unknown tool {name}"
    try:
        return TOOLS[name](**arguments)
    except RuntimeError as error:
        if not CATCHES:
            raise
        return f"Error: {error}"
