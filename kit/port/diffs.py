"""A unified diff whose time grows linearly. difflib's grows with the square of the length, or faster."""

from __future__ import annotations

from difflib import Match, SequenceMatcher

from kit.port.cell import LINE_END

# The rules change code where it stands, so a line's counterpart is never far from its neighbours' ones.
_WINDOW = 400


class _Matcher(SequenceMatcher[str]):
    """Match one window of lines at a time."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        old, new = self._old, self._new
        found: list[Match] = []
        i = j = 0
        while i < len(old) and j < len(new):
            window = SequenceMatcher(None, old[i : i + _WINDOW], new[j : j + _WINDOW], autojunk=False)
            blocks = [Match(i + a, j + b, size) for a, b, size in window.get_matching_blocks()[:-1]]
            if max(len(old) - i, len(new) - j) > _WINDOW:
                # Matches near the window's end may be chance, so the next window finds them again.
                blocks[1:] = [block for block in blocks[1:] if block.a < i + _WINDOW // 2]
            for block in blocks:
                if found and _end(found[-1]) == block[:2]:
                    block = found[-1]._replace(size=found.pop().size + block.size)
                found.append(block)
            i, j = _end(found[-1]) if blocks else (i + _WINDOW, j + _WINDOW)
        return [*found, Match(len(old), len(new), 0)]


def _end(block: Match) -> tuple[int, int]:
    return block.a + block.size, block.b + block.size


def _range(start: int, end: int) -> str:
    if start == end:
        return f"{start},0"
    return str(end) if end - start == 1 else f"{start + 1},{end - start}"


def unified_diff(before: str, after: str, name: str) -> str:
    if before == after:
        return ""
    old, new = (LINE_END.split(text.rstrip("\r\n")) if text else [] for text in (before, after))
    lines = [f"--- {name}", f"+++ {name} (ported)"]
    for hunk in _Matcher(old, new).get_grouped_opcodes(2):
        lines.append(f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@")
        for tag, old_start, old_end, new_start, new_end in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in old[old_start:old_end]]
            lines += ["+" + line for line in new[new_start:new_end] if tag != "equal"]
    return "\n".join(lines) + "\n"
