"""One kind of error."""

from typing import NamedTuple


class Hint(NamedTuple):
    code: str
    pattern: str
    cause: str
    fix: str
    where: str = ""  # for a message too common to tell by: a pattern for one of the traceback's files
