"""Write the reference of commands, Python and SQL from the source: python -m docs.generate [tutorial]

With `tutorial`, also run the tutorial, and renew its output and figures.
"""

import argparse
import contextlib
import glob
import inspect
import io
import os
import pkgutil
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import docstring_parser

import embryodb
from embryodb import simulate
from embryodb.cli import COMMANDS, main
from embryodb.cli.arguments import parser_of
from embryodb.core.report import Report

DOCS = Path(__file__).resolve().parent
IN_MODULES = [
    "formats.read_lineage",
    "formats.read_embryos",
    "napari.layers.specimen_layers",
    "registration.published.match_clouds",
    "registration.transforms.fit_similarity",
    "registration.transforms.fit_affine",
    "registration.transforms.fit_bspline",
    "segmentation.candidates.candidates",
]
NOTICE = "<!-- Generated from the source by `python -m docs.generate`. -->"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "&#124;") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if rows else ""


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`embryodb COMMAND --help` prints the same. Each command is also a [Python function](python.md)."
    for command, (name, _) in COMMANDS.items():
        parser = parser_of(getattr(embryodb, name), f"embryodb {command}")
        actions = [action for action in parser._actions if action.dest != "help"]
        needed = [_usage(action) for action in actions if action.required or not action.option_strings]
        yield f"## {command}"
        yield f"```text\n{' '.join([parser.prog, *needed])}\n```"
        yield parser.description or ""
        rows = [[f"`{_usage(action)}`", _help(action)] for action in actions if action.dest != "atlas"]
        yield table(["Argument", "Meaning"], rows)


def _usage(action: argparse.Action) -> str:
    value = action.dest.strip("_").upper()
    if action.option_strings:
        return ", ".join(action.option_strings) + f" {value}" * (action.nargs != 0)
    return {"*": f"[{value}...]", "+": f"{value}...", "?": f"[{value}]"}.get(str(action.nargs), value)


def _help(action: argparse.Action) -> str:
    choices = f" One of {', '.join(f'`{one}`' for one in action.choices)}." if action.choices else ""
    return (action.help or "").replace("%%", "%") + choices


def python() -> Iterator[str]:
    yield "# Python"
    yield "[Working in Python](../how-to/python.md) has examples, and `help` gives each function's types."
    yield "## Commands"
    yield "Each takes its command's arguments, with `_` for `-`, and returns a [report](#reports)."
    functions = {name: command for command, (name, _) in COMMANDS.items()}
    rows = [
        [
            f"`{_signature(name, getattr(embryodb, name))}`",
            f"[{command}](commands.md#{command.replace(' ', '-')})",
        ]
        for name, command in functions.items()
    ]
    yield table(["Function", "Arguments"], rows)
    yield "## Reports"
    yield "`str(report)` is what the command prints, and a notebook shows the same."
    yield from _entry("report.table", Report.table)
    yield "## Atlas"
    yield inspect.getdoc(embryodb.Atlas) or ""
    for name, member in vars(embryodb.Atlas).items():
        if not name.startswith("_"):
            yield from _entry(f"atlas.{name}", member)
    yield "## Other functions"
    for name in embryodb.__all__:
        if inspect.isfunction(function := getattr(embryodb, name)) and name not in functions:
            yield from _entry(name, function)
    for name in IN_MODULES:
        yield from _entry(name, pkgutil.resolve_name(f"embryodb.{name}"))
    yield "## Simulated embryos"
    for name in simulate.__all__:
        if inspect.isfunction(function := getattr(simulate, name)):
            yield from _entry(f"simulate.{name}", function)


def _signature(name: str, function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _entry(name: str, member: object) -> Iterator[str]:
    doc = docstring_parser.google.parse(inspect.getdoc(member) or "")
    yield f"### {name}"
    if callable(member):
        yield "```text\n" + textwrap.fill(_signature(name, member), 100, subsequent_indent="    ") + "\n```"
    yield doc.description or ""
    yield table(["Argument", "Meaning"], [[f"`{one.arg_name}`", one.description or ""] for one in doc.params])


def sql() -> Iterator[str]:
    yield "# SQL views and macros"
    yield "See also the [stored tables](atlas-format.md#tables), and [examples](../how-to/query.md)."
    for file in sorted((Path(embryodb.__file__).parent / "query" / "sql").glob("[!_]*.sql")):
        found = re.match(
            r"((?:--.*\n)+)CREATE OR REPLACE TEMP \w+ (\w+(?:\((?s:.*?)\))?) AS", file.read_text("utf-8")
        )
        if not found:
            raise ValueError(f"{file} must begin with a comment that says what it gives.")
        yield f"## {file.stem}"
        if "(" in found[2]:
            yield f"```text\n{' '.join(found[2].split())}\n```"
        yield re.sub(r"^-- ?", "", found[1], flags=re.M)


def pages() -> dict[Path, str]:
    return {
        DOCS / "reference" / f"{page.__name__}.md": "\n\n".join(
            [NOTICE, *filter(None, map(str.strip, page()))]
        )
        + "\n"
        for page in (commands, python, sql)
    }


def run_tutorial(text: str) -> str:
    """Run its commands in a folder that has the demo's files, and put each block's last output after it."""

    def run(block: re.Match[str]) -> str:
        for line in block[2].splitlines():
            words = [match for word in shlex.split(line)[1:] for match in sorted(glob.glob(word)) or [word]]
            with contextlib.redirect_stdout(output := io.StringIO()):
                if main(words):
                    raise RuntimeError(f"This failed: {line}")
        return f"{block[1]}\n```text\n{output.getvalue().replace(os.getcwd() + os.sep, '')}```\n"

    return re.sub(r"(```sh\n(.*?)```\n)(?:\n```text\n.*?```\n)?", run, text, flags=re.S)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    if "tutorial" in sys.argv:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            embryodb.demo("demo.atlas", files="demo")
            page = DOCS / "tutorial.md"
            page.write_text(run_tutorial(page.read_text(encoding="utf-8")), encoding="utf-8")
            for picture in Path().glob("*.png"):
                shutil.copy(picture, DOCS / "pictures")
