"""A loopback HTTP server for mocks."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """Serve `answer(path, body) -> (status, headers, data)`, and yield the URL.

    Data that is a list of bytes is sent in chunks; anything but bytes is sent as JSON.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = answer(self.path, json.loads(body or "null"))
            if isinstance(data, list):
                headers = headers | {"Transfer-Encoding": "chunked"}
                data = b"".join(b"%x\r\n%s\r\n" % (len(x), x) for x in [*data, b""])
            else:
                data = data if isinstance(data, bytes) else json.dumps(data).encode()
                headers = {
                    "Content-Type": "application/json",
                    "Content-Length": len(data),
                } | headers
            with suppress(OSError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
