"""What holds for every public function."""

import inspect
import subprocess
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

import embryodb
from embryodb.cli import COMMANDS
from embryodb.core.options import several
from embryodb.core.report import Report

FUNCTIONS = {name: getattr(embryodb, name) for name, _ in COMMANDS.values()}


def test_help_needs_no_extra():
    extras = ["torch", "napari", "distributed", "SimpleITK", "bioio", "s3fs"]
    program = f"import sys; sys.modules.update(dict.fromkeys({extras})); import embryodb; help(embryodb)"
    text = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "learn_segmentation(" in text and "register(" in text


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_command_returns_a_report(name):
    returned = inspect.signature(FUNCTIONS[name], eval_str=True).return_annotation
    kinds = [kind for kind in typing.get_args(returned) or [returned] if kind is not type(None)]
    assert kinds and all(issubclass(kind, Report) for kind in kinds)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_whatever_takes_several_names_takes_one_or_a_list(name):
    for parameter in inspect.signature(FUNCTIONS[name], eval_str=True).parameters.values():
        kinds = [typing.get_origin(kind) or kind for kind in typing.get_args(parameter.annotation)]
        if parameter.kind == parameter.VAR_POSITIONAL:
            assert Sequence in kinds, parameter
        assert typing.get_origin(parameter.annotation) not in (Sequence, list), parameter


def test_one_or_several():
    assert several("DAPI") == several(["DAPI"]) == several((["DAPI"],)) == ["DAPI"]
    assert several(None) == several(()) == []


def test_a_report_has_a_short_repr_a_table_and_inert_html():
    @dataclass
    class Found(Report):
        names: list[str]

        def records(self):
            return [{"name": name, "length": len(name)} for name in self.names]

    report = Found(["<b>", *["cell"] * 500])
    assert len(repr(report)) < 100 and "<b>" not in report._repr_html_()
    assert report.table.length.sum() == 2003 and str(report).splitlines()[2].split() == ["<b>", "3"]
