"""A command's arguments, from its function's signature and docstring.

Parameters before `*` are positional, and keyword-only ones are options. A sequence or `*args` takes several
words, or its option again and again; a tuple takes one word with commas; a bool is a switch. Where a union
has `str` (as for a time), the word is passed on as it is.
"""

import argparse
import difflib
import inspect
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import docstring_parser

from embryodb.core.errors import EmbryoDBError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EmbryoDBError(f"{message}. See `{self.prog} --help`.")

    def checked(self, words: Sequence[str]) -> list[str]:
        """The words, with a value such as `-5min` tied to its option. A misspelt option is refused."""
        flags = [flag for action in self._actions for flag in action.option_strings]
        done: list[str] = []
        for word in words:
            flag = word.partition("=")[0]
            if re.fullmatch(r"--[\w-]+", flag) and flag not in flags and "--" not in done:
                close = difflib.get_close_matches(flag.lower(), flags, 1, 0.7)
                self.error(f"There is no option {flag}" + "".join(f". The nearest is {one}" for one in close))
            if re.match(r"-\.?\d", word) and done[-1:] and done[-1] in flags:
                word = f"{done.pop()}={word}"
            done.append(word)
        return done


def parser_of(function: Callable[..., object], program: str) -> Parser:
    doc = docstring_parser.google.parse(function.__doc__ or "")
    helps = {entry.arg_name.lstrip("*"): entry.description or "" for entry in doc.params}
    parser = Parser(
        prog=program,
        description=doc.description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        _add(
            parser,
            parameter,
            helps.get(parameter.name, "The atlas's folder." if parameter.name == "atlas" else ""),
        )
    return parser


def call(function: Callable[..., object], program: str, words: Sequence[str]) -> object:
    """Call a function with the arguments of a command line."""
    parser = parser_of(function, program)
    values = vars(parser.parse_intermixed_args(parser.checked(words)))
    positional: list[object] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            positional += values.pop(parameter.name)
        elif parameter.kind != parameter.KEYWORD_ONLY:
            value = values.pop(parameter.name)
            positional.append(
                parameter.default if value == [] and parameter.default is not parameter.empty else value
            )
    return function(*positional, **values)


def _add(parser: Parser, parameter: inspect.Parameter, text: str) -> None:
    kinds, default = _members(parameter.annotation), parameter.default
    required = default is parameter.empty
    items = [get_args(kind)[0] for kind in kinds if get_origin(kind) in (list, Sequence)]
    settings = _reader(_members(items[0]) if items else kinds)
    if isinstance(default, str | int | float) and not isinstance(default, bool):
        text += f" Default: {default}."
    settings["help"] = text.replace("%", "%%")
    flag = "--" + parameter.name.strip("_").replace("_", "-")
    if parameter.kind != parameter.KEYWORD_ONLY:
        if parameter.kind == parameter.VAR_POSITIONAL or items:
            settings["nargs"] = "+" if required and parameter.kind != parameter.VAR_POSITIONAL else "*"
        elif not required:
            settings |= {"nargs": "?", "default": default}
        parser.add_argument(parameter.name, metavar=parameter.name.upper(), **settings)
    elif bool in kinds:
        action: Any = "store_true" if default is False else argparse.BooleanOptionalAction
        parser.add_argument(flag, dest=parameter.name, action=action, default=default, help=settings["help"])
    else:
        action = "append" if items else "store"
        parser.add_argument(
            flag, dest=parameter.name, action=action, required=required, default=argparse.SUPPRESS, **settings
        )


def _members(annotation: object) -> list[Any]:
    union = get_origin(annotation) in (typing.Union, types.UnionType)
    return list(get_args(annotation)) if union else [annotation]


def _reader(kinds: list[Any]) -> dict[str, Any]:
    """How a word becomes a value of one of these types."""
    if str in kinds:
        return {}
    for kind in kinds:
        if get_origin(kind) is Literal:
            return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
        if get_origin(kind) is tuple:
            return {"type": _with_commas(get_args(kind)[0])}
    return next(({"type": kind} for kind in (float, int, Path) if kind in kinds), {})


def _with_commas(kind: Callable[[str], object]) -> Callable[[str], tuple[object, ...]]:
    def comma_separated(word: str) -> tuple[object, ...]:
        return tuple(kind(piece) for piece in word.split(","))

    return comma_separated
