"""Keras's unpublished names are used in one module, which lists them by feature."""

import ast
import re

from tests.isolated import ROOT

FOLDER = ROOT / "kit" / "keras"
NOT_OF_KERAS = {"_experiments", "_getframe", "_steps", "_step", "_function", "_on_batch"}
# The code works whether or not these exist.
OPTIONAL = {"_epoch", "_eval_epoch_iterator", "_func"}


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
        assert "keras.src" not in path.read_text(), path
        assert private_names(path) <= NOT_OF_KERAS, path


def test_each_one_belongs_to_a_feature():
    tree = ast.parse((FOLDER / "private.py").read_text())
    tables = [node for node in tree.body if isinstance(node, ast.Assign)]
    listed = re.findall(r"\w+", "\n".join(map(ast.unparse, tables)))
    assert private_names(FOLDER / "private.py") - OPTIONAL <= set(listed)
