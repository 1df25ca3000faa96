"""A program written against 4dcb11f still finds each name, and its calls still fit."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.released import surface

LINES = Path(__file__).with_name("surface.txt").read_text().splitlines()
NEEDS = {"pytorch": ["torch"], "trainer": ["torch"], "port": ["libcst", "nbformat", "ruff"]}


def part(line):
    """The sub-package or the command that a line is about."""
    return re.match(r"kit[. ](\w+)", line)[1]


def skip_if_lacking(name):
    if lacking := [each for each in NEEDS.get(name, ()) if not importlib.util.find_spec(each)]:
        pytest.skip(f"needs {lacking[0]}")


@pytest.mark.parametrize("name", sorted(set(map(part, LINES))))
def test_released_names_and_signatures_hold(name):
    skip_if_lacking(name)
    broken = [f"{line}: {fault}" for line in LINES if part(line) == name for fault in surface.faults(line)]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("command", sorted({part(line) for line in LINES if line.startswith("kit ")}))
def test_a_command_requires_nothing_new(command):
    skip_if_lacking(command)
    required = {name for name, argument in surface.arguments(command).items() if argument["required"]}
    assert required <= {line.split()[2] for line in LINES if line.startswith(f"kit {command} ")}


@pytest.mark.parametrize(
    ("today", "fits"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, c=2, d=3, **more)", True),
        ("(a, b=1)", False),
        ("(a, b=True, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_which_signatures_count_as_compatible(today, fits):
    released = surface.parse_signature("(a, b=1, *, c=2)")
    assert (not surface.signature_faults(released, surface.parse_signature(today))) == fits


@pytest.mark.parametrize(
    "line",
    [
        "kit.absent",
        "kit.data.absent",
        "kit.data.Fold.absent",
        "kit.data.load is kit.data.Fold",
        "kit.data.Fold extends builtins.dict",
        "kit.data.load(absent)",
        "kit.__version__ = 0",
        'kit doctor --absent {"nargs": 0, "default": false, "required": false, "choices": []}',
        'kit setup #1 {"nargs": null, "default": null, "required": true, "choices": ["absent"]}',
    ],
)
def test_a_false_line_is_noticed(line):
    assert surface.faults(line)
