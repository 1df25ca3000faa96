import io
import math
import pickle
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.display import Dashboard, pictures
from kit.display.curves import curves_figure
from kit.display.dashboard import MAX_CURVES, MAX_POINTS, PRINTED_ROWS, LiveProgress, Series
from kit.display.frontend import Throttle
from kit.display.svg import curves_svg
from kit.display.table import SHOWN_ROWS, LiveTable


def train(board, clock, steps, seconds=1.0, examples=100):
    for _ in range(steps):
        clock.now += seconds
        board.advance(examples)


def points_previewed(cell):
    panels = ElementTree.fromstring(cell.outputs[1]["text/html"])
    return [[len(re.findall("[ML]", c.get("d"))) for c in p.findall("*[@class='curve']")] for p in panels]


def test_importing_loads_no_heavy_library_and_drawing_leaves_pyplot_alone(tmp_path):
    program = """
import sys, kit.display
assert not {"matplotlib", "ipywidgets", "IPython", "numpy", "torch", "keras"} & set(sys.modules)
import matplotlib
matplotlib.use("svg")
kit.display.plot_curves({"loss": [2, 1]}, path=sys.argv[1])
assert matplotlib.get_backend() == "svg" and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "loss.png"], check=True)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_plain_lines_keep_compilation_out_of_the_speed(clock, capsys):
    with Dashboard(22, "digits", compiles=True) as board:
        train(board, clock, 2, seconds=4)
        train(board, clock, 20, seconds=0.5)
        board.log(epoch=1, loss=0.25, lr=1e-4)
    assert capsys.readouterr().out.splitlines() == [
        "[progress] digits: 0 of 22 steps, compiling…",
        "[progress] digits: 6 of 22 steps, 200 examples/s, 8.0 s left",
        "epoch 1  loss 0.2500  lr 1.00e-04",
        "digits: done after 22 steps in 18.0 s, 200 examples/s, 8.0 s for the first steps, which compile",
    ]


def test_only_progress_lines_and_decimals_depend_on_the_clock(clock, capsys):
    def run(seconds):
        with Dashboard(30, compiles=False) as board:
            for epoch in range(3):
                train(board, clock, 10, seconds)
                board.log(epoch=epoch, loss=0.5)
        text = re.sub(r"(?m)^\[progress\] .*\n", "", capsys.readouterr().out)
        return re.sub(r"\d+\.\d (s|min|h)|[\d,.]+ examples/s", "", text)

    assert run(0.001) == run(7) == run(3000)


def test_twelve_hours_of_logging_every_step_leave_a_short_log(clock, capsys):
    with Dashboard(None, compiles=False) as board:
        for step in range(4320):
            train(board, clock, 1, seconds=10)
            board.log(loss=float(step))
    lines = capsys.readouterr().out.splitlines()
    assert PRINTED_ROWS + 100 < len(lines) < PRINTED_ROWS + 200
    assert lines[-1] == "done after 4,320 steps in 12.0 h, 10 examples/s; loss 4319.00"


def test_a_resumed_run_counts_only_its_own_speed(clock, capsys):
    board = Dashboard(1000, initial_step=900, compiles=False)
    for _ in range(10):
        clock.now += 1
        board.advance(steps=5)
    assert capsys.readouterr().out == "[progress] 950 of 1,000 steps, 5.00 steps/s, 10.0 s left\n"


def test_live_bar_compiles_advances_and_leaves_static_outputs(cell, clock, capsys):
    with Dashboard(10, "digits", compiles=True) as board:
        assert "compiling…" in cell.outputs[0]["text/html"]
        train(board, clock, 5)
        assert "5 of 10 steps · 100 examples/s · 5.0 s left" in cell.outputs[0]["text/html"]
        assert 'aria-valuenow="50.0"' in cell.outputs[0]["text/html"]
        board.log(epoch=1, loss=0.5, val_loss=0.75, val_accuracy=0.25)
        assert points_previewed(cell) == [[1, 1], [1]]
        board.log(epoch=2, loss=0.25)  # Too soon to draw, so a later step does it.
        assert points_previewed(cell) == [[1, 1], [1]]
        train(board, clock, 5)
        assert points_previewed(cell) == [[2, 1], [1]]
    assert cell.curves() == [[[[1, 0.5], [2, 0.25]], [[1, 0.75]]], [[[1, 0.25]]]]
    assert [set(output) for output in cell.outputs] == [
        {"text/html", "text/plain"},
        {"image/png", "text/plain"},
    ]
    assert "done after 10 steps" in cell.of_type("text/html")[0]
    assert capsys.readouterr().out == ""


def test_an_interrupt_leaves_the_curves_and_is_not_swallowed(cell, clock):
    board = Dashboard(10)
    train(board, clock, 3)
    board.log(loss=1.0)
    with pytest.raises(KeyboardInterrupt), board:
        raise KeyboardInterrupt
    assert "stopped after 3 of 10 steps" in cell.of_type("text/html")[0]
    assert cell.curves() == [[[[3, 1.0]]]]


@pytest.mark.parametrize(("name", "value"), [("KIT_PLAIN", "1"), ("KAGGLE_KERNEL_RUN_TYPE", "Batch")])
def test_a_kernel_without_a_watcher_gets_lines_and_one_picture(cell, clock, capsys, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with Dashboard(8) as board:
        train(board, clock, 8)
        board.log(epoch=1, loss=0.5)
        assert cell.outputs == []
    assert "epoch 1  loss 0.5000\n" in capsys.readouterr().out
    assert [set(output) for output in cell.outputs] == [{"image/png", "text/plain"}]


@pytest.mark.parametrize(("picture_cost", "text_cost"), [(0.005, 0.0005), (0.5, 0.01)])
def test_redraws_stay_under_two_percent_however_slow(cell, clock, monkeypatch, picture_cost, text_cost):
    costs = []

    def costing(seconds):
        def redraw(*_):
            clock.now += seconds
            costs.append(seconds)

        return redraw

    monkeypatch.setattr(pictures.LivePicture, "_redraw", costing(picture_cost))
    board = Dashboard(None)
    monkeypatch.setattr(LiveProgress, "show", costing(text_cost))
    for _ in range(20_000):
        train(board, clock, 1, seconds=0.01)
        board.log(loss=1.0)
    assert costs.count(picture_cost) >= 4
    assert 0.01 < sum(costs) / 200 < 0.02


def test_outputs_are_replaced_ever_more_rarely_in_a_long_run(clock):
    throttle, times = Throttle(0.01, shortest_pause=0.5, slows_to=30), []
    for _ in range(12 * 3600):
        clock.now += 1
        throttle.run(lambda: times.append(clock.now))
    assert (times[1] - times[0], times[-1] - times[-2]) == (1, 30)


def test_a_million_points_take_no_more_room_than_a_thousand():
    series, sizes = Series(), []
    for step in range(1, 2**20 + 1):
        series.add(step, math.nan, 2.0 * step)
        if step in (2**10, 2**20):
            sizes.append(len(pickle.dumps(series)))
    xs, ys = series.points(by_epoch=False)
    assert sizes[1] < 1.2 * sizes[0]
    assert len(xs) == MAX_POINTS
    assert (xs[0], xs[-1]) == (1024.5, 2**20 - 1023.5)
    assert ys == [2 * x for x in xs]


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(1, 5000), st.floats(0, 1))
def test_thinning_keeps_the_order_and_never_hides_a_nan(count, where):
    series = Series()
    for step in range(count):
        series.add(step, 0, math.nan if step == int(where * (count - 1)) else 1.0)
    xs, ys = series.points(by_epoch=False)
    assert xs == sorted(set(xs))
    assert min(count, MAX_POINTS // 2) <= len(xs) <= MAX_POINTS
    assert [y for y in ys if not math.isnan(y)] == [1.0] * (len(ys) - 1)


def test_the_svg_puts_points_on_their_grid_lines_and_leaves_gaps():
    (panel,) = ElementTree.fromstring(curves_svg({"<b>$": ([1, 2, 3, 4], [4, 0, math.nan, 2])}, "epoch"))
    across = {t.text: float(t.get("x")) for t in panel.findall("text[@text-anchor='middle']")}
    down = {t.text: round(float(t.get("y")) - 4, 1) for t in panel.findall("text[@text-anchor='end']")}
    points = [f"{across[x]} {down[y]}" for x, y in ("14", "20", "42")]
    assert panel.find("*[@class='curve']").get("d") == "M{}L{}M{}".format(*points)
    assert down["4"] < down["0"]
    assert "".join(panel[0].itertext()) == "<b>$ (has NaN or inf)"


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.tuples(st.floats(), st.floats()), min_size=1, max_size=4))
def test_any_numbers_are_drawn_inside_the_panel(points):
    (panel,) = ElementTree.fromstring(curves_svg({"loss": tuple(zip(*points, strict=True))}, "step"))
    assert len(panel.findall("text")) <= 16
    assert all(
        0 < float(dot.get("cx")) < 400 and 0 < float(dot.get("cy")) < 256 for dot in panel.iter("circle")
    )


def test_a_live_figure_waits_its_turn_and_ends_up_to_date(cell, clock):
    losses = [3.0]
    picture = pictures.LivePicture(lambda: curves_figure({"loss": (range(len(losses)), losses)}, "x"), "loss")
    picture.update()
    assert cell.of_type("image/png") == []
    clock.now += 5
    picture.refresh()
    losses.append(2.0)
    picture.update()
    assert cell.curves() == [[[[0, 3]]]]
    picture.close()
    assert cell.curves() == [[[[0, 3], [1, 2]]]]
    assert len(cell.outputs) == 1


def test_a_diverged_run_still_leaves_its_picture(cell):
    with Dashboard(3) as board:
        for loss in (-1.7e308, 1.7e308, math.inf):
            board.log(loss=loss, other=math.nan)
    assert len(cell.of_type("image/png")) == 1


def test_labels_stay_text(cell):
    label = "<img src=x onerror=alert(1)> $\\bad{$"
    with Dashboard(1, label) as board:
        board.log(**{label[:20]: 1.0, "_a/$\\bad{$": math.nan, "_b/$\\bad{$": 1.0})
    (html,) = cell.of_type("text/html")
    assert "<img" not in html
    assert html.count("&lt;img src=x") == 2
    assert {"_a/$\\bad{$", "$\\bad{$ (has NaN or inf)"} <= set(cell.texts())


def test_a_narrow_log_gets_one_line_without_escapes(clock):
    out = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    Dashboard(0, "é\n\x1b[2J", out=out, compiles=False).close()
    assert out.buffer.getvalue() == b"?  [2J: done after 0 steps in 0.0 s\n"


def test_only_the_first_process_speaks(monkeypatch, clock, capsys, tmp_path):
    monkeypatch.setenv("RANK", "1")
    with Dashboard(50, compiles=True) as board:
        train(board, clock, 50)
        board.log(loss=1.0)
    board.save(tmp_path / "curves.png")
    assert capsys.readouterr().out == ""
    assert not list(tmp_path.iterdir())


def test_bad_input_is_named_and_changes_nothing(capsys):
    with pytest.raises(ValueError, match="total_steps must be 0 or more"):
        Dashboard(-1)
    with pytest.raises(TypeError, match="total_steps must be a whole number"):
        Dashboard(2.5)
    with pytest.raises(TypeError, match=r"examples must be a whole number, such as len\(batch\)"):
        Dashboard(2).advance(np.zeros(3))
    board = Dashboard(np.int64(2), compiles=False)
    with pytest.raises(TypeError, match=r"'b' must be one number, not an array of shape \(3,\)"):
        board.log(a=1.0, b=np.zeros(3))
    with pytest.raises(ValueError, match="same names"):
        board.log(**{f"loss {i}": 0.0 for i in range(MAX_CURVES + 1)})
    with pytest.raises(ValueError, match="no curves"):
        board.save("unused.png")
    board.log(epoch=np.int32(1), loss=np.array([0.5], np.float32))
    board.close()
    board.close()
    assert capsys.readouterr().out.count("done") == 1
    with pytest.raises(RuntimeError, match="closed"):
        board.advance(1)


def test_plain_table_has_one_head_and_blank_gaps(capsys):
    table = LiveTable(["epoch", "validation/loss", "lr"])
    table.add({"epoch": 1, "lr": 0.1})
    table.add({"epoch": 2, "validation/loss": 0.5, "other": 3})
    assert capsys.readouterr().out.splitlines() == [
        "epoch       validation/loss  lr",
        "1                            0.1000",
        "2           0.5000",
    ]


def test_live_table_is_one_bounded_output(cell, clock):
    table = LiveTable(["<b>", "note"])
    for row in range(1000):
        table.add({"<b>": row, "note": "<i>"})
    table.close()
    (html,) = cell.of_type("text/html")
    assert html.count("<tr>") == SHOWN_ROWS + 1
    assert "<td>999</td><td>&lt;i&gt;</td>" in html
    assert "<b>" not in html
