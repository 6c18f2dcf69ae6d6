"""Writing, opening and querying a large lineage, beside geff, LineageTree and tracksdata."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

import embryodb
from benchmarks.harness import ROOT, fastest, main, measure, peer_python
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.store.specimens import Specimen, write_lineage, write_specimen
from testbed.random_walks import forest

COMMAND = Path(sys.executable).with_name("embryodb")
NAMES = {"embryodb": "embryodb, `Lineage.clone`", "sql": "embryodb, `clone_nuclei` in SQL"}


def store(atlas, lineages):
    with transaction(atlas, "import", {}, create=True) as run:
        for name, lineage in lineages.items():
            write_specimen(run, Specimen(name, "live"))
            write_lineage(run, name, lineage)
    return atlas


def speed_peers():
    python = peer_python("geff==1.3.1.1.3", "lineagetree==3.3.1", "tracksdata==0.1.0rc12")
    data, counts = forest(180), set()
    yield (
        f"{len(data['frame']):,} nuclei",
        "write, s",
        "open and first clone, s",
        "next clone, ms",
        "peak MB",
        "bytes a nucleus",
    )
    for tool in ("embryodb", "sql", "geff", "lineagetree", "tracksdata"):
        with tempfile.TemporaryDirectory() as folder:
            np.savez(arrays := Path(folder, "data.npz"), **data)
            script = (
                sys.executable if tool in NAMES else python,
                ROOT / "benchmarks" / "store_tools.py",
                tool,
            )
            written = measure(*script, "write", arrays, Path(folder, "store.geff"))
            asked = measure(*script, "ask", arrays, Path(folder, "store.geff"))
            size = sum(
                path.stat().st_size for path in Path(folder).rglob("*") if path.is_file() and path != arrays
            )
        count, first, later = asked.result
        counts.add(count)
        yield (
            NAMES.get(tool, tool),
            written.result,
            first,
            later * 1000,
            asked.megabytes,
            size / len(data["frame"]),
        )
    assert len(counts) == 1, "the tools found different clones"


def speed_queries():
    with tempfile.TemporaryDirectory() as folder:
        small = build_lineage(**forest(38, 150))
        atlases = {
            "1 M nuclei": store(Path(folder, "a"), {"e": build_lineage(**forest(190, seed=1))}),
            "10 M nuclei": store(Path(folder, "b"), {"e": build_lineage(**forest(1900, seed=2))}),
            "10 M, a longer movie": store(
                Path(folder, "d"), {"e": build_lineage(**forest(190, 1250, 1, 400))}
            ),
            "1,000 specimens": store(
                Path(folder, "c"), {f"e{number or ''}": small for number in range(1000)}
            ),
        }
        yield "ms", *atlases
        opened = [embryodb.open(path) for path in atlases.values()]
        for call in (
            "descendants('e', 0)",
            "ancestors('e', 5)",
            "common_ancestor('e', 2, 5)",
            "clone_nuclei('e', 0)",
            "nuclei_at('e', 100)",
            "lineage_variance('e', 100)",
        ):
            query = f"FROM {call}"
            yield (
                f"`{call}`",
                *(1000 * fastest(lambda a=a, q=query: a.sql(q, output="arrow"), 7) for a in opened),
            )
        for name in ("nuclei_at", "lineage_variance"):
            calls = (partial(atlas.sql, f"FROM {name}('e', 390)", output="arrow") for atlas in opened[:-1])
            yield f"`{name}('e', 390)`", *(1000 * fastest(call, 7) for call in calls), ""
        files = [atlas.snapshot.locate(atlas.snapshot.parts("nuclei", "e")[0]) for atlas in opened]
        scans = (duckdb.read_parquet(file).filter("frame = 100").select("x, y, z") for file in files)
        yield (
            "DuckDB alone, the positions of one frame",
            *(1000 * fastest(scan.fetchall) for scan in scans),
        )
        commands = {
            "`python -c 'import duckdb, pyarrow'`": lambda _: (
                sys.executable,
                "-c",
                "import duckdb, pyarrow",
            ),
            "`embryodb sql` of `descendants`": lambda path: (
                COMMAND,
                "sql",
                path,
                "FROM descendants('e', 0)",
            ),
            "`embryodb info`": lambda path: (COMMAND, "info", path),
            "`embryodb validate`": lambda path: (COMMAND, "validate", path),
        }
        for name, words in commands.items():
            repeats = 1 if "validate" in name else 3
            yield (
                name,
                *(
                    1000 * min(measure(*words(path)).seconds for _ in range(repeats))
                    for path in atlases.values()
                ),
            )
        yield (
            "add a specimen of 14,000 nuclei",
            *(1000 * fastest(lambda p=p: store(p, {f"{time.time()}": small})) for p in atlases.values()),
        )


def fill(atlas):
    store(atlas, dict.fromkeys((f"e{number}" for number in range(100)), build_lineage(**forest(190, seed=3))))


def speed_huge():
    queries = {
        "`descendants`": "FROM descendants('e7', 0)",
        "`clone_nuclei`": "SELECT count(x) FROM clone_nuclei('e7', 0)",
        "`lineage_variance`": "FROM lineage_variance('e7', 300)",
        "mean position of every specimen": "SELECT specimen, avg(x), avg(y), avg(z) FROM nuclei GROUP BY ALL",
    }
    each = "import pathlib, sys\nfor path in pathlib.Path(sys.argv[1]).rglob('*.parquet'): "
    decode = f"import hashlib, pyarrow.parquet as pq\n{each}hashlib.sha256(path.read_bytes()); "
    decode += "pq.ParquetFile(path).read()"
    yield "", "seconds", "peak MB"
    with tempfile.TemporaryDirectory() as folder:
        atlas = Path(folder, "huge")
        for name, words in {
            "write and check": (
                sys.executable,
                "-c",
                "import sys, benchmarks.store as b; b.fill(sys.argv[1])",
                atlas,
            ),
            **{name: (COMMAND, "sql", atlas, query) for name, query in queries.items()},
            "`info`": (COMMAND, "info", atlas),
            "`validate`": (COMMAND, "validate", atlas),
            "reading the bytes": (sys.executable, "-c", each + "path.read_bytes()", atlas),
            "checksumming and decoding them": (sys.executable, "-c", decode, atlas),
        }.items():
            done = measure(*words)
            yield name, done.seconds, done.megabytes


if __name__ == "__main__":
    main("store", speed_peers, speed_queries, speed_huge)
