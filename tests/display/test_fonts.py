import io

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, image

from kit.display import fonts, pictures, plot_curves, show_images
from kit.display.text import shorten

pytestmark = pytest.mark.filterwarnings("error")
BLANK = np.full((1, 8, 8, 1), 255, np.uint8)


def write_font(path):
    """A font whose only character is 猫, drawn as a full square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "cat"])
    font.setupCharacterMap({ord("猫"): "cat"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "cat"], (1000, 0)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The machine's only folder of fonts."""
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    monkeypatch.setattr(fonts, "_has_hinted", False)
    (tmp_path / "damaged.ttf").write_text("no font")
    return tmp_path


def has_a_solid_square(figure):
    dark = image.imread(io.BytesIO(pictures.to_png(figure)))[..., 0] < 0.3
    return np.lib.stride_tricks.sliding_window_view(dark, (12, 12)).all((2, 3)).any()


def test_one_hint_without_a_font_and_the_letters_once_it_is_installed(cell, installed, capsys, caplog):
    for _ in range(2):
        show_images(BLANK, [0], class_names=["猫"], path=installed / "saved.png")
        plot_curves({"猫": [1, 2]})
    (hint,) = capsys.readouterr().out.splitlines()
    assert "猫" in hint
    assert "fonts-noto-cjk" in hint
    show_images(BLANK, [0], class_names=["猫"])
    assert not has_a_solid_square(cell.figure)

    write_font(installed / "squares.ttf")
    for options in ({"labels": [0], "class_names": ["猫"]}, {"title": "a 猫"}):
        show_images(BLANK, **options)
        assert has_a_solid_square(cell.figure)
    assert not caplog.records


def test_letters_that_the_usual_font_has_need_no_hint(cell, installed, capsys):
    show_images(BLANK, title="é × ж …\N{NO-BREAK SPACE}")
    assert capsys.readouterr().out == ""


def test_wide_characters_count_twice():
    assert [shorten(text, 7) for text in ("abcdefg", "abcdefgh", "猫猫猫", "猫猫猫猫")] == [
        "abcdefg",
        "abcdef…",
        "猫猫猫",
        "猫猫猫…",
    ]
