"""`train track`: adapt the tracker to a lab's own lineages, whole or partly curated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, open
from embryodb.commands.track.masks import by_frame, read_clouds, read_shapes
from embryodb.commands.track.reading import Subject, live_specimens, read_subject
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints
from embryodb.core.options import require_torch
from embryodb.core.text import counted
from embryodb.store.images import open_labels, stored_levels
from embryodb.store.outputs import new_output
from embryodb.store.snapshot import Snapshot
from embryodb.tracking.fragments import Fragments, match_truth
from embryodb.tracking.mending import Pieces
from embryodb.tracking.model import shipped_model
from embryodb.tracking.tracker import find_tracks

FEWEST = 20  # known links
COMPLETE = 0.9  # where this share of nuclei have a known parent, the rest are known to have none
TELLING = (
    200  # mistakes of the built-in model at which it changes at half the rate; a few would only mislead it
)
RATES = {"links": 6e-4, "joint": 2e-3, "appearance": 3e-3}


@dataclass(frozen=True)
class TrainedTracker:
    out: Path
    links: int
    parts: list[str]

    def __str__(self) -> str:
        return f"Wrote {self.out}, which learnt {', '.join(self.parts)} from {counted(self.links, 'link')}."


def train_track(
    atlas: AtlasLike,
    *specimens: str,
    out: Path,
    fragments: Sequence[str] = (),
    epochs: int = 8,
    seed: int = 0,
) -> TrainedTracker:
    """Train a model for `track --model` on links that were imported or pinned, never on those that `track` guessed.

    It starts from the built-in model, learns appearance too where there are images, and does not change the atlas.

    Args:
        specimens: By default every live one with such links.
        out: A new file for the model, in the safetensors format.
        fragments: For each of the specimens in turn, another that holds an over-segmentation of the same image.
            Joint tracking learns from how they match.
        epochs: Passes over the links.
        seed: Of the order in which they are seen.
    """
    if epochs < 1 or seed < 0 or len(fragments) > len(specimens):
        raise EmbryoDBError("Give --epochs from 1, --seed from 0, and name a specimen for each --fragments.")
    require_torch("Training")
    from embryodb.tracking.appearance import learn_appearance
    from embryodb.tracking.descent import Pace
    from embryodb.tracking.joint_learning import learn_joint
    from embryodb.tracking.learning import Lesson, learn

    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    pace = {part: Pace(np.random.default_rng(seed), epochs, rate) for part, rate in RATES.items()}
    with new_output(out, snapshot) as staged:
        subjects = [read_subject(snapshot, name) for name in specimens or live_specimens(snapshot)]
        matched = [_matched(snapshot, *pair) for pair in zip(subjects, fragments, strict=False)]
        lessons, pictures, links, mistakes = [], [], 0, 0
        for subject in subjects:
            known = subject.known(snapshot)
            if not (pinned := known.parent >= 0).any():
                continue
            masks = open_labels(snapshot, subject.specimen)
            movie = read_shapes(subject, masks)[0] if masks else subject.movie()
            if pinned[movie.step > 0].mean() >= COMPLETE:
                lessons.append(Lesson.of(movie, known.parent))
            else:  # the tracker fills in the rest, which gives the context but is not learnt from
                lessons.append(Lesson.of(movie, find_tracks(movie, known=known).parent, pinned))
            links += int(pinned.sum())
            mistakes += int((find_tracks(movie).parent != known.parent)[pinned].sum())
            if masks and stored_levels(snapshot, subject.specimen) and (known.pins.after >= 0).any():
                pictures.append((read_clouds(snapshot, subject, masks, movie), movie, known.pins))
        if links < FEWEST:
            raise EmbryoDBError(
                f"Training needs {FEWEST} known links, and these specimens have {links}. "
                "Import tracks, or pin links with `curate --links`."
            )
        if len({clouds.points.shape[2] for clouds, _, _ in pictures}) > 1:
            raise EmbryoDBError("Some of these images are flat and some are not. Name specimens of one kind.")
        start = shipped_model()
        pace["links"] = replace(pace["links"], rate=RATES["links"] * mistakes / (mistakes + TELLING))
        model = replace(
            start,
            rounds=list(learn(lessons, start.rounds, pace["links"])),
            joint=learn_joint(matched, start.joint, pace["joint"]) if matched else start.joint,
            appearance=learn_appearance(pictures, pace["appearance"]) if pictures else {},
        )
        staged.write_bytes(model.to_bytes())
    return TrainedTracker(
        out, links, ["motion", *["appearance"] * bool(pictures), *["fragments"] * bool(matched)]
    )


def _matched(snapshot: Snapshot, truth: Subject, name: str) -> tuple[Fragments, Ints, Ints]:
    """Candidates, the true nucleus that each is or -1, and the true nuclei's parents."""
    subject = read_subject(snapshot, name)
    masks, true_masks = open_labels(snapshot, name), open_labels(snapshot, truth.specimen)
    if masks is None or true_masks is None or masks.shape != true_masks.shape:
        raise EmbryoDBError(f"{name} and {truth.specimen} need masks of the same image. Import it for each.")
    pieces = Pieces.of(masks, np.unique(subject.lineage.frame))
    true_rows, matches = dict(by_frame(truth)), []
    for frame, candidates in zip(pieces.frames.tolist(), pieces.candidates, strict=True):
        label = match_truth(candidates, masks.volume(frame), true_masks.volume(frame))[0]
        rows = true_rows.get(frame, np.zeros(0, int))
        matches.append(
            np.append(-1, rows)[np.searchsorted(np.asarray(truth.lineage.label)[rows], label, "right")]
        )
    return pieces.fragments, truth.index[np.concatenate(matches)], truth.known(snapshot).parent
