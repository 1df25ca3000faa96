"""Compare two descriptions.

A description is a JSON value: a number, a string or None for such a value, and a dict for everything else.
Keys that start with ".", "[" or " " lead to the parts of the value. The other keys are the constants below.

Only what both sides describe is compared, so a newer kit or library may describe more than an older one did.
Whatever a user can add or remove, such as a layer or a key, is therefore also listed in `KIND` or `CONTENT`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

from kit.checkpoints.identity.hashing import ROUNDING

Tree: TypeAlias = Any

KIND = "kind"  # What the value is, in words.
ROWS = "rows"
CONTENT, PROJECTIONS = "content", "projections"  # See `hash_array`.
CODE = "code"  # Without the source it is followed by the Python version, and holds a digest of the bytecode.
PATH, FILES = "path", "files"  # The last part of a path, and the `hash_files` entry of each file under it.
UNKNOWN = "unknown"  # Why the value, or something about it, cannot be compared.


class Difference(NamedTuple):
    """`root` is the name of the described thing, and `rows` the length of each enclosing dataset or array."""

    root: str
    place: str
    text: str
    was: Tree = None
    now: Tree = None
    rows: tuple[tuple[int, int], ...] = ()
    is_rounding: bool = False

    def __str__(self) -> str:
        return f"{_named(self.root, self.place)} {self.text}"


def _named(root: str, place: str) -> str:
    return f"{root}'s {place[1:]}" if place.startswith(".") else root + place


def _parts(tree: Tree) -> list[str]:
    return [key for key in tree if key[:1] in ".[ "] if isinstance(tree, dict) else []


def differences(saved: Mapping[str, Tree], mine: Mapping[str, Tree]) -> list[Difference]:
    return [
        each for name in mine if name in saved for each in _compare(saved[name], mine[name], name, "", ())
    ]


def _compare(
    was: Tree, now: Tree, root: str, place: str, rows: tuple[tuple[int, int], ...]
) -> Iterator[Difference]:
    if was == now or any(isinstance(tree, dict) and tree.keys() == {UNKNOWN} for tree in (was, now)):
        return
    are_dicts = isinstance(was, dict) and isinstance(now, dict)
    if are_dicts and ROWS in was and ROWS in now:
        rows = (*rows, (was[ROWS], now[ROWS]))
    if text := _change(was, now) if are_dicts else _change_of_value(was, now):
        yield Difference(root, place, text, was, now, rows, is_rounding=text is _ROUNDED)
    elif are_dicts:
        for key in _parts(now):
            if key in was:
                yield from _compare(was[key], now[key], root, place + key, rows)


_ROUNDED = "differs only by rounding"


def _change_of_value(was: Tree, now: Tree) -> str:
    are_floats = isinstance(was, float) and isinstance(now, float)
    if are_floats and (math.isclose(was, now, rel_tol=1e-6) or (math.isnan(was) and math.isnan(now))):
        return ""
    # A relative path is known to be one only once it exists.
    for text, path in ((was, now), (now, was)):
        if isinstance(text, str) and isinstance(path, dict) and path.get(PATH) == PurePath(text).name:
            return ""
    return f"was {_words(was)} and is now {_words(now)}"


def _words(tree: Tree) -> str:
    return str(tree.get(PATH, tree.get(KIND, "something else")) if isinstance(tree, dict) else tree)


def _change(was: dict[str, Tree], now: dict[str, Tree]) -> str:
    differing = [key for key in now if key in was and was[key] != now[key]]
    if was.get(FILES) and now.get(FILES):
        return _change_of_files(was[FILES], now[FILES])
    if ROWS in differing:
        return f"had {was[ROWS]} rows and now has {now[ROWS]}"
    if KIND in differing or PATH in differing:
        return f"was {_words(was)} and is now {_words(now)}"
    if any(key.startswith(CODE) for key in differing):
        return "has other code"
    if CONTENT not in differing:
        return ""
    before, after = was.get(PROJECTIONS, ()), now.get(PROJECTIONS, ())
    if 0 < len(before) == len(after) and all(
        abs(a - b) <= ROUNDING for a, b in zip(before, after, strict=True)
    ):
        return _ROUNDED
    return "has other contents"


def _change_of_files(was: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Files that only one side has do not count. A dataset that uses them has another list or length."""
    if not (shared := sorted(was.keys() & now.keys())):
        return "has other files"
    for name in shared:
        if not (was[name].startswith(now[name]) or now[name].startswith(was[name])):
            return f"has another file {name}" if name else "has other contents"
    return ""


def steady_part(first: Tree, second: Tree) -> Tree:
    """Return `first`, with whatever differs in `second` marked as unknown."""
    if not differences({"": first}, {"": second}):
        return first
    if isinstance(first, dict) and isinstance(second, dict) and not _change(first, second):
        return first | {key: steady_part(first[key], second[key]) for key in _parts(first) if key in second}
    return {UNKNOWN: "it changes during training"}


def without_drift(now: Tree, before: Tree, after: Tree) -> Tree:
    """Undo in `now` what training changed from `before` to `after`, and keep what was edited since."""
    if now == after:
        return before
    if not all(isinstance(tree, dict) for tree in (now, before, after)):
        return now
    return now | {
        key: without_drift(now[key], before[key], after[key])
        for key in now.keys() & before.keys() & after.keys()
    }


def without_arrays(tree: Tree) -> Tree:
    if isinstance(tree, dict) and str(tree.get(KIND)).startswith("an array"):
        return {UNKNOWN: "an array in a callback"}
    return tree | {key: without_arrays(tree[key]) for key in _parts(tree)} if _parts(tree) else tree


def unknowns(identity: Mapping[str, Tree]) -> list[str]:
    """Name what cannot be compared. Something that several parts of a run refer to is named once."""
    found: dict[tuple[str, str], str] = {}

    def visit(tree: Tree, root: str, place: str, last: str) -> None:
        if isinstance(tree, dict) and tree.get(UNKNOWN):
            found.setdefault((last, tree[UNKNOWN]), f"{_named(root, place)} ({tree[UNKNOWN]})")
        for key in _parts(tree):
            visit(tree[key], root, place + key, key)

    for root, tree in identity.items():
        visit(tree, root, "", root)
    return list(found.values())
