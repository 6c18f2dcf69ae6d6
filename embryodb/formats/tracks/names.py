"""Which of a source's labels are names of cells."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import standard_name

# What TrackMate, Mastodon, AceTree and ASTEC's converters write where nobody gave a name,
# and how exports mark a guessed one.
PLACEHOLDER = r"^\s*((ID|Track_)\d+|0|[1-9]\d*|Nuc\d\w*|(?i:unknown|nill|null)|.* \(matched\))\s*$"


def without_placeholders(labels: pa.Array, notes: Counter[str]) -> pa.Array:
    """The labels, with null for each placeholder, which is counted in `notes`."""
    placeholder = pc.match_substring_regex(labels, PLACEHOLDER)
    notes["placeholders such as ID12 or 'unknown' were not taken as names"] += placeholder.true_count
    return pc.if_else(placeholder, None, labels)


def name_founders(lineage: Lineage, feature: str) -> Lineage:
    """Name the first cell that carries each value of a text feature, such as a Mastodon tag set.

    Given names stay. A tag that first appears on several cells at once marks no one founder, and names none.
    """
    texts = {key.lower(): values for key, values in lineage.features.items() if values.type == pa.string()}
    if feature.lower() not in texts:
        raise EmbryoDBError(f"There is no tag set '{feature}'. Choose from: {listing(texts, 20) or 'none'}.")
    tags = texts[feature.lower()].dictionary_encode()
    code = tags.indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(code >= 0)
    earliest = np.full(len(tags.dictionary), lineage.frames[-1])
    np.minimum.at(earliest, code[rows], lineage.frame[rows])
    first = rows[lineage.frame[rows] == earliest[code[rows]]]
    carriers = np.bincount(code[first])
    given = lineage.cells.given_name.copy()
    for row in first[carriers[code[first]] == 1]:
        given[lineage.cell[row]] = given[lineage.cell[row]] or tags[row].as_py()
    shared = Counter(
        {"tags name no founder, as they start on several cells at once": int((carriers > 1).sum())}
    )
    cells = replace(lineage.cells, given_name=given, name=given)
    return replace(lineage, cells=cells, notes=lineage.notes + shared)


def mostly_systematic(names: pa.Array) -> bool:
    words = names.drop_null().unique().to_pylist()
    return 2 * sum(standard_name(word) is not None for word in words) > len(words)
