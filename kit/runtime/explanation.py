"""`kit.explain`: give the cause and the fix of a known error, and no answer for any other."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from html import escape
from typing import Any

from kit.errors import KitError
from kit.runtime.hints import find_place, fix_for, load_hints
from kit.runtime.hints.hint import Hint
from kit.runtime.logs import Failure, Log, one_line, read_log
from kit.runtime.platforms import ipython_shell

MAX_CHARACTERS = 5_000_000  # how much of the end of a text is read
_MAX_CHAIN = 12
_NEARBY_LINES = 150

# These errors only report that another process or an import failed. The reason is printed above them.
_REPORTS_ANOTHER = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessExitedException|BrokenProcessPool|PapermillExecutionError"
    r"|terminated with (exit code|signal SIG(ABRT|TERM))|Could not import module|Failed to import \w"
    r"|SystemExit|(closed|reset) by peer|ncclRemoteError|DatasetGenerationError|terminate called"
    r"|Fatal Python error: Aborted|SignalException|BrokenPipeError|raised unreported exception"
    r"|Pin memory thread exited"
)
# These are the hints for such errors.
_VAGUE_CODES = ("worker-died", "import-failed", "nccl-failed", "pin-memory", "native-crash")
# The kit's own errors name their fix, except the one that passes on a worker's exception.
_KIT_ERROR = re.compile(r"KitError: (?!Process \d+ failed with)")
# An error of these classes is a new bug, even if it was raised while another error was being handled.
_NEW_BUG = re.compile(r"\s*(Name|UnboundLocal|Type|Attribute|Key|Index|ZeroDivision)Error|KeyboardInterrupt")
# Code often falls back on something else when a file or a module is missing. The missing thing is the cause
# of a later error only if that error is also about finding or loading something.
_FALLBACK_CODES = ("file-missing", "module-missing", "library-name")
_ABOUT_LOADING = re.compile(r"import|install|load|open|find|found|missing|exist|require", re.IGNORECASE)
# IPython can fail while it prints a traceback, for example when the current folder is on a lost Drive.
_WHILE_PRINTING = re.compile(r"_render_traceback_|IPython/core/ultratb\.py")


@dataclass(frozen=True, repr=False)
class Explanation:
    """The cause and the fix of an error, as `kit.explain` returns them.

    An explanation is false, and its fields are empty, when the kit does not know the error. It prints as
    two lines of text, and a notebook displays it as a highlighted note.

    Attributes:
        code: A short name for the kind of error, such as `"device-memory"`. Codes stay the same between
            releases, so scripts can compare them.
        cause: Why the error happens. The wording can change between releases.
        fix: What to do about the error, written for the platform and the hardware in use.

    Example:
        >>> import kit
        >>> explanation = kit.explain("TypeError: Got unsupported ScalarType BFloat16")
        >>> explanation.code
        'bf16-to-numpy'
        >>> print(explanation)
        Cause: NumPy has no bfloat16 type, and autocast often returns bfloat16 tensors.
        Fix: Convert the tensor first: `tensor.float().cpu().numpy()`.
    """

    code: str = ""
    cause: str = ""
    fix: str = ""

    def __bool__(self) -> bool:
        return bool(self.code)

    def __repr__(self) -> str:
        if not self:
            return "The kit does not know this error. Run kit.doctor() to check the machine and its packages."
        return f"Cause: {self.cause}\nFix: {self.fix}"

    def _repr_html_(self) -> str:
        body = (
            f"<b>Cause:</b> {_html(self.cause)}<br><b>Fix:</b> {_html(self.fix)}"
            if self
            else _html(repr(self))
        )
        return f'<div style="border-left:4px solid #4285f4;padding:4px 10px">{body}</div>'


def _html(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def explain(error: BaseException | str) -> Explanation:
    """Give the cause and the fix of an exception, a traceback, a log or a described symptom.

    In a log, the final error is explained. Earlier errors count only when they led to the final one, and
    warnings count only when there is no error. The fix is written for the platform (Colab, Kaggle or a local
    machine) and its hardware. This function imports no framework and does not use the network.

    Args:
        error: An exception, or a text. The text can be a message, a traceback, a whole log or a short
            description such as `"loss is nan"`. Only its last five million characters are read.

    Returns:
        An `Explanation`. It is false if the kit does not know the error. The kit's own `KitError` gets no
        explanation, because its message already names the cause and the fix.

    Raises:
        TypeError: If `error` is neither an exception nor a string.

    Example:
        >>> import kit
        >>> try:
        ...     {}["COLAB_TPU_ADDR"]
        ... except KeyError as error:
        ...     print(kit.explain(error).code)
        colab-tpu-addr
        >>> kit.explain("IndexError: Target 10 is out of bounds.").cause
        "A label is outside the range of the model's classes, which is 0 to the number of outputs minus 1."
        >>> bool(kit.explain("ZeroDivisionError: division by zero"))
        False
    """
    if not isinstance(error, BaseException | str):
        raise TypeError(f"Give an exception or its text, not {type(error).__name__}.")
    text = (error if isinstance(error, str) else _as_text(error))[-MAX_CHARACTERS:]
    log = read_log(text)
    hint = _explain_failures(log.failures[-_MAX_CHAIN:], log) if log.failures else _explain_other_text(log)
    if hint is None:
        return Explanation()
    if hint.follows:
        earlier = (other for other in load_hints().errors if other.code in hint.follows)
        hint = _first_match(earlier, log.lines[-_NEARBY_LINES:]) or hint
    return Explanation(hint.code, hint.cause, fix_for(hint, find_place(text)))


def explain_failed_cells() -> None:
    """Show an explanation under each failed cell's traceback, without changing the traceback."""
    # IPython allows only one custom exception handler, and Colab installs its own, so this uses an event.
    shell = ipython_shell()
    if shell is not None and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    # What failed the cell, such as a lost Drive, can also keep the hints from being read. A second traceback
    # would then hide the user's own.
    with suppress(OSError, ImportError):
        if isinstance(error, Exception) and (found := explain(error)):
            ipython_shell().display_pub.publish({"text/plain": str(found), "text/html": found._repr_html_()})


