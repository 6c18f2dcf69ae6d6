"""Serve a site on loopback, under a secret path, to its own page alone."""

import hmac
import json
import logging
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import bytes_text
from embryodb.store.history import read_manifest
from embryodb.viewer.answers import answer, locate
from embryodb.viewer.content import SpecimenContent
from embryodb.viewer.dropping import add_dropped
from embryodb.viewer.packing import pack
from embryodb.viewer.site import Site

READING = ("sql", "locate", "segment")  # the posts that leave the atlas as it is
MOST_BYTES, MOST_IMAGE_BYTES = 100_000, 500_000_000  # that a request may bring
OPEN_COMMITS = 3  # whose sites stay in memory
TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Action = Callable[[SpecimenContent, dict[str, Any]], object]  # from the specimen on show and a JSON object


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a page asks for all its scripts at once

    def __init__(self, site: Site, port: int = 0, actions: Mapping[str, Action] | None = None) -> None:
        """`actions` are further things to post to. Nothing else can write to the atlas."""
        self.actions, self._earlier = (
            actions or {},
            lru_cache(OPEN_COMMITS)(lambda commit: self.site.at(commit)),
        )
        self.site, self.token = site, secrets.token_urlsafe(16)
        self.reading = threading.Lock()  # of the site, which is not made for threads
        self.working = threading.Lock()  # one query or image at a time, so that their caps hold
        self.scratch = tempfile.TemporaryDirectory(prefix="embryodb-view-")
        try:
            super().__init__(("127.0.0.1", port), Handler)
        except (OSError, OverflowError) as error:
            raise EmbryoDBError(f"Port {port} cannot be used: {error}. Give another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def site_at(self, commit: str | None) -> Site:
        """An editable site follows the atlas, and a page keeps to the commit that it names until it has caught up."""
        if not self.site.editable:
            return self.site
        shown = self.site.snapshot
        if commit and commit.isdecimal() and len(commit) < 10:
            return self.site if int(commit) == shown.manifest["commit"] else self._earlier(int(commit))
        if (latest := read_manifest(Path(shown.root))["commit"]) != shown.manifest["commit"]:
            self.site = self.site.at(latest)
        return self.site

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
                content = self.server.site_at(self._options.get("commit")).read(path := path or "index.html")
        except EmbryoDBError as error:
            logging.getLogger("embryodb").error("%s", error)
            return self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        if content is None:
            return self._reply(HTTPStatus.NOT_FOUND, "There is no such file.")
        self._reply(HTTPStatus.OK, content, TYPES.get(Path(path).suffix, "text/plain"))

    def do_POST(self) -> None:
        if (path := self._admitted()) is None:
            return
        length, most = (
            self.headers.get("Content-Length", ""),
            MOST_IMAGE_BYTES if path == "segment" else MOST_BYTES,
        )
        if path not in (*READING, *self.server.actions) or not length.isdecimal():
            message = f"Post to {', '.join(READING)}, with a length. Only `embryodb view --edit` takes edits."
            return self._reply(HTTPStatus.BAD_REQUEST, message)
        if int(length) > most:
            return self._reply(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The page takes at most {bytes_text(most)}."
            )
        body = self.rfile.read(int(length))
        try:
            with self.server.working:
                result = self._work(path, body, self._options)
        except EmbryoDBError as error:
            return self._reply(HTTPStatus.BAD_REQUEST, str(error))
        except Exception as error:  # or the page would take the lost connection for a stopped server
            logging.getLogger("embryodb").exception("A request failed")
            return self._reply(
                HTTPStatus.INTERNAL_SERVER_ERROR, f"That failed: {error!r}. See what embryodb printed."
            )
        self._reply(HTTPStatus.OK, pack(result))

    @property
    def _options(self) -> dict[str, str]:
        return {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}

    def _work(self, path: str, body: bytes, options: dict[str, str]) -> object:
        with self.server.reading:
            site = self.server.site_at(None if path == "segment" else options.get("commit"))
            names = [options.get("name", ""), *filter(None, [options.get("other")])]
            shown = [] if path == "segment" else list(map(site.named, names))
        if path == "segment":
            return add_dropped(site, Path(self.server.scratch.name), body, options)
        if path == "sql":
            return answer(
                site.snapshot, {one.name: one.lineage for one in shown}, body.decode(errors="replace")
            )
        try:
            request = dict(json.loads(body))
        except (ValueError, TypeError, RecursionError):
            raise EmbryoDBError("Post a JSON object.") from None
        if path == "locate":
            return None if (row := locate(shown[0].lineage, request)) is None else shown[0].place(row)
        if shown[0].snapshot is not site.snapshot:
            raise EmbryoDBError(
                "A dropped image is not in the atlas. To proofread it, use `import` and `segment`."
            )
        return self.server.actions[path](shown[0], request)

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
