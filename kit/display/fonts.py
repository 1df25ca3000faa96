"""Find fonts for characters that matplotlib's default font lacks, such as in Japanese class names."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from kit.display import frontend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HINT = (
    "No installed font has {}, so pictures show boxes in their place. For Japanese, Chinese or Korean, run "
    "`!apt-get install -y fonts-noto-cjk` and then this cell again."
)
_PLAIN_LOOKING = re.compile("sans|gothic|hei", re.IGNORECASE)
_has_hinted = False


@functools.cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # The font file is damaged or has been removed.
        font = FT2Font(path)
        # Colour emoji fonts are bitmaps, which matplotlib rejects. See `ttfFontProperty` in
        # https://github.com/matplotlib/matplotlib/blob/v3.11.2/lib/matplotlib/font_manager.py
        if font.scalable:
            return frozenset(font.get_charmap())
    return frozenset()


def _fonts_for(missing: set[int]) -> tuple[list[Any], set[int]]:
    """Return a few installed fonts that cover these characters, and the characters that no font has."""
    from matplotlib import font_manager, ft2font

    # Search the system, because matplotlib's cached font list lacks fonts that were installed later. See
    # https://github.com/matplotlib/matplotlib/issues/13810
    paths = [path for path in sorted(font_manager.findSystemFonts()) if missing & _characters(path)]
    usable = []
    for path in paths:
        with suppress(NotImplementedError):
            usable.append((font_manager.ttfFontProperty(ft2font.FT2Font(path)), _characters(path)))
    # The LastResort font of macOS has only a placeholder for every character.
    usable = [pair for pair in usable if "lastresort" not in pair[0].name.lower().replace(" ", "")]
    usable.sort(key=lambda pair: (pair[0].weight != 400, not _PLAIN_LOOKING.search(pair[0].name)))
    chosen = []
    while any(missing & has for _, has in usable):
        font, has = max(usable, key=lambda pair: len(missing & pair[1]))
        if all(font.fname != known.fname for known in font_manager.fontManager.ttflist):
            font_manager.fontManager.addfont(font.fname)
        chosen.append(font)
        missing = missing - has
    return chosen, missing


@contextmanager
def fallback_fonts(figure: Figure) -> Iterator[None]:
    """Give the figure's texts fallback fonts. Draw the figure inside this block.

    If no font has a character, one hint is printed instead of matplotlib's warning for each character.
    """
    from matplotlib.font_manager import findfont
    from matplotlib.text import Text

    lacking = {}
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            has = _characters(str(findfont(text.get_fontproperties())))
            if missing := {ord(each) for each in text.get_text() if each.isprintable()} - has:
                lacking[text] = missing
    if not lacking:
        yield
        return
    fonts, left = _fonts_for(set().union(*lacking.values()))
    for text in lacking if fonts else ():
        # Most fallback fonts have only one weight, and matplotlib warns if it is asked for another.
        text.set(fontfamily=[*text.get_fontfamily(), *(font.name for font in fonts)], fontweight="normal")
    if left:
        _hint_once(left)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        yield


def _hint_once(missing: set[int]) -> None:
    global _has_hinted
    if not _has_hinted:
        _has_hinted = True
        frontend.print_line(_HINT.format(" ".join(map(chr, sorted(missing)[:5]))))
