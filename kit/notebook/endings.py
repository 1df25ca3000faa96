"""The ways in which a run ends early."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

import kit

# How long a program that was told to stop has to save its work.
GRACE_SECONDS = 20


@dataclass(frozen=True)
class Failure:
    """Why a run stopped early. `code` is the failing cell."""

    summary: str
    code: str = ""
    details: str = ""
    shown: bool = False  # whether the terminal has the details already
    exit_status: int = 1

    def describe(self, *, with_details: bool = True) -> str:
        parts = [f"{self.summary}."]
        if self.code:
            parts.append(textwrap.indent(self.code[:4000], "    "))
        if with_details:
            parts.append(self.details.strip())
        if self.details and (explanation := kit.explain(self.details[-100_000:])):
            parts.append(str(explanation))
        return "\n\n".join(filter(None, parts))


INTERRUPTED = Failure("Interrupted", exit_status=130)
