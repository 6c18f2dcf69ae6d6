"""Serve a site on loopback, under a secret path, to its own page alone."""

import hmac
import json
import logging
import secrets
import sys
import tempfile
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import bytes_text
from embryodb.viewer.answers import answer
from embryodb.viewer.dropping import add_dropped
from embryodb.viewer.packing import pack
from embryodb.viewer.site import Site

MOST_BYTES = {"sql": 100_000, "segment": 500_000_000}  # that a request to each may bring
TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a page asks for all its scripts at once

    def __init__(self, site: Site, port: int = 0) -> None:
        self.site, self.token = site, secrets.token_urlsafe(16)
        self.reading = threading.Lock()  # of the site, which is not made for threads
        self.working = threading.Lock()  # one query or image at a time, so that their caps hold
        self.scratch = tempfile.TemporaryDirectory(prefix="embryodb-view-")
        try:
            super().__init__(("127.0.0.1", port), Handler)
        except (OSError, OverflowError) as error:
            raise EmbryoDBError(f"Port {port} cannot be used: {error}. Give another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def server_close(self) -> None:
        super().server_close()
        self.scratch.cleanup()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # which only means that the page has moved on
            logging.getLogger("embryodb").exception("A request failed")


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        if (path := self._admitted()) is None:
            return
        try:
            with self.server.reading:
                content = self.server.site.read(path := path or "index.html")
        except EmbryoDBError as error:
            logging.getLogger("embryodb").error("%s", error)
            return self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        if content is None:
            return self._reply(HTTPStatus.NOT_FOUND, "There is no such file.")
        self._reply(HTTPStatus.OK, content, TYPES.get(Path(path).suffix, "text/plain"))

    def do_POST(self) -> None:
        if (path := self._admitted()) is None:
            return
        length = self.headers.get("Content-Length", "")
        if path not in MOST_BYTES or not length.isdecimal():
            return self._reply(HTTPStatus.BAD_REQUEST, "Post to sql or segment, with a length.")
        if int(length) > MOST_BYTES[path]:
            return self._reply(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The page takes at most {bytes_text(MOST_BYTES[path])}."
            )
        body = self.rfile.read(int(length))
        options = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        try:
            with self.server.working:
                result = self._work(path, body, options)
        except EmbryoDBError as error:
            return self._reply(HTTPStatus.BAD_REQUEST, str(error))
        self._reply(HTTPStatus.OK, pack(result))

    def _work(self, path: str, body: bytes, options: dict[str, str]) -> object:
        site, name = self.server.site, options.get("name", "")
        if path == "segment":
            return add_dropped(site, Path(self.server.scratch.name), name, body)
        names = [name for _, name in site.specimens]
        if name not in names:
            raise EmbryoDBError(f"The page has no specimen {json.dumps(name)}.")
        with self.server.reading:
            lineage = site.content(names.index(name)).lineage
        return answer(site.snapshot, name, lineage, body.decode(errors="replace"))

    def _admitted(self) -> str | None:
        """The path after the token. A foreign Host is DNS rebinding, and a foreign Origin another page."""
        host = self.headers.get("Host", "")
        token, slash, path = urlsplit(self.path).path.removeprefix("/").partition("/")
        own_host = host.partition(":")[0] in ("127.0.0.1", "localhost")  # a tunnel may change the port
        own_page = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        own_token = hmac.compare_digest(token.encode(), self.server.token.encode())
        if own_host and own_page and own_token and slash:
            return path
        self._reply(HTTPStatus.FORBIDDEN, "Open the whole address that `embryodb view` printed.")
        return None

    def _reply(self, status: HTTPStatus, content: bytes | str, kind: str = "text/plain") -> None:
        body = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        described = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for header in (HEADERS | described).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Paths hold the token, so none is logged."""
