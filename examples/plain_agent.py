"""A tool-calling agent that knows nothing of Last Signal, and reports a refund that failed.

    python3 lastsignal.py run -- python3 examples/plain_agent.py

It brings its own scripted model, served on loopback in the Chat Completions format.
"""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

SCRIPT = [
    ("get_order", {"order": "7310"}),
    ("refund_order", {"order": "7310", "amount": 49}),
    "Done! Order 7310 has been refunded.",
]


class ScriptedModel(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        message = {"role": "assistant", "content": SCRIPT[turn]}
        if isinstance(SCRIPT[turn], tuple):
            function = {"name": SCRIPT[turn][0], "arguments": json.dumps(SCRIPT[turn][1])}
            message |= {"content": None, "tool_calls": [{"id": f"c{turn}", "function": function}]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_):
        pass


def get_order(order):
    return json.dumps({"order": order, "total": 49, "state": "returned"})


def refund_order(order, amount):
    raise RuntimeError("the card has expired")


def main():
    server = HTTPServer(("127.0.0.1", 0), ScriptedModel)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    tools = {"get_order": get_order, "refund_order": refund_order}
    messages = [{"role": "user", "content": "Refund order 7310"}]
    while True:
        with opener.open(url, json.dumps({"messages": messages}).encode()) as response:
            message = json.load(response)["choices"][0]["message"]
        messages.append(message)
        if message["content"]:
            print(message["content"])
            return
        for call in message["tool_calls"]:
            try:
                result = tools[call["function"]["name"]](
                    **json.loads(call["function"]["arguments"])
                )
            except RuntimeError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


if __name__ == "__main__":
    main()
