"""The rows that one condition adds to a comparison's tables."""

import numpy as np
import pyarrow as pa

from embryodb.comparison.cohort import mean
from embryodb.comparison.differences import Contrast, MeanTree, Tests
from embryodb.comparison.parameters import FATE_EVIDENCE
from embryodb.core.lineage import Flags
from embryodb.spec.arrow import arrow_schema


def table_of(table: str, labels: dict[str, object], columns: dict[str, object], count: int) -> pa.Table:
    """With `labels` the same in every row, and NaN as null."""
    schema = arrow_schema(table)
    arrays = [
        pa.repeat(pa.scalar(labels[field.name], field.type), count)
        if field.name in labels
        else pa.array(columns[field.name], field.type, from_pandas=True)
        for field in schema
    ]
    return pa.table(arrays, names=schema.names)


def difference_rows(labels: dict[str, object], tests: Tests, treated: Flags) -> tuple[pa.Table, pa.Table]:
    """Of `differences` and `difference_values`."""
    assert tests.q is not None
    known = np.isfinite(tests.values)
    kept = np.isfinite(tests.effect) & known[treated].any(axis=0) & known[~treated].any(axis=0)
    values, count = tests.values[:, kept], int(kept.sum())
    labels = labels | {"level": tests.level, "measure": tests.measure, "gene": tests.gene}
    columns: dict[str, object] = {
        "name": tests.names[kept],
        "n": known[treated].sum(axis=0)[kept],
        "n_control": known[~treated].sum(axis=0)[kept],
        "mean": mean(values[treated]),
        "mean_control": mean(values[~treated]),
        "effect": tests.effect[kept],
        "ci_low": tests.low[kept],
        "ci_high": tests.high[kept],
        "p": tests.p[kept],
        "q": tests.q[kept],
        "by_embryo": pa.ListArray.from_arrays(
            np.arange(count + 1) * len(values), pa.array(values.T.ravel(), from_pandas=True)
        ),
    }
    return table_of("differences", labels, columns, count), table_of(
        "difference_values", labels, columns, count
    )


def fate_rows(labels: dict[str, object], contrast: Contrast) -> pa.Table:
    changes = contrast.fate_changes()
    columns: dict[str, object] = {
        key: [getattr(change, key) for change in changes] for key in ("name", "resembles", "probability")
    }
    columns |= {
        f"{kind}_evidence": [change.evidence.get(kind) for change in changes] for kind in FATE_EVIDENCE
    }
    return table_of("fate_changes", labels, columns, len(changes))


def tree_rows(labels: dict[str, object], contrast: Contrast, tree: MeanTree) -> pa.Table:
    cohort, shown = contrast.cohort, tree.shown
    mothers = np.array([cohort.names[one] if one >= 0 and shown[one] else None for one in cohort.parent])
    columns = {"name": cohort.names, "mother": mothers, "birth_time": tree.birth, "end_time": tree.end}
    columns |= {"dies": tree.died, **dict(zip("xyz", tree.position.T, strict=True))}
    return table_of(
        "compared_cells", labels, {key: one[shown] for key, one in columns.items()}, int(shown.sum())
    )
