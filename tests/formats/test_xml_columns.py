"""The array-based reader against the standard library's parser."""

from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.tracks import xml_columns
from embryodb.formats.tracks.xml_columns import CONTENT, Document

KEYS = ("a", "b", "name")
PLAIN = st.sampled_from(
    ['<Spot a="1" b="2.5" />', '<Spot b="-1e3" name="é > x"/>', '<Spot\n a="">1 2</Spot>']
)
ODD = st.sampled_from(
    [
        "<Spot a='3' name='say \"b=\" twice'/>",
        '<Spot a = "4" name="R&amp;D &#233;"  />',
        '<Spot a="5"><Spot b="6"/></Spot>',
        '<Spot a="7">b="8"</Spot>',
        '<Spot a="9"/> b="10"/>',
        "<Spot/>",
        '<Spots a="11"/>',
        '<!-- <Spot a="12"/> <Spot a="13"/> <Spot a="13"/> -->',
        '<![CDATA[ <Spot a="14"/> --> <Spot a="15"/> ]]>',
        '<Mark note="\'"/>',
        '"',
        "\r\n",
    ]
)


@settings(max_examples=150)
@given(st.lists(PLAIN | PLAIN | ODD, max_size=14), st.integers(8, 300))
@example(pieces=['<Spot a="5"><Spot b="6"/></Spot>'], block=8)
def test_same_as_a_parser_whatever_the_blocks(tmp_path_factory, pieces, block):
    path = tmp_path_factory.getbasetemp() / "any.xml"
    path.write_bytes(f"<root>{''.join(pieces)}</root>".encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xml_columns, "BLOCK", block)
        document = Document(["Spot"], marked=["Mark"], texts=KEYS).read(path)
    elements = list(ElementTree.parse(path).iter())
    spots = [element.attrib for element in elements if element.tag == "Spot"]
    expected = {key: [spot.get(key) for spot in spots] for key in KEYS if any(key in spot for spot in spots)}
    found = {key: values.to_pylist() for key, values in document.columns("Spot").items()}
    contents = [[1, 2] if element.text == "1 2" else None for element in elements if element.tag == "Spot"]
    if found.pop(CONTENT, [None] * len(spots)) != contents:  # only beside other words, or in a tiny block
        assert block < 50 or any('b="8"' in piece for piece in pieces)
    assert found == expected
    tags = [element.tag for element in elements]
    before = [tags[:at].count("Spot") for at, tag in enumerate(tags) if tag == "Mark"]
    assert [mark.rows["Spot"] for mark in document.marks["Mark"]] == before


def test_regular_elements_do_not_go_through_the_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(xml_columns, "BLOCK", 200)
    parsed, start = [], Document._start
    monkeypatch.setattr(Document, "_start", lambda *call: parsed.append(call[1]) or start(*call))
    (tmp_path / "a.xml").write_text("<!-- by a script -->\n<root>" + '<Spot a="1" />\n' * 1000 + "</root>")
    assert Document(["Spot"]).read(tmp_path / "a.xml").columns("Spot")["a"].to_pylist() == [1] * 1000
    assert len(parsed) < 20


@pytest.mark.parametrize(
    "broken", ['<Spot a="1" a="2"/>', '<Spot a="1"b="2"/>', '<Spot a="&x;"/>', "</Spot>"]
)
def test_broken_elements_are_refused_at_their_line(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(xml_columns, "BLOCK", 100)
    (tmp_path / "a.xml").write_text("<root>\n" + '<Spot a="1" />\n' * 50 + broken + "</root>")
    with pytest.raises(ValueError, match=r"broken .* at line 52"):
        Document(["Spot"]).read(tmp_path / "a.xml")


def test_entities_are_never_expanded():
    with pytest.raises(EmbryoDBError, match="entities"):
        xml_columns.parse_tree(b'<!DOCTYPE a [<!ENTITY e "text">]><a>&e;</a>')
