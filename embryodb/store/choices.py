"""Specimens' roles, and the options that commands remember. They change only when a user asks."""

import json
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from embryodb.spec import Key
from embryodb.store.snapshot import Snapshot

if TYPE_CHECKING:
    from embryodb.store.transaction import Transaction

Role = Literal["member", "compared", "control"]
Choices = dict[Key, Any]  # values, by `choice_key`
Value = TypeVar("Value")


def choice_key(specimen: str, option: str, target: str | None = None) -> Key:
    """The input of a result that depends on a choice."""
    return Key("choices", specimen, None, target, option)


def role_keys(specimen: str, target: str) -> list[Key]:
    """The inputs of a result that depends on a specimen's role."""
    return [choice_key(specimen, "role", target), choice_key(specimen, "role")]


def all_choices(snapshot: Snapshot, specimen: str | None = None, option: str | None = None) -> Choices:
    """Every choice, or those of a specimen or an option."""
    if snapshot.manifest["version"] == 1:
        from embryodb.store.migration import choices_in_runs

        found = choices_in_runs(snapshot).items()
        return {k: value for k, value in found if specimen in (None, k.specimen) and option in (None, k.name)}
    if not snapshot.parts("choices", specimen, name=option):
        return {}
    return {
        choice_key(row["specimen"], row["option"], row["target"]): json.loads(row["value"])
        for row in snapshot.read("choices", specimen, name=option).to_pylist()
    }


def choice(snapshot: Snapshot, specimen: str, option: str, target: str | None = None) -> Any:
    """What was last said, or None."""
    found = all_choices(snapshot, specimen, option)
    return next((value for key, value in found.items() if key.target == target), None)


def choices(snapshot: Snapshot, option: str, target: str | None = None) -> dict[str, Any]:
    """`choice` for each specimen that has one."""
    found = all_choices(snapshot, option=option)
    return {str(key.specimen): value for key, value in found.items() if key.target == target}


def roles(snapshot: Snapshot, target: str | None = None) -> dict[str, Role]:
    """Each specimen's role in a target, else the role that it has for all."""
    return choices(snapshot, "role") | (choices(snapshot, "role", target) if target else {})


def remember(
    run: "Transaction", specimen: str, option: str, value: object, target: str | None = None
) -> None:
    """Store a value that JSON can hold, or forget the choice if it is None."""
    key = choice_key(specimen, option, target)
    if value is None:
        run.delete(key)
        return
    rows = {"option": [option], "value": [text := json.dumps(value, ensure_ascii=False)]}
    if run.read(key)["value"].to_pylist() != [text]:
        run.put("choices", rows, specimen=specimen, target=target, name=option)


def settle(
    run: "Transaction",
    specimen: str,
    option: str,
    given: Value | None,
    default: Value,
    target: str | None = None,
) -> Value:
    """An option's value: the given one, which is remembered; else the remembered one; else the default."""
    if given is not None:
        remember(run, specimen, option, given, target)
        return given
    earlier = choice(run.snapshot, specimen, option, target)
    return default if earlier is None else earlier