def _explain_failures(failures: list[Failure], log: Log) -> Hint | None:
    *earlier, last = failures
    if _KIT_ERROR.search(last.lines[0]):
        return None
    if earlier and last.is_chained and _WHILE_PRINTING.search(one_line([*last.traceback, last.lines[0]])):
        return _explain_failures(earlier, log)
    errors = load_hints().errors
    hint = _first_match(errors, last.message, last.traceback)
    if hint and hint.code not in _VAGUE_CODES:
        return hint
    if _REPORTS_ANOTHER.search(last.lines[0]):
        if not earlier:
            return _first_match(errors, log.plain_lines[-_NEARBY_LINES:]) or hint
        if len(earlier[-1].lines) < _NEARBY_LINES:
            return _explain_failures(earlier, log) or hint
    if earlier and hint is None and last.is_chained and not _NEW_BUG.match(last.lines[0]):
        hint = _explain_failures(earlier, log)
        if hint and hint.code in _FALLBACK_CODES and not _ABOUT_LOADING.search(last.lines[0]):
            return None
    return hint


def _explain_other_text(log: Log) -> Hint | None:
    hints = load_hints()
    others = hints.warnings
    if log.lines != log.plain_lines:
        others += hints.errors  # A warning can quote an error.
    # Symptoms are loose phrases, so they would be a guess at the meaning of a traceback.
    if not log.has_traceback:
        others += hints.symptoms
    return _first_match(hints.errors, log.plain_lines, log.lines) or _first_match(others, log.lines)


def _first_match(hints: Iterable[Hint], lines: list[str], frames: Iterable[str] = ()) -> Hint | None:
    # A narrow terminal breaks lines in the middle of words, so the lines are also joined without spaces.
    messages = {one_line(lines), one_line(lines, "")}
    context = one_line([*frames, *lines])
    for hint in hints:
        if any(map(_compiled(hint.pattern).search, messages)) and re.search(hint.where, context):
            return hint
    return None


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # The hints would take up most of the `re` module's own cache.
    return re.compile(pattern, re.IGNORECASE)


def _as_text(error: BaseException | None) -> str:
    """Format an exception and those that led to it, without reading any source file."""
    texts: list[str] = []
    while error is not None and not isinstance(error, KitError) and len(texts) < _MAX_CHAIN:
        frames = "".join(
            f'  File "{frame.f_code.co_filename}", line {number}, in {frame.f_code.co_name}\n'
            for frame, number in traceback.walk_tb(error.__traceback__)
        )
        message = "".join(traceback.format_exception_only(type(error), error))
        texts.append(f"Traceback (most recent call last):\n{frames}{message}")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "The above exception was the direct cause of the following exception:\n".join(reversed(texts))
