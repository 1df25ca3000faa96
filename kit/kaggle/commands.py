"""`kit kaggle run` and `kit kaggle status`. kagglesdk loads on use, so --help always works."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kit._extras import require_extra
from kit._signals import sigterm_as_interrupt
from kit.checkpoints import lock
from kit.errors import KitError
from kit.kaggle.journal import FILE, Journal
from kit.notebook import catalog
from kit.notebook import kaggle as settings
from kit.notebook.bundle import insert_cell
from kit.notebook.commands import add_set_option, bundle_for, count_argument, path_argument, print_modules
from kit.notebook.environment import require_fields
from kit.notebook.files import read_document
from kit.notebook.metadata import ACCELERATORS

if TYPE_CHECKING:
    from kit.kaggle.api import Kaggle
    from kit.kaggle.job import Program

FOLDER = Path("runs", "kaggle")
# Only one process can use a TPU, so this comes before the notebook's own cells.
_CHECK = """\
import subprocess, sys
_doctor = [sys.executable, "-m", "kit", "doctor", "--train"]
_checked = subprocess.run(_doctor, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
print(_checked.stdout)"""
_CHECK_RESULT = """\
if _checked.returncode:
    raise RuntimeError("`kit doctor --train` found a problem. Its report is at the top of the log.")"""


def kaggle(argv: list[str]) -> int:
    given = _parser().parse_args(argv)
    require_extra("kaggle")
    return _run(given) if given.action == "run" else _status(given.folder)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kit kaggle", description="Run notebooks on Kaggle from a terminal."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    summary = "Push a notebook, follow it, and continue it in further sessions until it has finished."
    run = actions.add_parser("run", help=summary, description=summary)
    add = run.add_argument
    add("target", metavar="NOTEBOOK", help="an .ipynb file, or the name of one of the kit's notebooks")
    add("--accelerator", choices=(*ACCELERATORS, "none"), help="what to run on (default: the notebook's)")
    add("--sessions", type=count_argument, default=4, metavar="N", help="stop after N sessions (default: 4)")
    add(
        "-o",
        "--output",
        type=path_argument,
        metavar="FOLDER",
        help=f"the run's folder, after which its notebooks on Kaggle are named (default: {FOLDER}/NAME)",
    )
    add_set_option(run)
    settings.add_options(run.add_argument_group("on Kaggle"))
    summary = "Show the sessions of a run, and change nothing."
    status = actions.add_parser("status", help=summary, description=summary)
    status.add_argument(
        "folder", nargs="?", type=path_argument, metavar="FOLDER", help=f"default: every run in {FOLDER}"
    )
    return parser


def _run(given: argparse.Namespace) -> int:
    from kit.kaggle.api import Kaggle
    from kit.kaggle.job import Job

    path = catalog.locate(given.target)
    account, folder = Kaggle(), given.output or FOLDER / path.stem
    program = _program(path, given)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(folder, account)
    except KitError:
        raise KitError(f"Another `kit kaggle run` is following the run in {folder}.") from None
    try:
        journal = Journal.read(folder)
        journal.user = journal.user or account.user
        journal.name = journal.name or f"{settings.slug_of(folder.resolve().name)[:44].strip('-')}-kit"
        _require_account(journal, account)
        with sigterm_as_interrupt():
            return Job(account, journal, program).run(given.sessions)
    except KeyboardInterrupt:
        for session in Journal.read(folder).sessions:
            if not session.outcome:
                print(f"\nThe session goes on at Kaggle. To stop it, open {session.url}", file=sys.stderr)
        print("Run the same command again to pick the run up.", file=sys.stderr)
        raise
    finally:
        lock.release(account)


def _program(path: Path, given: argparse.Namespace) -> Program:
    from kit.kaggle.job import Program

    notebook, sources, fields = read_document(path), settings.given_sources(given), dict(given.set)
    require_fields(notebook, fields, path)
    if path.resolve() == catalog.NOTEBOOKS / "runtime.ipynb":
        insert_cell(notebook, 1, "code", _CHECK)
        insert_cell(notebook, len(notebook["cells"]), "code", _CHECK_RESULT)
    bundle = bundle_for(notebook, path, given.accelerator)
    print_modules(bundle)
    uses = settings.find_internet_uses(bundle.code)
    chosen = {f"{kind}_sources": names for kind, names in sources.items()}
    if (internet := settings.given_internet(given)) is None:
        internet = settings.needs_internet(uses, chosen)
    settings.print_internet_setting(uses, {**chosen, "enable_internet": internet})
    return Program(bundle, sources, internet, fields)


def _require_account(journal: Journal, account: Kaggle) -> None:
    if journal.user.lower() != account.user.lower():
        raise KitError(
            f"The run in {journal.folder} belongs to the Kaggle account {journal.user}, but these "
            f"credentials are those of {account.user}. A run stays with one account."
        )


def _status(folder: Path | None) -> int:
    from kit.kaggle.api import Kaggle

    folders = [folder] if folder else sorted(FOLDER.glob("*/"))
    journals = [Journal.read(each) for each in folders if (each / FILE).exists()]
    if not journals:
        raise FileNotFoundError(
            f"There is no run in {folder or FOLDER}. Give the folder of a `kit kaggle run`."
        )
    for journal in journals:
        print(f"{journal.folder}:")
        for session in journal.sessions:
            state = session.outcome or "its push was interrupted"
            if session.version and not session.outcome:
                _require_account(journal, account := Kaggle())
                state = f"Kaggle reports {account.status(session.notebook, session.version)[0]}"
            on = f" on {session.device}" if session.device else ""
            print(f"Session {session.number}{on}, {session.url}: {state}{session.progress()}")
        if journal.sessions and not journal.sessions[-1].outcome:
            print("Only a running `kit kaggle run` fetches the result and starts the next session.")
    return 0
