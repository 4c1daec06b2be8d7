"""An agent that dies retrying an expired token, and lives with --succeed.

    python3 lastsignal.py run -- python3 examples/demo_agent.py

It reports what it does by printing events; see `python3 lastsignal.py help trace`.
"""

import json
import sys
import time


def emit(event_type, **fields):
    print(f"[{event_type}]", *(f"{key}={json.dumps(value)}" for key, value in fields.items()))


def load_orders(token):
    time.sleep(0.05)
    if token == "stale":
        raise PermissionError("401 token has expired")
    return "212 orders loaded"


def main():
    emit("agent_start", task="Load the orders file into the warehouse")
    token = "stale"
    for _ in range(3):
        emit("tool_call", tool="load_orders", args="orders.csv")
        try:
            output = load_orders(token)
        except PermissionError as error:
            emit("tool_result", tool="load_orders", status="failed", error=str(error))
            if "--succeed" in sys.argv:
                token = "fresh"
        else:
            emit("tool_result", tool="load_orders", status="ok", output=output)
            emit("agent_end", status="success", output="The orders are loaded.")
            return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
