"""The `embryodb` command. Results go to standard output, progress and errors to standard error."""

import atexit
import difflib
import gc
import glob
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import embryodb
from embryodb.cli.arguments import call
from embryodb.core.errors import EmbryoDBError

# Each command, with its public function and a line of help. The function gives the options and the rest.
COMMANDS = {
    "demo": ("demo", "Build an atlas from simulated images, and ask it three questions."),
    "run": ("run", "Take a whole study from its files to its results."),
    "import": ("import_", "Add tracks, points, images, a reference or another atlas to an atlas."),
    "add-labels": ("add_labels", "Give masks to an image that was imported earlier."),
    "segment": ("segment", "Find the nuclei in images, and measure their genes."),
    "track": ("track", "Link nuclei into lineage trees."),
    "pool": ("pool", "Average embryos into a canonical one."),
    "sql": ("sql", "Answer a query."),
    "register": ("register", "Name specimens' cells, by matching them to a reference or another target."),
    "references": ("references", "List the built-in references, with their stages, sources and terms."),
    "resample": ("resample", "Resample a registered specimen's image into its target's space."),
    "express": ("express", "Infer where and when genes are on."),
    "suggest": ("suggest", "Rank the times at which to stain a gene next."),
    "map-scrna": ("map_scrna", "Couple sequenced cells to a specimen, and impute their genes."),
    "compare": ("compare", "Test what differs between conditions and a control."),
    "plot": ("plot", "Draw a figure for a paper."),
    "view": ("view", "Show an atlas in a web browser, or write it as a static site."),
    "import-meshes": ("import_meshes", "Show meshes from Blender in the viewer."),
    "export": ("export", "Write a specimen in another program's format."),
    "train segment": ("train_segment", "Train a segmentation model on your own masks."),
    "train track": ("train_track", "Adapt the tracker to your own lineages."),
    "train match": ("train_match", "Train the network of the learned registration methods."),
    "info": ("info", "Summarise the specimens and tables."),
    "validate": ("validate", "Check every file and rule."),
    "annotate": ("annotate", "Correct specimens' metadata, units or roles."),
    "curate": ("curate", "Record names, links or states that you are sure of."),
    "rename": ("rename", "Give a specimen another name."),
    "remove": ("remove", "Remove specimens."),
    "log": ("log", "List the commits."),
    "undo": ("undo", "Take back the latest change."),
    "restore": ("restore", "Return a damaged atlas to its last sound snapshot."),
    "compact": ("compact", "Pack small files into larger ones."),
    "gc": ("gc", "Delete old snapshots and the files that nothing needs."),
}


def main(words: Sequence[str] | None = None) -> int:
    # In a process of its own, collecting garbage would take a quarter of a short command.
    if words is None:
        gc.set_threshold(100_000, 50, 50)
        atexit.register(gc.freeze)
    words = _typed() if words is None else list(words)
    if words[:1] == ["--version"]:
        print(f"embryodb {embryodb.__version__}")
        return 0
    for stream in (sys.stdout, sys.stderr):
        # A terminal may lack a character of someone's name. A pipe or file gets the same bytes on every system.
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
    if words[:1] == ["help"] and words[1:]:
        words = [*words[1:], "--help"]
    if words[:1] in ([], ["-h"], ["--help"], ["help"]):
        print(_overview())
        return 0
    try:
        if odd := [word for word in words if re.search("[\ud800-\udfff]", word)]:
            raise EmbryoDBError(f"{odd[0]!r} is not UTF-8. Rename it.")
        command = _command(words)
        with _logging():
            function = getattr(embryodb, COMMANDS[command][0])
            result = call(function, f"embryodb {command}", words[len(command.split()) :])
        if hasattr(result, "write"):  # too large to be one text
            result.write(sys.stdout)
        elif result is not None:
            print(result)
        sys.stdout.flush()
        return getattr(result, "exit_status", 0)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (EmbryoDBError, OSError) as error:
        print(f"embryodb: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("embryodb: interrupted", file=sys.stderr)
        return 130


def _typed() -> list[str]:
    """The command line's words. Windows's shells leave `*.csv` for the program to expand."""
    if sys.platform != "win32":
        return sys.argv[1:]
    patterns = ((word, word.replace("[", "[[]")) for word in sys.argv[1:])
    return [
        match
        for word, pattern in patterns
        for match in ("*" in word and sorted(glob.glob(pattern))) or [word]
    ]


def _command(words: list[str]) -> str:
    for command in (" ".join(words[:2]), words[0]):
        if command in COMMANDS:
            return command
    close = [name for name in COMMANDS if name.startswith(f"{words[0]} ")]
    close = close or difflib.get_close_matches(words[0], COMMANDS)
    cure = f"Did you mean {' or '.join(close)}?" if close else "See `embryodb --help`."
    raise EmbryoDBError(f"There is no command {words[0]!r}. {cure}")


def _overview() -> str:
    width = max(map(len, COMMANDS))
    lines = [f"  {command:{width}}  {text}" for command, (_, text) in COMMANDS.items()]
    head = ["usage: embryodb COMMAND ATLAS ...", "", str(embryodb.__doc__), ""]
    return "\n".join([*head, *lines, "", "`embryodb COMMAND --help` gives a command's options."])


@contextmanager
def _logging() -> Iterator[None]:
    """Which stages to run again is part of a command's result; all else that is logged is progress."""
    logger = logging.getLogger("embryodb")
    progress, retired = logging.StreamHandler(sys.stderr), logging.StreamHandler(sys.stdout)
    if sys.stderr.isatty():  # a line replaces the progress bar, which is then drawn again below it
        progress.setFormatter(logging.Formatter("\r\x1b[K%(message)s"))
    retired.addFilter(logging.Filter("embryodb.retired"))
    progress.addFilter(lambda record: not retired.filter(record))
    level, handlers = logger.level, logger.handlers
    logger.setLevel(logging.INFO)
    logger.handlers = [progress, retired]
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers = handlers
