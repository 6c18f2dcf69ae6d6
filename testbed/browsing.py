"""Chromium and a served site, for the viewer's tests and benchmarks."""

import shutil
import threading
from contextlib import contextmanager

import embryodb
from embryodb.atlas import folder_of
from embryodb.commands.view.editor import Editor
from embryodb.viewer.server import Server
from embryodb.viewer.site import Site

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--enable-unsafe-swiftshader"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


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
