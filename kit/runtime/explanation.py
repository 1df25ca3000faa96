"""`kit.explain`: an error's cause and fix, or nothing at all where it is not recognised."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from html import escape

from kit.errors import KitError
from kit.runtime.hints import ERRORS, SYMPTOMS

MAX_CHARACTERS = 1_000_000

# Colour codes as terminals get them, as JSON and repr() spell them, and with the escape lost in a paste.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|\^\[|␛)\[[\d;]{0,30}[A-Za-z]|\[\d[\d;]{0,30}m")
_QUOTES = dict.fromkeys(map(ord, '"\u2018\u2019\u201c\u201d'), "'")
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_FRAME = re.compile(r'( *)File ".*", line \d+')
_NUMBERED_SOURCE = re.compile(r"(?:-*> ?| +)\d+(?: |$)")
_EXCEPTION = re.compile(r"(?:Error|Exception)\b ?[:(]|Traceback \(most recent")


@dataclass(frozen=True, repr=False)
class Explanation:
    """Falsy, with empty fields, for an error that the kit does not know."""

    code: str = ""
    cause: str = ""
    fix: str = ""

    def __bool__(self) -> bool:
        return bool(self.code)

    def __repr__(self) -> str:
        if not self:
            return "The kit does not know this error. kit.doctor() checks the runtime itself."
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
    """Give the cause and fix of an exception, a pasted traceback or a symptom such as "loss is nan"."""
    if isinstance(error, BaseException):
        tracebacks = _tracebacks(error)
    elif not isinstance(error, str):
        raise TypeError(f"Give an exception or its text, not {type(error).__name__}.")
    elif len(error) > MAX_CHARACTERS:
        raise ValueError(
            f"The text is over {MAX_CHARACTERS:,} characters. Give only the traceback at its end."
        )
    else:
        tracebacks = _CHAIN.split(error)[::-1]
    tracebacks = [_RANK.sub("", _COLOUR.sub("", text)) for text in tracebacks]
    messages = [_without_source(text) for text in tracebacks]
    # Symptoms are loose phrases, so they would be a guess at any real exception.
    is_exception = not isinstance(error, str) or any(map(_EXCEPTION.search, messages))
    for text, message in zip(tracebacks, messages, strict=True):
        for hint in ERRORS if is_exception else ERRORS + SYMPTOMS:
            if re.search(hint.pattern, message, re.IGNORECASE) and re.search(hint.where, text):
                return Explanation(hint.code, hint.cause, hint.fix)
    return Explanation()


def _tracebacks(error: BaseException | None) -> list[str]:
    """The text of an exception and of each that led to it, the last first."""
    texts: list[str] = []
    # The kit's own errors name their cause and fix already.
    while error is not None and not isinstance(error, KitError) and len(texts) < 10:
        frames = traceback.walk_tb(error.__traceback__)
        files = "".join(f'  File "{frame.f_code.co_filename}", line {number}\n' for frame, number in frames)
        message = "".join(traceback.format_exception_only(type(error), error))
        texts.append(files + message[: MAX_CHARACTERS // 10])
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return texts


def _without_source(text: str) -> str:
    """One line of text without the code that a traceback quotes, which may mention anything."""
    kept, frame_indent = [], None
    for line in text.splitlines():
        indent = len(line) - len(line.lstrip())
        if frame := _FRAME.match(line):
            frame_indent = len(frame[1])
        elif (frame_indent is None or indent <= frame_indent) and not _NUMBERED_SOURCE.match(line):
            frame_indent = None
            kept.append(line)
    return " ".join(" ".join(kept).split()).translate(_QUOTES)
