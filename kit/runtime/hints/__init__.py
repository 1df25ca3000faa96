"""Read the hints in kit/runtime/knowledge/hints, and fit their advice to the platform and the hardware."""

from __future__ import annotations

import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kit.runtime.hints.hint import Hint
from kit.runtime.platforms import detect_platform
from kit.runtime.tpu import find_tpu

FOLDER = Path(__file__).parents[1] / "knowledge" / "hints"
# The first hint that matches wins, so the files with broad patterns come last.
ERROR_FILES = (
    *("tpu", "memory", "sessions", "hugging_face", "storage", "installs", "cuda", "processes", "keras"),
    *("library_changes", "torch_checkpoints", "torch", "data", "shapes", "crashes", "lookups"),
)
# Kaggle comes first because its images contain Colab's packages.
_PATHS = {
    "kaggle": r"(?<![\w.])/kaggle/(working|input|lib)\b",
    "colab": r"(?<![\w./-])/content/|google/colab/|localhost:8080/#|colab\.googleusercontent\.com",
}


class Hints(NamedTuple):
    errors: tuple[Hint, ...]
    warnings: tuple[Hint, ...]
    symptoms: tuple[Hint, ...]


class Place(NamedTuple):
    platform: str
    hardware: str


@cache
def load_hints() -> Hints:
    from kit.runtime.hints import old_names  # Importing it builds the hints for the removed names.

    return Hints(
        errors=(*old_names.ERRORS, *_hints_in(*ERROR_FILES)),
        warnings=_hints_in("warnings"),
        symptoms=(*_hints_in("symptoms"), *old_names.MENTIONS),
    )


@cache
def read_table(name: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / f"{name}.toml").read_text("utf-8"))


def _hints_in(*files: str) -> tuple[Hint, ...]:
    return tuple(_as_hint(entry) for file in files for entry in read_table(file)["hint"])


def _as_hint(entry: dict[str, Any]) -> Hint:
    return Hint(
        entry["code"],
        _all_words(entry["words"]) if "words" in entry else _unwrap(entry["pattern"], ""),
        _unwrap(entry["cause"]),
        _unwrap(entry["fix"]),
        where=_unwrap(entry.get("where", ""), ""),
        on={key: _unwrap(sentence) for key, sentence in entry.get("on", {}).items()},
        follows=tuple(entry.get("follows", ())),
    )


def _unwrap(text: str, separator: str = " ") -> str:
    return re.sub(r"\n *", separator, text)


def _all_words(words: list[str]) -> str:
    """Match a short description that has all of these words, in any order."""
    return "^(?=.{0,400}$)" + "".join(rf"(?=.*\b(?:{word}))" for word in words)


def find_place(log: str) -> Place:
    """Describe this machine, unless it is a local one and the log's paths show Colab or Kaggle."""
    platform = detect_platform().name
    if platform == "local":
        for name, paths in _PATHS.items():
            if re.search(paths, log):
                # The other machine's hardware is unknown, and the advice for "cpu" assumes none.
                return Place(name, "cpu")
    return Place(platform, "tpu" if find_tpu() else "gpu" if os.access("/dev/nvidiactl", os.F_OK) else "cpu")


def fix_for(hint: Hint, place: Place) -> str:
    fix = " ".join([hint.fix, *(hint.on[key] for key in place if key in hint.on)])
    for name, phrases in read_table("placeholders").items():
        if place.platform in phrases:
            fix = fix.replace(f"{{{name}}}", phrases[place.platform])
    return fix
