"""`train track`: adapt the tracker to a lab's own lineages, whole or partly curated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, open
from embryodb.commands.track.lineages import TrackingInput, live_specimens, read_input
from embryodb.commands.track.masks import by_frame, read_shapes, read_voxel_samples
from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import require_torch, several
from embryodb.core.report import Report
from embryodb.core.text import counted
from embryodb.store.images import open_labels, stored_levels
from embryodb.store.snapshot import Snapshot
from embryodb.tracking import parameters as p
from embryodb.tracking.inference import find_tracks
from embryodb.tracking.joint import Hypotheses, Oversegmentation, match_truth
from embryodb.tracking.model import built_in_model


@dataclass(frozen=True)
class TrainedTracker(Report):
    out: Path
    links: int
    parts: list[str]

    def __str__(self) -> str:
        return f"Wrote {self.out}, trained for {', '.join(self.parts)} on {counted(self.links, 'link')}."


def train_track(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    out: Path,
    fragments: str | Sequence[str] = (),
    epochs: int = 8,
    seed: int = 0,
) -> TrainedTracker:
    """Train a model for `track --model` on links that were imported or pinned, never on those that `track` found.

    It starts from the built-in model, learns appearance too where there are images, and does not change the atlas.

    Args:
        specimens: By default every live one with such links.
        out: A new file for the model, in the safetensors format.
        fragments: For each of the specimens in turn, another that holds an over-segmentation of the same image.
            Joint tracking learns from how they match.
        epochs: Passes over the links.
        seed: Of the order in which they are seen.
    """
    names, fragments = several(specimens), several(fragments)
    if epochs < 1 or seed < 0 or len(fragments) > len(names):
        raise EmbryoDBError("Give --epochs from 1, --seed from 0, and name a specimen for each --fragments.")
    require_torch("Training")
    from embryodb.tracking.embedding import train_embedding
    from embryodb.tracking.joint import train_cascade
    from embryodb.tracking.training import OptimiserSettings, TrainingExample, train_rounds

    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    settings = {
        part: OptimiserSettings(np.random.default_rng(seed), epochs, rate)
        for part, rate in p.LEARNING_RATES.items()
    }
    with new_output(out, snapshot.root) as staged:
        subjects = [read_input(snapshot, name) for name in names or live_specimens(snapshot)]
        matched = [_matched(snapshot, *pair) for pair in zip(subjects, fragments, strict=False)]
        examples, imaged, links, errors = [], [], 0, 0
        for subject in subjects:
            constraints = subject.constraints(snapshot)
            if not (pinned := constraints.parent >= 0).any():
                continue
            masks = open_labels(snapshot, subject.specimen)
            nuclei = read_shapes(subject, masks)[0] if masks else subject.detections()
            if pinned[nuclei.frame > 0].mean() >= p.COMPLETE:
                examples.append(TrainingExample.of(nuclei, constraints.parent))
            else:  # the tracker fills in the rest, which gives the context but is not trained on
                examples.append(
                    TrainingExample.of(nuclei, find_tracks(nuclei, constraints=constraints).parent, pinned)
                )
            links += int(pinned.sum())
            errors += int((find_tracks(nuclei).parent != constraints.parent)[pinned].sum())
            if masks and stored_levels(snapshot, subject.specimen) and (constraints.pins.next >= 0).any():
                imaged.append(
                    (read_voxel_samples(snapshot, subject, masks, nuclei), nuclei, constraints.pins)
                )
        if links < p.FEWEST_LINKS:
            raise EmbryoDBError(
                f"Training needs {p.FEWEST_LINKS} known links, and these specimens have {links}. "
                "Import tracks, or pin links with `curate --links`."
            )
        if len({samples.points.shape[2] for samples, _, _ in imaged}) > 1:
            raise EmbryoDBError("Some of these images are flat and some are not. Name specimens of one kind.")
        start = built_in_model()
        settings["links"] = replace(
            settings["links"], rate=settings["links"].rate * errors / (errors + p.HALF_RATE_ERRORS)
        )
        model = replace(
            start,
            rounds=list(train_rounds(examples, start.rounds, settings["links"])),
            joint=train_cascade(matched, start.joint, settings["joint"]) if matched else start.joint,
            appearance=train_embedding(imaged, settings["appearance"]) if imaged else {},
        )
        staged.write_bytes(model.to_bytes())
    return TrainedTracker(
        out, links, ["motion", *["appearance"] * bool(imaged), *["fragments"] * bool(matched)]
    )


def _matched(snapshot: Snapshot, truth: TrackingInput, name: str) -> tuple[Hypotheses, Ints, Ints]:
    """Candidates, the true nucleus that each is or -1, and the true nuclei's parents."""
    subject = read_input(snapshot, name)
    masks, true_masks = open_labels(snapshot, name), open_labels(snapshot, truth.specimen)
    if masks is None or true_masks is None or masks.shape != true_masks.shape:
        raise EmbryoDBError(f"{name} and {truth.specimen} need masks of the same image. Import it for each.")
    pieces = Oversegmentation.of(masks, np.unique(subject.lineage.frame))
    true_rows, matches = dict(by_frame(truth)), []
    for frame, candidates in zip(pieces.frames.tolist(), pieces.candidates, strict=True):
        label = match_truth(candidates, masks.volume(frame), true_masks.volume(frame))[0]
        rows = true_rows.get(frame, np.zeros(0, int))
        matches.append(
            np.append(-1, rows)[np.searchsorted(np.asarray(truth.lineage.label)[rows], label, "right")]
        )
    return pieces.hypotheses, truth.index[np.concatenate(matches)], truth.constraints(snapshot).parent
