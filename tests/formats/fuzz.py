"""Damage tiny files at random: each must be read, or be refused with its name. Memory and time are capped.

For a long run: `python -m tests.formats.fuzz ROUNDS SEED`.
"""

import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import read_lineage
from tests.formats import samples

MOST_BYTES, MOST_CPU_SECONDS = 1 << 30, 10
WORDS = [
    b"",
    b"-1",
    b"0",
    b"nan",
    b"1e308",
    b"9" * 25,
    b"2147483648",
    b"null",
    b"[]",
    b'"',
    b"<",
    b"&",
    b"\xff",
]
ZIPS = {
    "mastodon": samples.mastodon_members(),
    "acetree": {k: v.encode() for k, v in samples.ACETREE.items()},
}
FORMATS = ("trackmate", "mastodon", "acetree", "astec", "tgmm", "btrack", "ctc", "geff")
FORMATS += ("simi", "bd5", "newick", "imaris")


def damaged(content, chance):
    for _ in range(chance.choice((1, 1, 2, 5))):
        at, size = chance.randrange(len(content) + 1), chance.choice((1, 4, 60))
        word = chance.choice([*re.finditer(rb"[\w.]+", content), re.match(b"", b"")])
        content = chance.choice(
            [
                content[:at],
                content[:at] + content[at + size :],
                content[: at + size] + content[at:],
                content[:at] + chance.randbytes(size) + content[at + size :],
                *[content[: word.start()] + chance.choice(WORDS) + content[word.end() :]] * 3,
            ]
        )
    return content


def failures(format, rounds, seed):
    chance = random.Random(f"{format} {seed}")
    with tempfile.TemporaryDirectory() as folder:
        path = getattr(samples, format)(Path(folder))
        files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
        for number in range(rounds):
            file = chance.choice(files)
            whole = file.read_bytes()
            if format in ZIPS and number % 4:
                name, content = chance.choice(sorted(ZIPS[format].items()))
                samples.zipped(path, ZIPS[format] | {name: damaged(content, chance)})
            else:
                file.write_bytes(damaged(whole, chance))
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # ends the process, even within C code
            try:
                read_lineage(path)
            except EmbryoDBError as error:
                if path.name not in str(error):
                    yield f"{format} {number}: names no file: {error}"
            except Exception:
                yield f"{format} {number}: {traceback.format_exc(-3)}"
            file.write_bytes(whole)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 * MOST_BYTES, 4 * MOST_BYTES))
    warnings.simplefilter("error", RuntimeWarning)
    found = [failure for format in FORMATS for failure in failures(format, *map(int, sys.argv[1:]))]
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    if peak > MOST_BYTES:
        found.append(f"{peak:,} bytes of memory were used")
    sys.exit("\n".join(found) or None)
