"""The `view` command."""

import contextlib
import logging
import threading
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embryodb.atlas import AtlasLike, folder_of, open
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import several
from embryodb.core.report import Report
from embryodb.core.text import bytes_text, counted
from embryodb.viewer.server import Server
from embryodb.viewer.site import Site


@dataclass(frozen=True)
class Written(Report):
    page: Path
    specimens: int
    bytes: int

    def __str__(self) -> str:
        return f"Wrote {counted(self.specimens, 'specimen')} in {bytes_text(self.bytes)}. Open {self.page}"


def view(
    atlas: AtlasLike,
    *,
    out: Path | None = None,
    specimen: str | Sequence[str] = (),
    edit: bool = False,
    port: int = 0,
    browser: bool = True,
) -> Written | None:
    """Show an atlas in a web browser, until Ctrl-C, or write it as a static site.

    Args:
        out: A new folder for a site that works from a disk and on any web host.
        specimen: One to show; may be repeated. By default all.
        edit: Let the page proofread: list the likely errors, and store corrections as curation.
        port: The port on this computer. With 0, any free one.
        browser: Whether to open the page. Its address is printed in any case.
    """
    if edit and out is not None:
        raise EmbryoDBError("A static site cannot be edited. Give either --edit or --out.")
    actions = {}
    if edit:  # only that loads the tracker
        from embryodb.commands.view.editor import Editor

        actions = Editor(folder_of(atlas)).actions
    snapshot = open(atlas).snapshot
    site = Site(snapshot, several(specimen), served=out is None, editable=edit)
    if out is not None:
        out = Path(out).expanduser().absolute()
        with new_output(out, snapshot.root, folder=True) as staged:
            site.write(staged)
        size = sum(file.stat().st_size for file in out.rglob("*.*"))
        return Written(out / "index.html", len(site.specimens), size)
    with (
        Server(site, port, actions) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(server.url, flush=True)
        logging.getLogger("embryodb").info("Serving to this computer only. Ctrl-C stops.")
        if browser:  # a browser in the terminal would not return
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    return None
