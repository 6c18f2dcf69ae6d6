"""Which specimens a pool averages, and which it only matches."""

from collections import defaultdict
from collections.abc import Sequence

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.store.choices import Role, all_choices, choices, remember, roles
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_specimen
from embryodb.store.transaction import Transaction


def settle_roles(
    run: Transaction, name: str, members: Sequence[str], compare: Sequence[str]
) -> tuple[dict[str, Specimen], list[str], list[str]]:
    """Remember the roles that were asked for, and keep the others.

    Gives the specimens to read, in order of name; those of them that are only compared; and the specimens that
    would have been added if they had positions.
    """
    snapshot = run.snapshot
    about = {one: read_specimen(snapshot, one) for one in sorted(snapshot.specimens)}
    members, compare = ([snapshot.require(one) for one in names] for names in (members, compare))
    earlier = choices(snapshot, "role", name)
    inherited, apart = ({}, set()) if members else _from_other_pools(snapshot, name)
    role: dict[str, str] = {**inherited, **roles(snapshot, name)}
    role |= dict.fromkeys(members, "member") | dict.fromkeys(compare, "compared")
    named = [*members, *compare]
    if pools := [one for one in named if about[one].kind == "canonical"]:
        raise EmbryoDBError(f"{listing(pools)} is a pool already. Name its embryos instead.")
    fixed, live = ([one for one in named if about[one].kind == kind] for kind in ("fixed", "live"))
    before = {about[one].kind for one in earlier if one in about and role[one] == "member"}
    kind = "fixed" if (not live if members else before == {"fixed"}) else "live"
    if misfits := fixed if kind == "live" else live:
        raise EmbryoDBError(
            f"{listing(misfits)} cannot be pooled with {kind} specimens. Pool the live ones, "
            "and `register` the fixed ones to the result."
        )

    def is_wanted(one: str) -> bool:
        if one in named or (role.get(one) == "compared" and (kind == "live" or one in earlier)):
            return True
        return (kind == "live" and role.get(one) == "control") or (
            not members and (one in earlier or (kind == "live" and (one in role or one not in apart)))
        )

    wanted = [one for one in about if about[one].kind == kind and is_wanted(one)]
    skipped = [one for one in wanted if one not in named and not _has_positions(snapshot, one)]
    chosen = {one: about[one] for one in wanted if one not in skipped}
    compared = [one for one in chosen if role.get(one, "member") != "member"]
    if len(compared) == len(chosen):
        lacking = f" {listing(skipped)} has no positions." if skipped else ""
        raise EmbryoDBError(
            f"{snapshot.root} has no live specimen to average.{lacking} Import some, or name fixed specimens to pool."
        )
    for one in sorted(earlier.keys() | chosen.keys()):
        now = role.get(one, "member") if one in chosen else None
        if now != "control":
            remember(run, one, "role", now, name)
    return chosen, compared, skipped


def _from_other_pools(snapshot: Snapshot, name: str) -> tuple[dict[str, Role], set[str]]:
    """What other pools say of a specimen that has no role in this one.

    Gives the roles that they hand on, and the members of those that are of other embryos than this one.
    """
    pools: dict[str, dict[str, Role]] = defaultdict(dict)
    for key, role in all_choices(snapshot, option="role").items():
        if key.target:
            pools[key.target][str(key.specimen)] = role
    own = {one for one, role in pools.pop(name, {}).items() if role == "member"}
    inherited: dict[str, Role] = {}
    apart: set[str] = set()
    for other in pools.values():
        if own and not any(other.get(one) == "member" for one in own):
            apart |= other.keys()
        else:
            inherited |= {one: role for one, role in other.items() if inherited.get(one) != "compared"}
    return inherited, apart


def _has_positions(snapshot: Snapshot, specimen: str) -> bool:
    return not snapshot.read("nuclei", specimen, columns=["x"])["x"].null_count
