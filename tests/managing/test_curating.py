import pytest

import embryodb
from embryodb import EmbryoDBError
from tests.toys import assert_valid, files_of, rows

NAMES = "SELECT list(given_name ORDER BY cell) FROM cells WHERE specimen = 'a'"


@pytest.fixture
def curate(toy_atlas, tmp_path):
    def run(kind, text, specimen="a", **options):
        (tmp_path / "table.csv").write_text(text)
        return embryodb.curate(toy_atlas, specimen, **{kind: tmp_path / "table.csv"}, **options)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "source_id,name\n14,X\n22,Y",
        "My founders\n\nID;Name\n14.0;X\n\n22.0;Y\n10.0;",
        "cell,name\nAa,X\nB,Y",
        "name,new name\nAa,X\nB,Y",
        "cell,name\n1,X\n6,Y",
        "id,cell,name\n12,,X\n,B,Y",
    ],
)
def test_names_by_id_name_or_number(toy_atlas, curate, text):
    curate("names", text)
    assert rows(toy_atlas, NAMES) == [(["A", "X", "Aa1", "Aa2", "Aa3", "Ap", "Y"],)]
    assert embryodb.open(toy_atlas).lineage("a").cells.name.tolist() == rows(toy_atlas, NAMES)[0][0]
    assert len(rows(toy_atlas, "FROM descendants('a', 'X')")) == 3
    assert_valid(toy_atlas)


def test_later_rows_add_to_and_override_earlier_ones(toy_atlas, curate):
    for _ in range(2):
        curate("names", "cell,name\nAa,Ap\nAp,Aa")
    curate("names", "id,name\n20,X")
    curate("names", "cell,name\nX,Y")
    assert rows(toy_atlas, NAMES) == [(["A", "Ap", "Aa1", "Aa2", "Aa3", "Aa", "Y"],)]
    curate("names", "id,name\n10,Z", replace=True)
    assert rows(toy_atlas, NAMES) == [(["Z", "Aa", "Aa1", "Aa2", "Aa3", "Ap", "B"],)]


def test_states(toy_atlas, curate):
    curate("states", "id,cell,gene,time,state\n11,,Pax6,,ON\n,Aa,PAX6,1.5h,off\n,B,g,,1")
    assert rows(
        toy_atlas, "SELECT gene, source_id, cell_name, time, state FROM curated_states ORDER BY ALL"
    ) == [
        ("Pax6", "11", None, None, 1),
        ("Pax6", "14", "Aa", 90, 0),
        ("g", "21", "B", None, 1),
    ]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("names", "id,name\n10,X\n99,Y", "line 3: '99' in column 'id' is no source_id of a"),
        ("names", "cell,name\nQ,X", "line 2: 'Q' in column 'cell' means no one cell"),
        ("names", "id,name\n10,X\n11,Y", "line 3 contradicts .*line 2"),
        ("names", "name\nX", "a column 'source_id' or 'cell'"),
        ("links", "source,target\n11,10", "line 2: .* no earlier frame"),
        ("states", "cell,gene,state\nA,g,perhaps", "line 2: 'perhaps' .* neither yes nor no"),
        ("states", "cell,gene,state,time\nA,g,1,2h", "outside that cell's life, from 0 to 30 min"),
    ],
)
def test_mistakes_name_their_line(toy_atlas, curate, kind, text, message):
    before = files_of(toy_atlas)
    with pytest.raises(EmbryoDBError, match=message):
        curate(kind, text)
    assert files_of(toy_atlas) == before


def test_slips_in_states_are_pointed_out(toy_atlas, tmp_path, caplog):
    def curate(row):
        (tmp_path / "s.csv").write_text(f"cell,gene,state,time\n{row}")
        embryodb.curate(toy_atlas, "a", states=tmp_path / "s.csv")

    for row, message in {
        "aa1,pha-4,on,": "Did you mean 'Aa1'",
        "Aa1,pha-4,on,9h": "outside that cell's life",
    }.items():
        with pytest.raises(EmbryoDBError, match=message):
            curate(row)
    curate("Aa1,pha-4,on,NA")
    curate("Aa1,pha4,on,125")
    assert "pha4 is a new gene in this atlas. If pha-4 was meant" in caplog.text
