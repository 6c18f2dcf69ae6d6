"""Score links against the truth, and get those of the peers."""

import hashlib
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from benchmarks.harness import ROOT, measure, peer_python
from embryodb.tracking.guess import Guess
from testbed.tracking_cases import Case

PEERS = ("laptrack", "btrack", "motile")


def tally(truth: np.ndarray, found: np.ndarray) -> Counter:
    """Counts that add up over movies. A nucleus with the wrong parent, or wrongly with or without one, is one error."""
    true, ours = Guess(truth, truth), Guess(found, found)
    wrong = truth != found
    same_future = (true.successors == ours.successors) & (
        np.bincount(truth[wrong] + 1, minlength=len(truth) + 1)[1:] == 0
    )
    whole = true.born & (true.successors[true.last] > 1)
    spoilt = np.bincount(true.first, wrong | ~same_future, len(truth)) > 0
    return Counter(
        links=int((truth >= 0).sum()),
        errors=int(wrong.sum()),
        divisions_both=int((true.successors > 1).sum() + (ours.successors > 1).sum()),
        divisions_right=int(((true.successors > 1) & same_future).sum()),
        cells=int(whole.sum()),
        cells_right=int((whole & ~spoilt & ours.born).sum()),
    )


def figures(counts: Counter) -> tuple:
    """Errors, their percentage of the links, division F1, and the share of cells right from birth to division."""
    return (
        counts["errors"],
        100 * counts["errors"] / counts["links"],
        2 * counts["divisions_right"] / max(counts["divisions_both"], 1),
        counts["cells_right"] / counts["cells"] if counts["cells"] >= 10 else "",
    )


def in_peers(tool: str, arrays: dict, *arguments: object):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(source := Path(folder, "in.npz"), **arrays)
        return measure(
            peer_python(*PEERS, "traccuracy"), "-m", "benchmarks.tracking_peers", tool, source, *arguments
        )


def for_peers(case: Case) -> dict:
    """In units of the median distance to the nearest neighbour."""
    lifted = np.column_stack([case.position, case.frame * 10 * np.ptp(case.position)])
    spacing = np.median(KDTree(lifted).query(lifted, [2])[0])
    return {"frame": case.frame - case.frame.min(), "position": case.position / spacing}


def peer_parents(tool: str, case: Case) -> np.ndarray:
    """A row for each of the tool's settings. They are slow, so are kept in .peers until deleted."""
    key = hashlib.sha256(case.position.tobytes()).hexdigest()[:16]
    if not (kept := ROOT / ".peers" / f"{tool}-{key}.npz").exists():
        in_peers(tool, for_peers(case), kept)
    return np.load(kept)["parents"]
