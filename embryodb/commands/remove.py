"""The `remove` command."""

from collections.abc import Sequence

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.options import several
from embryodb.core.report import Message
from embryodb.store.choices import all_choices
from embryodb.store.commit import is_given
from embryodb.store.specimens import carry_curation
from embryodb.store.transaction import Transaction


def remove(atlas: AtlasLike, *specimens: str | Sequence[str], curation: bool = False) -> Message:
    """Remove specimens with their roles, and retire what was derived from them. `undo` brings them back.

    Args:
        specimens: Those to remove.
        curation: Remove their curated names, links and states too. Otherwise these wait for the same embryo to
            be imported under the same name.
    """
    if not (names := several(specimens)):
        raise EmbryoDBError("Name the specimens to remove. `embryodb info` lists them.")
    with transaction(atlas, "remove", {"specimens": names, "curation": curation}) as run:
        for name in dict.fromkeys(map(run.snapshot.specimen, names)):
            _remove(run, name, curation)
    return Message(f"Removed {listing(names)}.")


def _remove(run: Transaction, name: str, curation: bool) -> None:
    # A member's `cell_anchors` stay, so that the names which they held are given to no other cell.
    said = [
        key
        for key in run.snapshot.by_key
        if is_given(key)
        and key.table != "anchors"
        and name in ((key.target,) if key.table == "cell_anchors" else (key.specimen, key.target))
    ]
    gone = [key for key in said if curation or (key.table == "choices" and key.specimen == name)]
    roles = all_choices(run.snapshot, option="role")
    gone += [key for key, role in roles.items() if (key.target, role) == (name, "member")]
    if not gone:
        run.snapshot.require(name)
    run.clear(name)
    for key in gone:
        run.delete(key)
    carry_curation(run, name, None)
