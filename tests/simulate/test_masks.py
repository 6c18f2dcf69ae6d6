import numpy as np
import pytest

from embryodb.measure.regions import measure_labels
from embryodb.simulate import make_individual, make_species
from testbed.outlines import film_nuclei
from testbed.shards import shatter
from testbed.sheets import make_sheet


@pytest.mark.parametrize("clipped", [False, True])
def test_a_sheets_masks_are_its_nuclei(clipped):
    sheet = make_sheet(cells=80, frames=5, clipped=clipped)
    lineage, found = sheet.lineage, measure_labels(sheet.masks)
    assert (found.label == np.arange(len(lineage)) + 1).all()
    assert found.position == pytest.approx(lineage.position + np.outer(lineage.frame, [0, 0, 1]), abs=1e-3)
    assert sheet.masks[:, 0].any() == clipped
    assert {"division", "loss"} <= set(lineage.cells.fate)


def test_outlines_persist_as_far_as_they_are_remembered():
    lineage = make_individual(make_species(2, cells=16, founders=8), start=0.6).lineage
    moved = np.flatnonzero(np.diff(lineage.cell) == 0)

    def change(memory):
        found = measure_labels(np.vstack(film_nuclei(lineage, voxel=3, swell=1.2, memory=memory, flicker=0)))
        assert len(found) == len(lineage)
        return np.median(np.abs(found.covariance[moved + 1] - found.covariance[moved]))

    assert change(0.98) < change(0) / 2


def test_fused_objects_are_whole_neighbours():
    labels = np.arange(1, 2501).reshape(50, 50).repeat(4, axis=0).repeat(4, axis=1)
    pieces, truth = shatter(labels, swell=0, fuse=0.3)
    piece, label = np.unique([pieces[truth > 0], truth[truth > 0]], axis=1)
    held, parts = np.bincount(piece)[piece], np.bincount(label)[label]
    assert held.max() == 2 and (parts[held == 2] == 1).all()
    assert (held == 2).sum() / labels.max() == pytest.approx(0.3, abs=0.05)
