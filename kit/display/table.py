"""A table that grows by a row at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import TextIO

from kit.display import frontend
from kit.display.text import escape, number

SHOWN_ROWS = 200
_NARROWEST = 10


class LiveTable:
    """An HTML table that updates in an interactive notebook. Elsewhere, or with `out`, it prints each row."""

    def __init__(self, columns: Iterable[str], *, out: TextIO | None = None) -> None:
        self._columns = list(columns)
        self._out = out
        self._live = out is None and frontend.is_live()
        self._rows: deque[list[str]] = deque(maxlen=SHOWN_ROWS)
        self._count = 0
        self._stale = False
        self._slot = frontend.Slot()
        self._throttle = frontend.Throttle(frontend.TEXT_SHARE, shortest_pause=0.25, slows_to=30)
        if self._live:
            self._slot.show({"text/plain": ""})  # Reserve the table's place until the first row.

    def add(self, *rows: Mapping[str, object]) -> None:
        """Append rows of plain values. A missing column stays blank."""
        for row in rows:
            cells = [number(row[column]) if column in row else "" for column in self._columns]
            if self._live:
                self._rows.append(cells)
                self._stale = True
            else:
                if not self._count:
                    frontend.print_line(self._line(self._columns), self._out)
                frontend.print_line(self._line(cells), self._out)
            self._count += 1
        self.refresh()

    def refresh(self) -> None:
        """Draw pending rows if the throttle allows it."""
        if self._stale:
            self._throttle.run(self._show)

    def close(self) -> None:
        if self._stale:
            self._show()

    def _line(self, cells: list[str]) -> str:
        widths = (max(_NARROWEST, len(column)) for column in self._columns)
        return "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()

    def _show(self) -> None:
        self._stale = False
        caption = f"<caption>The last {SHOWN_ROWS} of {self._count:,} rows</caption>"
        head = "".join(f"<th>{escape(column)}</th>" for column in self._columns)
        body = "".join("<tr>" + "".join(f"<td>{escape(c)}</td>" for c in row) + "</tr>" for row in self._rows)
        html = (
            f"<table>{caption if self._count > SHOWN_ROWS else ''}"
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        )
        text = "\n".join(map(self._line, [self._columns, *self._rows]))
        self._slot.show({"text/html": html, "text/plain": text})
