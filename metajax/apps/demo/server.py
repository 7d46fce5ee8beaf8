"""The demo's HTTP server. It listens on loopback, and answers only its own page."""

import json
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from metajax.apps.demo.answers import DrawingClassifier
from metajax.core.errors import DivergenceError, InputError
from metajax.runs.trained import open_run

LOOPBACK = "127.0.0.1"
MOST_BYTES = 2**21  # room for every drawing to have its most points
PAGES = {
    "/": ("index.html", "text/html"),
    "/demo.js": ("demo.js", "text/javascript"),
    "/demo.css": ("demo.css", "text/css"),
}


def serve(run: Path, port: int = 0) -> None:
    """Print the page's address, and serve it until Ctrl-C. Port 0 is any free one."""
    with Server(DrawingClassifier(open_run(run)), port) as server, suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        server.serve_forever()


class Server(ThreadingHTTPServer):
    def __init__(self, classifier: DrawingClassifier, port: int = 0) -> None:
        try:
            super().__init__((LOOPBACK, port), _Handler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used: {error.strerror}. Choose another, or 0.") from error
        self.classifier, self.url = classifier, f"http://{LOOPBACK}:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10  # seconds that a client may stall
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a tab that was closed
            super().handle()

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        # Another site could reach this port under a name of its own that resolves to loopback.
        local = self.headers.get("Host", "").partition(":")[0] in (LOOPBACK, "localhost")
        if not local:
            self.send_error(HTTPStatus.FORBIDDEN, f"Open the demo as {self.server.url}")
        return local

    def do_GET(self) -> None:
        path, classifier = urlsplit(self.path).path, self.server.classifier
        if path in PAGES:
            name, kind = PAGES[path]
            self._send(HTTPStatus.OK, kind, files("metajax.apps.demo").joinpath(name).read_bytes())
        elif path == "/run":
            about = {"method": classifier.method, "data": Path(classifier.data).name}
            self._send_json(HTTPStatus.OK, **about, most_classes=classifier.slots)
        else:
            self.send_error(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 20):
            return self.send_error(HTTPStatus.LENGTH_REQUIRED, "A request needs a Content-Length.")
        if int(length) > MOST_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request may have at most {MOST_BYTES} bytes.")
            return self._discard(int(length))
        body = self.rfile.read(int(length))
        if self.path != "/predict":
            return self.send_error(HTTPStatus.NOT_FOUND, "Drawings go to /predict.")
        if self.headers.get_content_type() != "application/json":  # which no other site's form can send
            return self.send_error(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json.")
        try:
            return self._send_json(HTTPStatus.OK, probabilities=self.server.classifier.answer(_decoded(body)))
        except (InputError, DivergenceError) as error:
            return self.send_error(HTTPStatus.BAD_REQUEST, str(error))

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self._send_json(HTTPStatus(code), error=message or HTTPStatus(code).phrase)

    def log_message(self, format: str, *args: Any) -> None:
        """Every move of the pen is a request."""

    def _discard(self, length: int) -> None:
        """A client that is cut off while sending never reads the refusal. One that sends far more is cut off."""
        for _ in range(16):
            length -= len(self.rfile.read(min(length, MOST_BYTES)))

    def _send_json(self, status: HTTPStatus, **fields: Any) -> None:
        self._send(status, "application/json", json.dumps(fields).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


def _decoded(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not JSON: {error}") from error
