"""The shared reader: a table as people save it gives what the clean one gives, or a message."""

import csv
import gzip
import io
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.tables import layout as table_layout
from embryodb.formats.tables.table import read_table
from tests.tables.samples import TRACKS, workbook

EXPECT = ["id", "x", "name"]
HEADER, BODY = TRACKS.split("\n", 1)
EUROPEAN = TRACKS.replace(",", ";").replace(".", ",")
ROWS = list(csv.reader(TRACKS.splitlines()))


def quoted(text, separator):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows(csv.reader(text.splitlines(), delimiter=separator))
    return file.getvalue()


def typed(cell):
    return float(cell) if re.fullmatch(r"[-\d.]+", cell) else cell or None


def parquet():
    file = io.BytesIO()
    table = pa.table({name: list(map(typed, cells)) for name, *cells in zip(*ROWS, strict=True)})
    pq.write_table(table.set_column(6, "name", table["name"].dictionary_encode()), file)
    return file.getvalue()


SAVED = {
    "clean": TRACKS,
    "tabs": TRACKS.replace(",", "\t"),
    "bars": TRACKS.replace(",", "|"),
    "spaces": re.sub(",+", "  ", TRACKS.replace("1,,0", "1,NA,0").replace("Zellé 1", '"Zellé 1"')),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": quoted(EUROPEAN, ";"),
    "thousands": EUROPEAN.replace("1020", "1.020").replace("15000", "15.000").replace("1200", "1 200"),
    "quoted thousands": TRACKS.replace("1020.125", '"1,020.125"').replace("15000", '"15,000"'),
    "byte-order mark": "\ufeff" + TRACKS,
    "utf-16": TRACKS.encode("utf-16"),
    "windows": TRACKS.replace("\n", "\r\n").encode("cp1252"),
    "old mac": TRACKS.replace("\n", "\r"),
    "decomposed accents": unicodedata.normalize("NFD", TRACKS),
    "title": "Embryo 3, left side\n\nExported 2020-01-01\n" + TRACKS,
    "padded title": "Tracks;;;;;;;\n;;;;;;;\n" + EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "comments": f"# a comment\n{HEADER}\n# another, with a comma\n{BODY}",
    "letter case": HEADER.upper().replace("_", " ") + "\n" + BODY,
    "units": HEADER.replace("x", "X (µm)").replace("y", "y_um") + "\n" + BODY,
    "spaces in the header": HEADER.replace(",", " ,") + "\n" + BODY,
    "spaces after commas": TRACKS.replace(",", ", "),
    "spaces before quotes": quoted(TRACKS, ",").replace('","', '", "'),
    "blank rows": TRACKS.replace("\n", "\n\n,,,,,,,\n"),
    "trailing commas": TRACKS.replace("\n", ",,\n"),
    "trailing commas below": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "short rows": TRACKS.replace("ABp,", "ABp"),
    "no last newline": TRACKS.rstrip(),
    "ids as floats": re.sub(
        r"(?m)^(\d+),(-?\d+)?", lambda m: f"{m[1]}.0,{m[2] + '.0' if m[2] else ''}", TRACKS
    ),
    "typeset minus": TRACKS.replace("-9", "\u22129"),
    "missing words": TRACKS.replace("ABp,", "ABp,#N/A"),
    "totals": TRACKS + "Total,,9,87.25,1126.375,25,,16216.25\n",
    "row names of R": quoted(HEADER, ",")
    + "".join(f'"{n}",{r}\n' for n, r in enumerate(BODY.splitlines(), 1)),
    "gzip": gzip.compress(TRACKS.encode()),
    "xlsx": workbook([["Notes"]], [[None, "Embryo 3"], [], *([None, *map(typed, row)] for row in ROWS)]),
    "parquet": parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same(save, form):
    table = read_table(save(SAVED[form]), EXPECT)
    assert table.need("id").ids().to_pylist() == [1, 2, 3, 4, 1005, 1006]
    assert table.need("parent_id").ids().to_pylist() == [None, 1, 2, 2, -1, 1005]
    assert table.need("x").numbers().tolist() == [10.5, 11.5, -9.75, 13, 30.5, 31.5]
    assert table.need("y").numbers().tolist() == [20.25, 1020.125, 21.5, 19.5, 22, 23]
    assert table.need("name").text().to_pylist() == ["AB", "AB", "ABa", "ABp", "Zellé 1", "Zellé 1"]
    np.testing.assert_equal(table.need("pha-4").numbers(optional=True), [1200.5, 0.5, 15000, np.nan, 7, 8.25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nid,x\n1,2\n\n2,far\n", "line 6: 'far' in column 'x' is not a number"),
        ('id,x,name\n1,2,"two\nlines"\n2,,a\n', "line 4: an empty cell in column 'x'"),
        (workbook([["Title"], [], ["id", "x"], [1, "far"]]), "row 4: 'far'"),
        ("id,x\n1,inf\n", "line 2: 'inf'"),
        ('id,x\n1,"1,234"\n', "line 2: '1,234' in column 'x' could have a decimal mark"),
        ("id;x;y\n1;1.234;0,5\n", "line 2: '1.234' in column 'x' could have a decimal mark"),
        ("id,x\n1,2\n2,3,5\n3,4\n", "line 3: this row has 3 cells"),
        ("id,x,y\n1,2,3,4\n2,3,4,5\n", "line 2: this row has 4 cells"),
        ("id,x,name\n1,2,a\n2,3", "line 3: the file is cut short"),
        ('id,x,name\n1,2,"a\n2,3,b\n', "Check the quotes"),
        ("id,y\n1,2\n", "no column 'x'; its columns are id, y"),
        ("id,x (um),x (px)\n1,2,3\n", "all mean 'x'"),
        ("\n \n", "holds no table"),
        (b"\0\1\2" * 9, "no text"),
        (gzip.compress(TRACKS.encode())[:-20], "gzip file is cut short"),
        (SAVED["xlsx"][:-100], "cannot be read as an xlsx workbook"),
        (SAVED["parquet"][:-100], "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_fault_is_named_with_its_line(save, content, message):
    with pytest.raises(EmbryoDBError, match=rf"table\.csv.*{re.escape(message)}"):
        read_table(save(content), EXPECT).need("x").numbers()


def test_a_list_in_one_column_does_not_set_the_decimal_mark_of_others(save):
    table = read_table(save('x,neighbours\n1.25,"3,4"\n123.456,"1,2"\n'))
    assert table.need("x").numbers().tolist() == [1.25, 123.456]


def test_codes_and_long_ids_keep_every_character(save):
    table = read_table(save("a,b,c,d\n007,9007199254740993,12.0,'=1+1\n7,1,n5,'tis\n"))
    assert [column.ids().to_pylist() for column in table.columns] == [
        ["007", "7"],
        [9007199254740993, 1],
        ["12", "n5"],
        ["=1+1", "'tis"],
    ]


def test_headers_are_optional(save):
    assert read_table(save("1 2.5\n3 4.5\n")).headers == ["", ""]
    assert read_table(save("gene,other\npha-4,foxa\n")).headers == ["gene", "other"]
    assert len(read_table(save("elt-2,gata\npha-4,foxa\n"), ["gene"], optional_header=True)) == 2
    assert read_table(save("a\tb\ncell1\t1\t2\n")).headers == ["", "a", "b"]


def test_other_columns_keep_their_types_and_all_get_a_name(save):
    table = read_table(save("id,n,N,,text,empty\n1,2,0.5,u,a,\n2,,1,v,3,\n"), EXPECT)
    rest = {name: values.to_pylist() for name, values in table.rest(table.need("id")).items()}
    assert rest == {"n": [2, None], "N (3)": [0.5, 1], "column 4": ["u", "v"], "text": ["a", "3"]}


def test_too_many_cells_are_refused(save, monkeypatch):
    monkeypatch.setattr(table_layout, "MOST_CELLS", 50)
    with pytest.raises(EmbryoDBError, match="too many"):
        read_table(save(TRACKS))


@given(
    st.lists(st.lists(st.text('ab1 ,;"\n', max_size=4), min_size=3, max_size=3), max_size=6),
    st.sampled_from(",;\t"),
)
def test_cells_come_back_as_the_csv_module_wrote_them(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "random.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([EXPECT, *rows])
    table = read_table(path, EXPECT)
    found = zip(*(column.text().to_pylist() for column in table.columns), strict=True)
    tidy = [tuple(cell.strip() or None for cell in row) for row in rows]
    assert list(found) == [row for row in tidy if any(row)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a\u2212b", "\xb5", "\u03b1-tub", "\u7a17"])
def test_one_odd_character_keeps_its_encoding(save, encoding, name):
    table = read_table(save(f"id,name\n1,{name}\n2,b\n".encode(encoding)), EXPECT)
    assert table.need("name").text().to_pylist() == [name, "b"]


@pytest.mark.parametrize(
    ("row", "headers", "count"),
    [
        ("-,-,", ["id", "x", "name"], 2),
        (",nm,", ["id", "x (nm)", "name"], 2),
        ("count,[px],-", ["id (count)", "x (px)", "name"], 2),
        (",NA,", ["id", "x", "name"], 3),
        (",,MS", ["id", "x", "name"], 3),  # a cell, not milliseconds
    ],
)
def test_a_row_of_units_joins_the_header(save, row, headers, count):
    table = read_table(save(f"id,x,name\n{row}\n1,2.5,a\n2,3,b\n"), EXPECT)
    assert (table.headers, len(table)) == (headers, count)
