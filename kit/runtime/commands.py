"""The commands `kit doctor`, `kit setup` and `kit explain`."""

from __future__ import annotations

import argparse
import codecs
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from kit.runtime import explanation, installer, report
from kit.runtime.packages import installed_version
from kit.runtime.plans import FRAMEWORKS

_MAX_FILE_BYTES = 50_000_000  # large enough for a notebook with its images
_TRAINING_CHECKS = {"torch": "kit.pytorch.selfcheck", "keras": "kit.keras.selfcheck"}


def _tolerate_any_terminal() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def doctor(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit doctor",
        description="Check this machine and its packages. The exit status is 1 if an error is found.",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--json", action="store_true", help="print the report as JSON")
    mode.add_argument("--train", action="store_true", help="also train, save and reload a small model")
    arguments = parser.parse_args(argv)
    _tolerate_any_terminal()
    found = report.doctor(show=False)
    print(found.to_json() if arguments.json else found, flush=True)
    trained = _train() if arguments.train else True
    return 0 if found.ok and trained else 1


def _train() -> bool:
    """Run each framework's training check in its own process, because only one process can use a TPU."""
    statuses = []
    for package, module in _TRAINING_CHECKS.items():
        if installed_version(package):
            print(flush=True)
            statuses.append(subprocess.call([sys.executable, "-m", module]))
            if statuses[-1] < 0:
                print(f"The training check was killed by signal {-statuses[-1]}.")
    if not statuses:
        print("\nNeither torch nor Keras is installed. Run `kit setup torch` or `kit setup keras` first.")
    return bool(statuses) and not any(statuses)


def setup(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit setup", description="Install the packages that a framework needs and this machine lacks."
    )
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--dry-run", action="store_true", help="show the plan and change nothing")
    parser.add_argument("--wheels", metavar="FOLDER", help="install from this folder instead of the network")
    arguments = parser.parse_args(argv)
    _tolerate_any_terminal()
    plan = installer.ensure_framework(
        arguments.framework, dry_run=arguments.dry_run, wheels=arguments.wheels, strict=True
    )
    if arguments.dry_run:
        return 0
    if plan.variables:
        print(
            "A command cannot set your shell's environment variables. Paste the lines above, or call "
            f'kit.setup("{plan.framework}").'
        )
    if plan.install:
        print("Restart any kernel that has already imported these packages.")
    return 0


def explain(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit explain",
        description="Give the cause and the fix of the last error in a log or a notebook. "
        "The exit status is 1 if the kit does not know the error.",
    )
    parser.add_argument("file", nargs="?", default="-", help="a log or a notebook (default: standard input)")
    name = parser.parse_args(argv).file
    _tolerate_any_terminal()
    if name == "-":
        if sys.stdin.isatty():
            print("Paste the traceback, then press Ctrl-D.", file=sys.stderr)
        raw = sys.stdin.buffer.read(_MAX_FILE_BYTES + 1)
    else:
        with Path(name).expanduser().open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    if len(raw) > _MAX_FILE_BYTES:
        raise ValueError(
            f"The input is over {_MAX_FILE_BYTES // 10**6} MB. Give only the traceback at its end."
        )
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell writes UTF-16
    text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if name.lower().endswith(".ipynb") or (text.lstrip().startswith("{") and '"nbformat":' in text):
        text = _notebook_log("The input" if name == "-" else name, text)
    if not text.strip():
        raise ValueError("There is no error to explain. Give a file that holds a traceback, or pipe one in.")
    found = explanation.explain(text)
    print(found)
    return 0 if found else 1


def _notebook_log(name: str, notebook: str) -> str:
    """Return the output of the last cell that raised an error, or else everything that was printed."""
    try:
        cells = [cell.get("outputs", ()) for cell in json.loads(notebook)["cells"]]
        failed = [cell for cell in cells if any(output["output_type"] == "error" for output in cell)]
        return "\n".join(_output_text(output) for cell in failed[-1:] or cells for output in cell)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} is not a readable notebook. Paste the traceback itself instead.") from error


def _output_text(output: dict[str, Any]) -> str:
    if output["output_type"] != "error":
        return "".join(output.get("text", ""))
    lines = output["traceback"]
    if not lines or output["ename"] not in lines[-1]:
        lines = [*lines, f"{output['ename']}: {output['evalue']}"]
    return "\n".join(lines)
