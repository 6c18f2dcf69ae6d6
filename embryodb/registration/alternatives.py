"""Run one of the published methods, which give no probabilities, and judge its matches by the default's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from embryodb.registration.identify import Kind, Registration
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.published import match_clouds, stage_by_count
from embryodb.registration.target import Target
from embryodb.registration.transforms import Transform


def by_published_method(
    nuclei: Nuclei,
    target: Target,
    judge: Registration,
    method: str,
    transform: Kind,
    model: Path | None,
    seed: int,
) -> Registration:
    """The method's stage, transform and matches. `judge` gives the handedness and each match's probability."""
    lineage = target.lineage
    index = int(target.usable[stage_by_count(len(nuclei), target.counts[target.usable])])
    rows = lineage.rows_at(lineage.frames[index])
    flip = np.array([1, 1, -1 if judge.transform.mirrored else 1, 1])
    points, (marked, cell) = nuclei.position * flip[:3], nuclei.landmarks.T
    volumes = (
        None if nuclei.volume is None or lineage.volume is None else (nuclei.volume, lineage.volume[rows])
    )
    contacts = None
    if nuclei.contacts is not None and len(theirs := target.contact_rows(index)):
        contacts = nuclei.contacts, np.searchsorted(rows, theirs)
    found = match_clouds(
        points,
        lineage.position[rows],
        method=method,
        transform=transform,
        landmarks=(points[marked], target.places(cell, index)),
        volumes=volumes,
        contacts=contacts,
        model=model,
        seed=seed,
    )
    matched = np.flatnonzero(found.target >= 0)
    cell = np.where(found.target >= 0, lineage.cell[rows[found.target]], -1)
    chosen = sparse.csr_array((np.ones(len(matched)), (matched, cell[matched])), judge.chances.shape)
    fitted = Transform(found.transform.matrix * flip, found.transform.spline)
    result = replace(judge, index=index, transform=fitted, chances=judge.chances * chosen, cell=cell)
    if result.probability.sum() < judge.probability.sum() / 4:
        return replace(
            result, notes=(*result.notes, "The default method disagrees with most of these matches.")
        )
    return result
