"""Keras's unpublished names are used in one module, which lists them for the check at set-up."""

import ast
import re

import pytest

from tests.isolated import ROOT

FOLDER = ROOT / "kit" / "keras"
NOT_OF_KERAS = {"_experiments", "_getframe", "_steps", "_step", "_function", "_on_batch"}
# Only some versions have it, and the code asks first.
OPTIONAL = {"_epoch", "_func"}


def private_names(path):
    """Attributes of objects other than `self` or `super()`, also where a string names them."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return {name for name in names if re.fullmatch(r"_[a-z_]+[a-z]", name)}


def test_no_other_module_uses_one():
    for path in set(FOLDER.rglob("*.py")) - {FOLDER / "private.py"}:
        assert "keras.src" not in path.read_text().replace('startswith("keras.src', ""), path
        assert private_names(path) <= NOT_OF_KERAS, path


@pytest.mark.parametrize("name", sorted(private_names(FOLDER / "private.py") - OPTIONAL))
def test_each_one_is_checked_at_setup(name):
    table = re.search(r"(?s)\nHOOKS = .*?\n}\n", (FOLDER / "private.py").read_text())[0]
    assert re.search(rf"\b{name}\b", table)
