"""What the benchmarks share: peers' environments, measured processes and the docs' tables."""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Rows = Iterable[Sequence[object]]


def peer_python(*requirements: str) -> str:
    """The interpreter of an environment that holds these pip arguments, made on first use."""
    folder = ROOT / ".peers" / hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (folder / "ready").touch()
    return python


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    megabytes: float  # peak resident memory
    output: str

    @property
    def result(self) -> Any:
        """The JSON on the last line that the process printed."""
        return json.loads(self.output.splitlines()[-1])


# A child starts with its parent's peak memory, so a small process stands between the two.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:])
seconds, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{seconds} {used.ru_utime + used.ru_stime} {used.ru_maxrss / 1024}", end="")
sys.exit(status)
"""


def measure(*command: object) -> Measured:
    """Run a command from the repository's root, and measure the whole process."""
    watched = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
    done = subprocess.run(watched, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    output, _, figures = done.stdout.rpartition("\n")
    seconds, cpu_seconds, megabytes = map(float, figures.split())
    return Measured(seconds, cpu_seconds, megabytes, output)


def fastest(call: Callable[[], object], repeats: int = 3) -> float:
    """The least wall time of some calls, in seconds."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def published(topic: str, section: str) -> list[dict[str | int, str]]:
    """The rows of a table in the docs, each with its cells by header and by place."""
    lines = _page(topic, section)[2].splitlines()[1:-1]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) | dict(enumerate(row)) for row in rows]


def _page(topic: str, section: str) -> tuple[Path, str, str, str]:
    """A page, and its text before, in and after a section."""
    page = ROOT / "docs" / "benchmarks" / f"{topic}.md"
    before, table, after = re.split(rf"(<!-- {section} -->.*?<!-- end -->)", page.read_text(), flags=re.S)
    return page, before, table, after


def main(topic: str, *sections: Callable[[], Rows]) -> None:
    """Run the sections named on the command line. Each yields a header and then rows.

    With --publish, a table replaces what stands between `<!-- name -->` and `<!-- end -->` in
    docs/benchmarks/<topic>.md, where `name` is the section's function name.
    """
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    parser.add_argument("--publish", action="store_true", help="write the tables into the docs")
    options = parser.parse_args()
    for name in options.sections or by_name:
        lines = []
        for row in by_name[name]():
            cells = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in row)
            lines.append(f"| {' | '.join(cells)} |")
            if len(lines) == 1:
                lines.append("|" + "---|" * len(row))
                print(lines[0])
            print(lines[-1], flush=True)
        if options.publish:
            page, before, _, after = _page(topic, name)
            page.write_text("\n".join([f"{before}<!-- {name} -->", *lines, f"<!-- end -->{after}"]))
