"""Damaged tables give a lineage or an `EmbryoDBError` that names the file, and nothing else."""

import random

import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_embryos
from tests.tables.samples import CD, EDGES, POINTS, SPOTS, TRACKS, workbook

SEEDS = {
    "tracks": TRACKS.encode(),
    "points": POINTS.replace(",", ";").encode(),
    "acetree": CD.encode(),
    "spots": SPOTS.encode(),
    "ultrack": b"track_id,t,y,x,parent_track_id\n1,0,1,1,-1\n2,1,1,1,1\n3,1,2,2,1\n",
    "times": b"Cell,a,b\nP1,0,0\nEMS,10,11\nMS,26,28\nE,27,NA\nMSa,46,49\nMSp,47,50\nMSaa,72,NA\n",
    "cycles": b"embryo,cell,mother,cycle\na,2D,1D,10\na,3D,2D,15\nb,2D,1D,20\n",
    "summary": b"cell,time,blot,x,y,z\nEMS,1,5,0,0,0\nE,4,6,1,0,0\nMS,4,7,2,0,0\nEa,9,8,3,0,0\n",
    "embryos": b"Embryo,Treatment,frame,x,y\na,u,0,1,1\nb,v,0,1,2\nb,v,1,2,2\n",
    "bioemergences": b"id_center;timestep;x;y;z;id_mother;;\n5;1;1;2;3;4;\n6;2;1;2;3;5;\n",
    "xlsx": workbook([row.split(",") for row in TRACKS.splitlines()]),
}
PIECES = [
    b"",
    b",",
    b";",
    b"\n",
    b"\r",
    b'"',
    b"\0",
    b"\xff",
    b"-",
    b".",
    b" ",
    b"(",
    b"1e999",
    b"9" * 20,
    b"NA",
]


@pytest.mark.parametrize("kind", SEEDS)
def test_damage_is_reported(save, kind):
    chance, refused = random.Random(kind), 0
    save(EDGES, "edges.csv")
    for _ in range(60):
        content = bytearray(SEEDS[kind])
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content) + 1)
            content[at : at + chance.choice([0, 1, 1, 3, 20, 10**6])] = chance.choice(PIECES)
        path = save(bytes(content), "spots.csv")
        try:
            assert all(len(one.lineage) for one in read_embryos(path, ReadOptions(fixed=kind == "points")))
        except EmbryoDBError as error:
            assert path.name in str(error)
            assert kind == "xlsx" or "cannot be read as" not in str(error), content
            refused += 1
    assert refused
