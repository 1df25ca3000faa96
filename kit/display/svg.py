"""Draw curves as inline SVG for the live dashboard.

matplotlib takes a tenth of a second per figure, so within the 2% of the run that drawing may take, it could
redraw only every eight seconds. The SVG takes about a millisecond. The final figure is drawn by matplotlib.
"""

from __future__ import annotations

from collections.abc import Sequence

from kit.display.curves import (
    COLOURS,
    MAX_PANELS,
    MOST_MARKERS,
    Curves,
    is_drawable,
    panel_heading,
    split_into_panels,
)
from kit.display.text import escape, shorten

_WIDTH, _HEIGHT = 400, 256
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 384, 30, 212
_GRID = 'stroke="gray" stroke-opacity="0.2"'


class _Scale:
    """Maps values to pixels, with a margin, and finds round numbers for the ticks."""

    def __init__(self, values: Sequence[float], start: int, end: int, *, whole: bool = False) -> None:
        from matplotlib.ticker import MaxNLocator

        low, high = min(values, default=0.0), max(values, default=1.0)
        margin = max((high - low) * 0.05, abs(high) * 1e-5) if high - low > 1e-30 else abs(high) * 0.05 + 1e-9
        low, high = low - margin, high + margin
        self._low, self._span = low, high - low
        self._start, self._length = start, end - start
        ticks = MaxNLocator(6, steps=(1, 2, 5, 10), integer=whole, min_n_ticks=1).tick_values(low, high)
        self.ticks = [float(tick) for tick in ticks if low <= tick <= high]

    def __call__(self, value: float) -> float:
        return round(self._start + (value - self._low) / self._span * self._length, 1)


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text, element="tspan")}</text>'


def _panel(metric: str, curves: Curves, x_label: str) -> str:
    drawn = [point for curve in curves.values() for point in zip(*curve, strict=True) if is_drawable(*point)]
    xs, ys = [x for x, _ in drawn], [y for _, y in drawn]
    to_x = _Scale(xs, _LEFT, _RIGHT, whole=all(x % 1 == 0 for x in xs))
    to_y = _Scale(ys, _BOTTOM, _TOP)
    parts = [
        _text(_LEFT, _TOP - 9, panel_heading(metric, curves), 'font-size="13"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, x_label, 'text-anchor="middle" font-size="12"'),
    ]
    for tick in to_x.ticks:
        parts.append(f'<path d="M{to_x(tick)} {_TOP}V{_BOTTOM}" {_GRID}/>')
        parts.append(_text(to_x(tick), _BOTTOM + 16, f"{tick:,.10g}", 'text-anchor="middle"'))
    for tick in to_y.ticks:
        parts.append(f'<path d="M{_LEFT} {to_y(tick)}H{_RIGHT}" {_GRID}/>')
        parts.append(_text(_LEFT - 6, to_y(tick) + 4, f"{tick:.6g}", 'text-anchor="end"'))
    for index, (name, curve) in enumerate(curves.items()):
        colour = COLOURS[index % len(COLOURS)]
        parts.append(_line(curve, to_x, to_y, colour))
        if len(curves) > 1:  # Put the legend in the corner that the curves move away from.
            row = (
                _BOTTOM + 6 - 16 * (len(curves) - index) if ys and ys[-1] > ys[0] else _TOP + 16 * (index + 1)
            )
            style = f'text-anchor="end" font-weight="bold" fill="{colour}"'
            parts.append(_text(_RIGHT - 6, row, shorten(name, 32), style))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return f'<svg role="img" {size} font-size="11" fill="currentColor">{"".join(parts)}</svg>'


def _line(curve: tuple[Sequence[float], Sequence[float]], to_x: _Scale, to_y: _Scale, colour: str) -> str:
    path, dots, pen = [], [], "M"
    for x, y in zip(*curve, strict=True):
        if not is_drawable(x, y):
            pen = "M"  # This leaves a gap in the line.
            continue
        path.append(f"{pen}{to_x(x)} {to_y(y)}")
        pen = "L"
        if len(curve[0]) <= MOST_MARKERS:
            dots.append(f'<circle cx="{to_x(x)}" cy="{to_y(y)}" r="2.8" fill="{colour}"/>')
    style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round"'
    return f'<path class="curve" d="{"".join(path)}" {style}/>{"".join(dots)}'


def curves_svg(curves: Curves, x_label: str) -> str:
    panels = list(split_into_panels(curves).items())[:MAX_PANELS]
    return f'<div style="display:flex;flex-wrap:wrap">{"".join(_panel(*p, x_label) for p in panels)}</div>'
