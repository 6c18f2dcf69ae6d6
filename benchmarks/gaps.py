"""How far embryodb is from its peers and from the least that a job can cost, by the tables of the other pages."""

import re
from itertools import groupby

from benchmarks.harness import main, published

WORST = 12


def by_rows(job, page, section, tool, measure, others=".", ours="embryodb"):
    """A table with a row for each tool. Its first column, if not the tools', names the case."""
    rows, first = published(page, section), None
    for row in rows:
        first = row["case"] = "" if tool == 0 else row[0] or first
    for case, group in groupby(rows, lambda row: row["case"]):
        group = list(group)
        own = next(row for row in group if re.search(ours, row[tool]))
        peers = [row for row in group if not re.search(ours, row[tool]) and re.search(others, row[tool])]
        for peer in (peer for peer in peers if peer[measure][:1].isdigit()):  # else it did not run
            yield number(own[measure]) / number(peer[measure]), f"[{job}]({page}.md)", case, peer[tool]


def by_columns(job, page, section, ours, *others):
    """A table with a column for each tool, and a row for each case."""
    for row in published(page, section):
        for peer in filter(row.get, others):
            name = re.sub(r",? \(?m?s\)?$", "", peer)
            yield number(row[ours]) / number(row[peer]), f"[{job}]({page}.md)", row[0], name


def number(cell):
    return sum(float(term) for term in cell.split("+"))


def worst_first(*comparisons):
    """Each comparison's worst case, against the best of the others."""
    yield "embryodb takes, times as much", "Job", "Worst case", "Against"
    yield from sorted((max(cases) for cases in map(list, comparisons) if cases), reverse=True)


def speed_peers():
    store, tables = ("store", "speed_peers", 0), ("importing", "speed_tables", "Route")
    trackmate, convert = ("formats", "speed_import", "Program"), ("images", "speed_convert", "Converter")
    networks = [f"{name}, s" for name in ("StarDist", "EmbedSeg", "InstanSeg", "Cellpose")]
    return worst_first(
        by_rows("Write a lineage, with its index and checks", *store, "write, s"),
        by_rows("Open it and find a clone", *store, "open and first clone, s"),
        by_rows("Find the next clone", *store, "next clone, ms"),
        by_rows("Memory to do so", *store, "peak MB"),
        by_rows("Import a table", *tables, "Seconds"),
        by_rows("Memory to import a table", *tables, "Peak MB"),
        by_rows("Import TrackMate", *trackmate, "Seconds"),
        by_rows("Memory to import TrackMate", *trackmate, "Peak MB"),
        by_rows("Convert a TIFF", *convert, "Seconds"),
        by_rows("Memory to convert a TIFF", *convert, "Memory (MB)"),
        by_columns("Measure masks", "images", "speed_measure", "embryodb (ms)", "regionprops_table (ms)"),
        by_columns("Segment", "segmentation", "speed_peers", "embryodb, s", *networks),
        by_rows("Track", "tracking", "speed", "Tool", "CPU seconds"),
        by_rows(
            "Register 330 cells", "registration", "speed", 0, "CPU seconds", "330 .* pycpd", "330 .* alone"
        ),
        by_rows("Register 100 cells, stored", "registration", "peers", 0, "CPU seconds for a pair", "pycpd"),
        by_rows("Map scRNA-seq", "scrna", "speed", "Tool", "CPU s, whole process"),
        by_rows("Memory to map scRNA-seq", "scrna", "speed", "Tool", "MB"),
    )


def speed_floors():
    huge, sizes = ("store", "speed_huge", 0, "seconds"), ("1 M nuclei", "10 M nuclei", "1,000 specimens")
    started = ("python -c", "embryodb sql")
    frame = ("positions of one frame", "nuclei_at")
    return worst_first(
        *(
            by_rows(f"{job}, 100 M nuclei", *huge, floor, job)
            for job in ("`validate`", "write and check", "mean position")
            for floor in ("reading the bytes", "decoding")
        ),
        *(by_rows(f"`embryodb sql`, {size}", "store", "speed_queries", 0, size, *started) for size in sizes),
        by_rows("`nuclei_at`, 10 M nuclei", "store", "speed_queries", 0, sizes[1], *frame),
    )


def speed_growth():
    """Every command, view and macro of the study page, by how much longer it takes on the large study."""
    yield "Large over small", "Job", "Small, CPU s", "Large, CPU s"
    commands, queries = (published("study", name) for name in ("speed_commands", "speed_queries"))
    times = [(row[0], number(row["In Python, small"]), number(row["In Python, large"])) for row in commands]
    times += [(row[0], number(row["small"]) / 1000, number(row["large"]) / 1000) for row in queries]
    yield from sorted(((large / small, job, small, large) for job, small, large in times), reverse=True)[
        :WORST
    ]


if __name__ == "__main__":
    main("gaps", speed_peers, speed_floors, speed_growth)
