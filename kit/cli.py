"""The `kit` command. Each sub-command is imported on use, so `kit doctor` needs only the standard library."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import kit
from kit._extras import MissingExtraError
from kit.errors import KitError

# name: (module with a function of that name, summary)
COMMANDS = {
    "doctor": ("kit.runtime.commands", "describe this machine and report its problems"),
    "setup": ("kit.runtime.commands", "install the packages that a framework needs on this machine"),
    "explain": ("kit.runtime.commands", "give the cause of an error and its fix"),
    "port": ("kit.port.commands", "rewrite a GPU or old TPU notebook so that it runs today"),
    "run": ("kit.notebook.commands", "execute a notebook or script"),
    "bundle": ("kit.notebook.commands", "make a notebook self-contained"),
    "kaggle": ("kit.kaggle.commands", "run a notebook on Kaggle, for as many sessions as it needs"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kit",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:9}{summary}" for name, (_, summary) in COMMANDS.items()),
    )
    parser.add_argument("--version", action="version", version=f"kit {kit.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `kit COMMAND --help`")
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        status: int = getattr(importlib.import_module(COMMANDS[command][0]), command)(arguments[1:])
    except (KitError, MissingExtraError, OSError, ValueError) as error:
        print(f"kit {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
