"""Numbers, times and users' labels as text."""

from __future__ import annotations

import html
import numbers
import re
import unicodedata
from collections.abc import Mapping

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(text: object) -> str:
    """Without line breaks and terminal escapes."""
    return _CONTROL.sub(" ", str(text))


def escape(text: object, *, element: str = "span") -> str:
    """Safe in HTML. Each dollar sign gets its own element, or MathJax would typeset between two."""
    return html.escape(one_line(text)).replace("$", f"<{element}>$</{element}>")


def width(text: str) -> int:
    """In Latin letters, two of which fit in a Japanese or Chinese character."""
    return len(text) + sum(unicodedata.east_asian_width(each) in "WF" for each in text)


def shorten(text: object, length: int) -> str:
    line = one_line(text)
    if width(line) <= length:
        return line
    line = line[: length - 1]
    while width(line) >= length:
        line = line[:-1]
    return line + "…"


def number(value: object) -> str:
    """Whole numbers in full; others to about four digits, always with a point."""
    if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
        return one_line(value)
    size = abs(float(value))
    if size and not 1e-3 <= size < 1e6:
        return f"{value:.2e}"
    return f"{value:.4f}" if size < 10 else f"{value:.2f}"


def named_numbers(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    """In one unit and with a point, so that tools which mask decimals mask all of it."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
