"""The `undo` command."""

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.report import Message
from embryodb.store.parquet import readable_runs
from embryodb.store.snapshot import open_snapshot


def undo(atlas: AtlasLike, *, to: int | None = None) -> Message:
    """Take back the latest change, in a new commit. Run it again to go further back.

    Args:
        to: Return to the atlas as it was after this commit, which may be one that was undone.
    """
    with transaction(atlas, "undo", {"to": to}) as run:
        head = run.snapshot.manifest["commit"]
        to = run.snapshot.manifest["previous"] if to is None else to
        if to is None or to > head:
            raise EmbryoDBError(
                f"{run.root} has no such commit to return to. `embryodb log` lists the commits."
            )
        earlier = open_snapshot(run.root, to)  # held, so that `gc` spares its files until the commit
        run.restore(earlier.manifest)
        following = [row for row in readable_runs(run.snapshot) if row["commit"] == to + 1]
    earlier.close()
    before = "".join(f", before {row['stage']} {listing(row['specimens'], 3)}".rstrip() for row in following)
    return Message(f"The atlas is as it was after commit {to}{before}. To take that back: undo --to {head}")
