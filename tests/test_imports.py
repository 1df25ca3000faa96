"""What import-linter cannot see: which modules really get loaded."""

import pytest

import kit
from kit.cli import COMMANDS, main
from tests.notebook.helpers import ROOT, call


def test_the_light_packages_load_no_framework():
    code = "import sys, kit, kit.data, kit.display, kit.keras, kit.notebook.running; print(*sys.modules)"
    loaded = set(call("-c", code, cwd=ROOT).stdout.split())
    assert "kit.display" in loaded
    assert not loaded & {"jax", "keras", "tensorflow", "torch", "torch_xla"}


def test_the_runtime_and_the_first_cell_need_only_the_standard_library():
    code = """\
import importlib, pkgutil, kit.cli, kit.notebook.commands, kit.notebook.first_cell, kit.runtime
for module in pkgutil.walk_packages(kit.runtime.__path__, "kit.runtime."):
    importlib.import_module(module.name)
print(kit.doctor.__name__, kit.setup.__name__, kit.explain.__name__)
"""
    done = call("-S", "-c", code, cwd=ROOT)
    assert done.stdout == "doctor setup explain\n", done.stderr


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(kit, "nonsense")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: kit {command}" in capsys.readouterr().out
