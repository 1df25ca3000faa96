"""What a bundle does in its first cell when Kaggle runs it in the background."""

from __future__ import annotations

import ast
import json
import os
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kit.checkpoints import status
from kit.errors import KitError
from kit.runtime import platforms

_SKIPPED = "print('This cell is skipped, because the session is out of time.')\n"
_GUARD = """\
_kit_shown = None
try:
    pass
except Exception if __import__("kit.checkpoints.status").checkpoints.status.is_over() else () as _kit_error:
    print(f"This error is ignored, because the session is out of time: {_kit_error!r}")
_kit_shown"""


def begin(accelerator: str | None = None, **session: Any) -> None:
    """`accelerator` is what the bundle was made for. The other arguments come from `kit kaggle run`."""
    if not platforms.detect_platform().batch:
        return
    if session:
        _join(**session)
    if accelerator and not status.accelerators():
        raise KitError(
            f"This notebook was bundled for a {accelerator.upper()}, but Kaggle gave this session no "
            "accelerator. Verify your phone number at https://www.kaggle.com/settings, check the notebook's "
            "accelerator setting, and run it again. To use the CPU, pass `--accelerator none` to the kit."
        )


def _join(
    id: str, previous: str | None, continues: Sequence[str], hours: float | None, settings: Mapping[str, str]
) -> None:
    """`previous` is the id of the session whose output must be attached, and `hours` is the quota left."""
    from kit.checkpoints.budget import Budget

    seconds = min(Budget().seconds_left(), Budget(hours).seconds_left())
    status.Session(id, time.time() + seconds, list(continues)).enter()
    os.environ["KIT_SETTINGS"] = json.dumps(settings)
    status.read().write()
    shell = platforms.ipython_shell()
    shell.events.register("pre_run_cell", _note_cell)
    shell.events.register("post_run_cell", _note_result)
    # The later cells would work with an unfinished model, and Kaggle might end the session before they do.
    shell.input_transformers_cleanup.append(lambda lines: [_SKIPPED] if status.is_over() else lines)
    shell.ast_transformers.append(_IgnoreLateErrors())
    files = (folder / status.FILE for folder in platforms.kaggle_inputs())
    # Unlike Path.is_file, os.path.isfile does not raise for an input that this user may not read.
    attached = [status.Status.from_json(file.read_bytes()).session for file in filter(os.path.isfile, files)]
    if previous and previous not in attached:
        raise KitError(
            "The output of the previous session is not attached, so training would start from step 0. If you "
            "saved another version of its notebook on Kaggle, restore the one that `kit kaggle run` pushed."
        )


class _IgnoreLateErrors(ast.NodeTransformer):
    """Keep the cell in which time ran out from failing, as it would if it scored unfinished folds.

    Kaggle does not attach a failed session's output, so the run could never get past that cell.
    """

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        first = [
            each for each in cell.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"
        ]
        if not (body := [each for each in cell.body if each not in first]):
            return cell
        guarded: Any = ast.parse(_GUARD)
        for node in ast.walk(guarded):
            ast.copy_location(node, body[0])
        if isinstance(last := body[-1], ast.Expr):  # IPython shows the value of a cell's last line.
            body[-1] = ast.copy_location(ast.Assign(guarded.body[0].targets, last.value), last)
        guarded.body[1].body = body
        return ast.Module([*first, *guarded.body], [])


def _note_cell(info: Any) -> None:
    """Note the cell before it runs, because a crash of the kernel leaves no chance afterwards."""
    replace(status.read(), cell=info.raw_cell[:4000], error="").write()


def _note_result(result: Any) -> None:
    error = result.error_before_exec or result.error_in_exec
    if error is None or (isinstance(error, SystemExit) and not error.code):
        replace(status.read(), cell="").write()
    else:
        # The first frame is IPython's own.
        lines = traceback.format_exception(type(error), error, getattr(error.__traceback__, "tb_next", None))
        replace(status.read(), error="".join(lines)[-20_000:]).write()
