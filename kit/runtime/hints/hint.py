"""The description of one kind of error."""

from collections.abc import Mapping
from typing import NamedTuple


class Hint(NamedTuple):
    """How to recognise one kind of error, and what to tell the user about it.

    kit/runtime/knowledge/hints/README.md describes the fields.
    """

    code: str
    pattern: str
    cause: str
    fix: str
    where: str = ""
    on: Mapping[str, str] = {}
    follows: tuple[str, ...] = ()
