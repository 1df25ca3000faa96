"""`kit doctor`, `kit setup` and `kit explain`."""

from __future__ import annotations

import argparse
import codecs
import io
import json
import subprocess
import sys
from pathlib import Path

from kit.runtime import explanation, mend, report
from kit.runtime.packages import installed_version
from kit.runtime.plans import FRAMEWORKS, PRETRAINED

_MAX_FILE_BYTES = 50_000_000  # a notebook with its pictures
_TRAINING_CHECKS = {"torch": "kit.pytorch.selfcheck", "keras": "kit.keras.selfcheck"}


def _tolerate_any_terminal() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def doctor(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit doctor",
        description="Report on this runtime. The exit status is 1 if a finding is an error.",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--json", action="store_true", help="print the report as JSON")
    mode.add_argument("--train", action="store_true", help="then train, save and reload on this hardware")
    arguments = parser.parse_args(argv)
    _tolerate_any_terminal()
    found = report.doctor(show=False)
    print(found.to_json() if arguments.json else found, flush=True)
    trained = _train() if arguments.train else True
    return 0 if found.ok and trained else 1


def _train() -> bool:
    """Each framework has its own process: one at a time can hold a TPU, and a crash leaves the report."""
    statuses = []
    for package, module in _TRAINING_CHECKS.items():
        if installed_version(package):
            print(flush=True)
            statuses.append(subprocess.call([sys.executable, "-m", module]))
            if statuses[-1] < 0:
                print(f"The training check was killed by signal {-statuses[-1]}.")
    if not statuses:
        print("\nThere is nothing to train with. Run `kit setup torch` or `kit setup keras` first.")
    return bool(statuses) and not any(statuses)


def setup(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit setup", description="Install only what a framework lacks here."
    )
    parser.add_argument("framework", choices=(*FRAMEWORKS, PRETRAINED))
    parser.add_argument("--dry-run", action="store_true", help="show the plan and change nothing")
    parser.add_argument("--wheels", metavar="FOLDER", help="install from this folder instead of the network")
    arguments = parser.parse_args(argv)
    _tolerate_any_terminal()
    plan = mend.mend(arguments.framework, dry_run=arguments.dry_run, wheels=arguments.wheels, insist=True)
    if arguments.dry_run:
        return 0
    if plan.variables:
        print(
            "A command cannot set variables for you: paste the lines above, or call "
            f'kit.setup("{plan.framework}").'
        )
    if plan.install:
        print("Restart any kernel that has imported these packages already.")
    return 0


def explain(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit explain",
        description="Give a traceback's cause and fix. The exit status is 1 if it is unknown.",
    )
    parser.add_argument(
        "file", nargs="?", default="-", help="a log or a notebook; standard input if left out"
    )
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
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects
    text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if name.lower().endswith(".ipynb"):
        text = _last_error(name, text)
    if not text.strip():
        raise ValueError("There is no error to explain. Give a file that holds a traceback, or pipe one in.")
    found = explanation.explain(text)
    print(found)
    return 0 if found else 1


def _last_error(name: str, notebook: str) -> str:
    try:
        errors = [
            "\n".join([*output["traceback"], f"{output['ename']}: {output['evalue']}"])
            for cell in json.loads(notebook)["cells"]
            for output in cell.get("outputs", ())
            if output["output_type"] == "error"
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} is not a readable notebook. Paste the traceback itself instead.") from error
    return errors[-1] if errors else ""
