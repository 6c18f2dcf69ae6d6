"""TGMM's results: a folder with one XML file of Gaussians for each frame."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints, frame_ids
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import FARTHEST, build_lineage
from embryodb.core.lineage import Lineage
from embryodb.formats.files import numbered_files, reading
from embryodb.formats.registry import TGMM_FILE, ReadOptions
from embryodb.formats.tracks.incoming import among, rows_of
from embryodb.formats.tracks.xml_columns import Columns, Document, integers, numbers, optional_numbers

GAUSSIAN = "GaussianMixtureModel"
UNUSED = ("nuPrior", "betaPrior", "alphaPrior", "distMRFPrior", "mPrior", "WPrior", "svIdx", "alpha", "beta")


def read(path: Path, options: ReadOptions) -> Lineage:
    if not path.is_dir():
        raise EmbryoDBError(f"{path}: this is one frame of a TGMM result. Give its folder, {path.parent}.")
    parts: list[dict[str, np.ndarray]] = []
    earlier: dict[int, tuple[Ints, int]] = {}  # each frame's ids, and the row of its first
    count = 0
    for frame, file in numbered_files(path, TGMM_FILE):
        if parts and options.until_frame is not None and frame > options.until_frame:
            break
        with reading(file, "TGMM XML"):
            if frame in earlier:
                raise EmbryoDBError(
                    f"another file here also holds frame {frame}. Keep one result in a folder."
                )
            document = Document([GAUSSIAN], texts=("m", "W", "scale"), ignored=UNUSED).read(file)
            ids = np.empty(0, np.int64)
            if document.rows[GAUSSIAN]:
                part = _gaussians(document.columns(GAUSSIAN))
                ids = part["id"]
                before, first = earlier.get(frame - 1, (ids[:0], 0))
                parent = rows_of(before, part["parent"])
                if earlier and len(lost := part["parent"][(parent < 0) & (part["parent"] >= 0)]):
                    raise EmbryoDBError(f"frame {frame - 1} has no nucleus {lost[0]}. Copy its file again.")
                parent = np.where(parent < 0, -1, parent + first)
                parts.append(part | {"frame": np.full(len(ids), frame), "parent": parent})
            earlier[frame] = ids, count
            count += len(ids)
    if not parts:
        raise EmbryoDBError("its files hold no nuclei. Check the folder.")
    return _lineage({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


def _lineage(columns: dict[str, np.ndarray]) -> Lineage:
    kept = (np.abs(columns["m"]) < FARTHEST).all(axis=1)
    parent = among(kept, columns.pop("parent"))[kept]
    notes = Counter({"Gaussians without a position were left out, with their links": int((~kept).sum())})
    if (aspect := columns.pop("scale")[0, 2]) != 1:
        notes[f"nuclei are in voxels whose z step is {aspect:g} times their x step"] = int(kept.sum())
    columns = {key: values[kept] for key, values in columns.items()}
    ids = frame_ids(columns["frame"], columns.pop("id"))
    return build_lineage(
        frame=columns.pop("frame"),
        position=columns.pop("m"),
        parent=parent,
        ids=ids,
        space="unknown",
        features=columns,
        notes=notes,
        place=lambda row: f"nucleus {ids[row]}",
    )


def _gaussians(columns: Columns) -> dict[str, np.ndarray]:
    found = {key: integers(columns, key, "nucleus") for key in ("id", "parent")}
    count = len(found["id"])
    nu = numbers(columns, "nu", "nucleus")
    with np.errstate(all="ignore"):
        precision = _vectors(columns["W"], 9).reshape(-1, 3, 3) * nu[:, None, None]
        regular = np.abs(np.linalg.det(precision)) > 0
    covariance = np.full((count, 3, 3), np.nan)
    covariance[regular] = np.linalg.inv(precision[regular])
    score = optional_numbers(columns, "splitScore", "nucleus")
    return {
        **found,
        "m": _vectors(columns["m"], 3),
        "scale": _vectors(columns.get("scale", pa.array(["1 1 1"]))[:1], 3),
        "split_score": np.full(count, np.nan) if score is None else score,
        **{f"cov_{'xyz'[a]}{'xyz'[b]}": covariance[:, a, b] for a in range(3) for b in range(a, 3)},
    }


def _vectors(texts: pa.Array, size: int) -> Floats:
    """Numbers between spaces. Windows writes NaN as `-1.#IND`."""
    words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts.fill_null("")))
    if (row := pc.equal(pc.list_value_length(words), size).index(False).as_py()) >= 0:
        raise EmbryoDBError(
            f"nucleus number {row + 1} has '{texts[row]}' in place of {size} numbers. Correct it."
        )
    words = words.flatten()
    values = pc.if_else(pc.match_substring(words, "#"), "nan", words).cast(pa.float64())
    return values.to_numpy().reshape(-1, size)
