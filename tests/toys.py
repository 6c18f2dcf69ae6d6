"""Tiny embryos whose answers can be worked out by hand, and ways to put them in an atlas."""

from pathlib import Path

import numpy as np

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.store.specimens import Specimen, lineage_keys, write_lineage, write_specimen

FROZEN = Path(__file__).parent / "data"

# id, parent id, frame, x, name. A divides into Aa and Ap, Aa into three; Ap skips frame 3; B is lost.
TOY = [
    (10, -1, 0, 0, "A"),
    (11, 10, 1, 0, "A"),
    (12, 11, 2, -1, "Aa"),
    (13, 11, 2, 1, "Ap"),
    (14, 12, 3, -2, "Aa"),
    (15, 14, 4, -4, "Aa1"),
    (16, 14, 4, -3, "Aa2"),
    (17, 14, 4, -2, "Aa3"),
    (18, 13, 4, 5, "Ap"),
    (20, -1, 0, 9, "B"),
    (21, 20, 1, 9, "B"),
    (22, 21, 2, 9, "B"),
]


def toy(y=0):
    ids, parents, frames, xs, names = map(list, zip(*TOY, strict=True))
    return build_lineage(
        frame=frames,
        position=[(x, y, 0) for x in xs],
        parent=[ids.index(parent) if parent >= 0 else -1 for parent in parents],
        ids=ids,
        names=names,
        frame_times={frame: 30.0 * frame for frame in range(5)},
    )


def toy_csv(path, shift=0):
    rows = (
        f"{i + shift},{p + shift if p >= 0 else ''},{frame},{x},{i},1,{name}" for i, p, frame, x, name in TOY
    )
    path.write_text("\n".join(["id,parent_id,frame,x,y,z,name", *rows]))
    return path


def random_links(seed, count=120):
    """Frames, parents and positions of a shuffled forest with gaps, late starts and any number of daughters."""
    rng = np.random.default_rng(seed)
    frame = rng.integers(-2, 12, count)
    parent = np.full(count, -1)
    for row in range(count):
        earlier = np.flatnonzero((frame < frame[row]) & (frame >= frame[row] - 2))
        if len(earlier) and rng.random() < 0.92:
            parent[row] = rng.choice(earlier)
    return {"frame": frame, "parent": parent, "position": rng.normal(0, 10, (count, 3))}


def add(atlas, name, lineage=None, **about):
    with transaction(atlas, "import", {}, create=True) as run:
        run.clear(name)
        write_specimen(run, Specimen(name, **{"kind": "live", **about}))
        write_lineage(run, name, toy() if lineage is None else lineage)
    return run.commit


def put_match(run, specimen, target, inputs=None):
    columns = {"cell": [0], "target_cell": [0], "rank": [1], "probability": [0.5]}
    run.put(
        "matches", columns, specimen=specimen, target=target, inputs=inputs or lineage_keys(specimen, target)
    )


def rows(atlas, query, *parameters):
    return embryodb.open(atlas).sql(query, parameters or None, output="relation").fetchall()


def assert_valid(atlas):
    report = embryodb.validate(atlas)
    assert report, str(report)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
