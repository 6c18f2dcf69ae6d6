"""Real movies with known links, split into those that the built-in model was trained on and those held out."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import tifffile

from embryodb.core.lineage import Lineage
from embryodb.formats import read_lineage
from testbed.data import data

FOLDERS = {"epidermis": ("mouse_epidermis",), "cancer": ("cancer_nuclei", "all_frames")}
# The contests that only laptrack enters, as the other peers take minutes for each.
EXTRA = (
    "C. elegans, every frame, 2% missing, 1% spurious",
    "cancer_nuclei, every 5th frame",
)
TRAINING_FRAMES = {"epidermis": 8, "cancer": 43}  # the later ones are held out


@dataclass(frozen=True)
class Case:
    """Nuclei in order of frame, and in no telling order within one."""

    frame: np.ndarray
    position: np.ndarray
    parent: np.ndarray
    volume: np.ndarray | None = None
    row: np.ndarray | None = None  # in the source; -1 for a spurious nucleus

    def keep(self, kept: np.ndarray) -> "Case":
        """Only these nuclei, in this order, each linked from its nearest ancestor among them."""
        index = np.full(len(self.frame) + 1, -1)
        index[kept] = np.arange(len(kept))
        parent = self.parent[kept]
        while (gone := (parent >= 0) & (index[parent] < 0)).any():
            parent[gone] = self.parent[parent[gone]]
        volume, row = (None if one is None else one[kept] for one in (self.volume, self.row))
        return Case(self.frame[kept], self.position[kept], index[parent], volume, row)

    def shuffled(self, seed: int = 0) -> "Case":
        return self.keep(np.lexsort((np.random.default_rng(seed).random(len(self.frame)), self.frame)))

    def during(self, first: int, stop: int) -> "Case":
        return self.keep(np.flatnonzero((self.frame >= first) & (self.frame < stop)))

    def every(self, stride: int, phase: int = 0) -> "Case":
        thinned = self.keep(np.flatnonzero(self.frame % stride == phase))
        return replace(thinned, frame=thinned.frame // stride)

    def occluded(self, count: int, seed: int = 0) -> "Case":
        """Lose so many cells from sight for 3 to 8 frames, as often in a sparse frame as in a full one."""
        rng, chance = np.random.default_rng(seed), 1 / np.bincount(self.frame)[self.frame]
        lost, seen = rng.choice(len(chance), count, p=chance / chance.sum()), np.ones(len(chance), bool)
        for frames in range(8):
            seen[lost] = False
            lost = self.parent[lost[(frames < 2) | (rng.random(len(lost)) < 0.7)]]
            lost = lost[lost >= 0]
        return self.keep(np.flatnonzero(seen))

    def corrupted(self, missing: float, spurious: float, seed: int = 0, near: float = 0.5) -> "Case":
        """Drop nuclei and add false ones: the share `near` beside real ones, the rest anywhere in their box."""
        rng = np.random.default_rng(seed)
        left = self.keep(np.flatnonzero(rng.random(len(self.frame)) >= missing))
        like = rng.choice(len(left.frame), round(spurious * len(left.frame)))
        places = np.empty((len(like), 3))
        for at, one in enumerate(like):
            cloud = left.position[left.frame == left.frame[one]]
            spacing = np.sort(np.linalg.norm(cloud - left.position[one], axis=1))[:4].max()
            beside = left.position[one] + 0.4 * spacing * rng.normal(size=3) * (np.ptp(cloud, axis=0) > 0)
            places[at] = beside if rng.random() < near else rng.uniform(cloud.min(axis=0), cloud.max(axis=0))
        none = np.full(len(like), -1)
        return Case(
            np.append(left.frame, left.frame[like]),
            np.vstack([left.position, places]),
            np.append(left.parent, none),
            None if left.volume is None else np.append(left.volume, rng.permutation(left.volume[like])),
            np.append(left.row, none),
        ).shuffled(seed)


def case_of(lineage: Lineage, scale: tuple[float, float, float] = (1, 1, 1), volume: bool = False) -> Case:
    rows = np.arange(len(lineage))
    frame = lineage.frame - lineage.frame.min()
    return Case(
        frame, lineage.position * scale, lineage.predecessor, lineage.volume if volume else None, rows
    ).shuffled()


def up_to_350(case: Case) -> Case:
    """From the first frame with 4 cells to the first with 350, or with the most."""
    counts = np.bincount(case.frame)
    return case.during(int(np.argmax(counts >= 4)), int(np.argmax(counts >= min(350, counts.max()))) + 1)


def epic_files(held_out: bool) -> list:
    """Every fourth recording is held out."""
    files = sorted(data("lineage", "celegans_epic").glob("*.csv.gz"))
    return [file for at, file in enumerate(files) if (at % 4 == 1) == held_out]


@cache
def epic(held_out: bool) -> list[Case]:
    return [case_of(read_lineage(file), (0.09, 0.09, 1)) for file in epic_files(held_out)]


@cache
def other_labs() -> dict[str, Case]:
    """None of these is trained on."""
    folders = sorted(data("lineage", "celegans_du_bao").iterdir())
    cases = {
        f"Du and Bao {at}": case_of(read_lineage(one), (0.254, 0.254, 1)) for at, one in enumerate(folders, 1)
    }
    return cases | {
        "WormGUIDES": case_of(read_lineage(data("lineage", "celegans_wormguides", "nuclei")), (0.1625,) * 3)
    }


@cache
def phallusia(held_out: bool) -> list[Case]:
    names = ("Pm02", "Pm05") if held_out else ("Pm03", "Pm07", "Pm08")
    files = (data("lineage", "phallusia_astec", f"{name}.mastodon") for name in names)
    return [case_of(read_lineage(file), (0.3,) * 3, volume=True) for file in files]


@cache
def flat_movie(name: str) -> Case:
    return case_of(read_lineage(data("images", *FOLDERS[name], "01_GT", "TRA")), volume=True)


def flat_masks(name: str) -> np.ndarray:
    """Those of `flat_movie` as T, Y, X. A mask's label is its row in the source plus one."""
    folder = data("images", *FOLDERS[name], "01_GT", "TRA")
    lineage, masks = read_lineage(folder), []
    for frame, file in enumerate(sorted(folder.glob("*.tif"))):
        rows, new = lineage.rows_at(frame), np.zeros(2**16, np.uint16)
        new[np.asarray(lineage.label)[rows]] = rows + 1
        masks.append(new[tifffile.imread(file)])
    return np.array(masks)


def worms(count: int | None = None) -> list[Case]:
    """Held-out embryos from 4 to 350 cells: those of other labs first."""
    return [up_to_350(case) for case in [*other_labs().values(), *epic(held_out=True)][:count]]


def held_out(name: str) -> Case:
    """The frames of a flat movie whose links were not trained on."""
    return flat_movie(name).during(TRAINING_FRAMES[name] - 1, 1000)


def contests() -> dict[str, list[Case]]:
    """What the peers are run on too."""
    du, _, guides, waterston = worms(4)
    corrupted = [one.every(3).corrupted(0.02, 0.01) for one in (du, waterston)]
    return {
        "C. elegans, every 3rd frame": [du.every(3), waterston.every(3)],
        "the same, 2% missing, 1% spurious": corrupted,
        EXTRA[0]: [guides.corrupted(0.02, 0.01)],
        "Phallusia": phallusia(held_out=True)[1:],
        "mouse_epidermis": [held_out("epidermis")],
        "cancer_nuclei": [held_out("cancer")],
        EXTRA[1]: [held_out("cancer").every(5)],
    }
