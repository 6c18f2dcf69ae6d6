"""Checks of a command's options that several commands share."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, get_args

from embryodb.core.errors import EmbryoDBError


def several(given: object) -> list[Any]:
    """The values of an option that may be repeated: none, one that is given bare, or a list, even in `*args`."""
    is_table = hasattr(given, "columns")
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) and not is_table:
        return [value for each in given for value in several(each)]
    return [] if given is None else [given]


def require_choice(flag: str, value: object, choices: object) -> None:
    """Refuse a value that the `Literal` type `choices` lacks. The command line checks this; Python does not."""
    if value not in (allowed := get_args(choices)):
        raise EmbryoDBError(f"{flag} cannot be {value!r}. Choose from {', '.join(map(str, allowed))}.")


def has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("safetensors"))


def require_torch(what: str) -> None:
    if not has_torch():
        raise EmbryoDBError(f"{what} needs torch. Install it with `pip install 'embryodb[learn]'`.")
