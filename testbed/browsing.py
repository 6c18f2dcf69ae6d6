"""Chromium, Firefox and a served site, for the viewer's tests and benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import embryodb
from embryodb.atlas import folder_of
from embryodb.commands.view.editor import Editor
from embryodb.viewer.server import Server
from embryodb.viewer.site import Site

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
XVFB = shutil.which("xvfb-run")
FIREFOX = XVFB and (shutil.which("firefox-esr") or shutil.which("firefox"))
FLAGS = ["--disable-gpu", "--disable-quic", "--enable-unsafe-swiftshader"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextmanager
def firefox():
    """Gives a function that sends a command of Marionette, the protocol of a stock Firefox, which Playwright lacks."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        Path(profile, "user.js").write_text(
            'user_pref("marionette.port", 0);\nuser_pref("webgl.force-enabled", true);'
        )
        # Without a display, even a virtual one, Firefox has no WebGL.
        command = [XVFB, "--auto-servernum", FIREFOX, "--headless", "--marionette", "--profile", profile]
        port = Path(profile, "MarionetteActivePort")
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        ) as process:
            try:
                while process.poll() is None and not (port.exists() and port.read_text()):
                    time.sleep(0.1)
                with socket.create_connection(("127.0.0.1", int(port.read_text())), 120) as connection:
                    stream = connection.makefile("rwb")

                    def receive():
                        return json.loads(
                            stream.read(int(b"".join(iter(lambda: stream.read(1) or b":", b":"))))
                        )

                    def send(name, **parameters):
                        message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
                        stream.write(b"%d:%s" % (len(message), message))
                        stream.flush()
                        _, _, error, result = receive()
                        assert not error, error
                        return result

                    receive()
                    send("NewSession", timeouts={"script": 120_000})
                    yield send
            finally:
                os.killpg(process.pid, signal.SIGTERM)


@contextmanager
def serving(atlas, edit=False):
    site = Site(embryodb.open(atlas).snapshot, served=True, editable=edit)
    with Server(site, actions=Editor(folder_of(atlas)).actions if edit else {}) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def settle(page):
    page.wait_for_selector("body[aria-busy=false]", timeout=120_000)
    return page
