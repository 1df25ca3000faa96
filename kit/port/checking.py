"""`kit port --check`: rehearse a ported file on the CPU, and report how far it got."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from nbformat import NotebookNode

import kit
from kit._signals import sigterm_as_interrupt
from kit.notebook.endings import INTERRUPTED, Failure
from kit.notebook.environment import RunOptions, run_environment
from kit.notebook.files import code_cells, read_notebook
from kit.notebook.kernel import execute
from kit.notebook.script import execute_script, read_script
from kit.notebook.terminal import echo
from kit.port import installers
from kit.port.result import Finding, Result
from kit.rehearsal import supervisor

_STEPS = 5
# Two cores split every batch, and each further core would hold another copy of the model in memory.
_CORES = "2"
_LIBRARIES = {"gpu": "torch_xla", "xla": "torch_xla", "keras": "jax"}
_ON_THE_CPU = {
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TPU_SKIP_MDS_QUERY": "1",
}
_ERROR = re.compile(r"^[\w.]*(Error|Exception|Exit|Interrupt)\b(: |$)", re.MULTILINE)
_CRASH = "Fatal Python error: "


@dataclass(frozen=True)
class Check:
    status: Literal["ran", "failed", "partial", "skipped"]
    message: str


def check(result: Result, original: Path, arguments: Sequence[str] = ()) -> tuple[Result, Check]:
    """Run the ported text in the place of `original`. A failure becomes a todo of the returned result."""
    if result.family not in _LIBRARIES:
        return result, Check(
            "skipped", "The check did not run, because this code was not ported to XLA or JAX."
        )
    is_script = original.suffix.lower() == ".py"
    options, device = _device(result.family)
    with tempfile.TemporaryDirectory(prefix="kit-") as temporary:
        ported = Path(temporary, original.name)
        # The text has been decoded, so an encoding that a script declares no longer applies.
        text = re.sub(r"\A((.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+", r"\1utf-8", result.text, count=1)
        ported.write_bytes((installers.redirected(text) if is_script else text).encode())
        notebook = read_script(ported) if is_script else read_notebook(ported)
        for each in code_cells(notebook):
            each.source = installers.redirected(each.source)
        environment = run_environment(notebook, options, {**os.environ, **_ON_THE_CPU})
        environment["PYTHONFAULTHANDLER"] = "1"  # A crash in compiled code then shows its Python line.
        log = installers.disable(environment, Path(temporary, "installers"))
        folder = Path.cwd() if is_script else original.parent
        with sigterm_as_interrupt(), supervisor.supervised(environment, folder, echo) as notes:
            if is_script:
                failure = execute_script(
                    ported, arguments, record=notebook.cells[0], environment=environment, in_place_of=original
                )
            else:
                failure = execute(notebook, environment=environment, folder=folder)
        skipped = installers.describe(log)
    if failure is INTERRUPTED:
        raise KeyboardInterrupt
    if not failure:
        verdict = _verdict(notes, device)
        return replace(result, checked=verdict.status == "ran"), Check(
            verdict.status, verdict.message + skipped
        )
    running = next((n for n, each in enumerate(notebook.cells, 1) if each.source is failure.code), 1)
    cell, line = _script_place(failure, ported) if is_script else _cell_place(failure, notebook, running)
    source = "".join(notebook.cells[(cell or 1) - 1].source.split("\n")[line - 1 : line]).strip()
    reason = _reason(failure, notes)
    if cell and cell != running:
        reason += f"\n    This line was called from cell {running}."
    finding = Finding("todo", "check", cell, line, source[:120], reason)
    stage = "after it had trained" if notes.trained else "before it had trained"
    return (
        replace(result, findings=(finding, *result.findings)),
        Check("failed", f"The check failed on {device}, {stage}:\n{finding}{skipped}"),
    )


def _device(family: str) -> tuple[RunOptions, str]:
    library = _LIBRARIES[family]
    if not find_spec(library):
        return RunOptions("cpu", max_steps=_STEPS), f"the plain CPU ({library} is not installed)"
    # torch_xla's own collectives abort on more than one CPU device.
    cores = "1" if family == "xla" else os.environ.get("CPU_NUM_DEVICES", _CORES)
    if not cores.isdecimal() or not int(cores):
        raise ValueError(f"CPU_NUM_DEVICES must be a whole number of at least 1, not {cores!r}.")
    name = f"{cores} simulated {'JAX' if library == 'jax' else 'XLA'} core{'' if cores == '1' else 's'}"
    return RunOptions(cores=int(cores), max_steps=_STEPS), name


def _verdict(notes: supervisor.Notes, device: str) -> Check:
    if notes.gave_up:
        reason = "its training loop cannot be shortened, so the code after that loop was not run"
    elif not notes.trained:
        reason = (
            "it saw no training step. Steps inside a library's own trainer are not counted. "
            "If a script needs arguments in order to train, give them after `--`"
        )
    else:
        return Check("ran", f"The check passed: it trained and ran to its end on {device}, with short loops.")
    return Check("partial", f"The check found no error on {device}, but {reason}.")


def _reason(failure: Failure, notes: supervisor.Notes) -> str:
    if _CRASH in failure.details:
        return f"{failure.summary}."
    starts = [match.start() for match in _ERROR.finditer(failure.details)]
    # A message may have several lines, so it is taken up to the next blank line.
    error = failure.details[starts[-1] :].partition("\n\n")[0][:500] if starts else ""
    parts = [(error or f"{failure.summary}. {failure.details.strip()[-300:]}").strip()]
    # Without an error, the explanation could be that of an unrelated warning.
    has_error = error or "Traceback (most recent call last)" in failure.details
    if has_error and (explanation := kit.explain(failure.details)):
        parts.append(str(explanation))
    elif notes.trained:
        parts.append(supervisor.CAVEAT)
    return "\n".join(parts).replace("\n", "\n    ")


def _script_place(failure: Failure, script: Path) -> tuple[None, int]:
    lines = re.findall(rf'File "{re.escape(str(script))}", line (\d+)', failure.details)
    # A crash lists the innermost frame first, and a traceback lists it last.
    return None, int(lines[0 if _CRASH in failure.details else -1]) if lines else 1


def _cell_place(failure: Failure, notebook: NotebookNode, running: int) -> tuple[int, int]:
    """Find the traceback's innermost line that is in a cell. An earlier cell may hold that function."""
    for line, code in reversed(re.findall(r"^-*> *(\d+) (.*)", failure.details, re.MULTILINE)):
        for number in range(running, 0, -1):
            for found in _lines_with(notebook.cells[number - 1], int(line), code.strip()):
                return number, found
    # A cell magic such as %%time numbers the lines below itself.
    timed = re.search(r"<timed \w+>:(\d+)", failure.details)
    return running, int(timed[1]) + 1 if timed else 1


def _lines_with(cell: NotebookNode, line: int, code: str) -> Iterator[int]:
    # IPython drops the blank lines at the start of a cell before it numbers the rest.
    lines = cell.source.split("\n") if cell.cell_type == "code" else []
    number = line + next((index for index, text in enumerate(lines) if text.strip()), 0)
    if code and number <= len(lines) and lines[number - 1].strip() == code:
        yield number
