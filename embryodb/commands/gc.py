"""The `gc` command."""

from embryodb.atlas import AtlasLike, folder_of
from embryodb.core.errors import EmbryoDBError
from embryodb.core.report import Message
from embryodb.core.text import bytes_text, counted
from embryodb.query.catalog import script
from embryodb.store.publishing import collect


def gc(atlas: AtlasLike, *, keep: int = 10) -> Message:
    """Delete old snapshots, and the files that no kept snapshot, open reader or running command needs.

    It never deletes a linked image. It also writes atlas.sql anew.

    Args:
        keep: How many of the latest snapshots to keep for `undo`. The current one is always kept.
    """
    if keep < 0:
        raise EmbryoDBError(f"--keep is {keep}. Give a number of snapshots, 0 or more.")
    snapshots, files, freed = collect(folder_of(atlas), max(keep, 1), script)
    return Message(
        f"Deleted {counted(snapshots, 'snapshot')} and {counted(files, 'file')}, which freed {bytes_text(freed)}."
    )
