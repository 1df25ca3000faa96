import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit._relay import Relay, keep


def relayed(chunks, ends):
    shown = []
    relay = Relay(shown.append, ends)
    reader, writer = os.pipe()
    with io.FileIO(writer, "w") as pipe:
        for chunk in chunks:
            pipe.write(chunk)
            assert relay.copy_some(reader)
    relay.copy(io.FileIO(reader))
    return shown, relay.tail()


def on_screen(text):
    return [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]


@settings(derandomize=True, deadline=None)
@given(st.text("aé\r\n", max_size=30), st.integers(1, 5), st.sampled_from(["", "\n", "\r\n"]))
def test_however_it_is_cut_the_screen_ends_the_same(text, size, ends):
    data = text.encode()
    shown, tail = relayed([data[i : i + size] for i in range(0, len(data), size)], ends)
    assert on_screen("".join(shown)) == on_screen(tail) == on_screen(text)
    assert "\r" not in ends or "".join(shown) == text


@pytest.mark.parametrize("form", ["\r{}%", "{}%\r"])
def test_only_the_last_state_of_a_progress_bar_is_held(form):
    states, pieces = [form.format(n) for n in range(2000)], ["before\n"]
    for state in states:
        keep(pieces, state)
    assert [piece.strip("\r") for piece in pieces] == ["before\n", "1999%"]
    shown, _ = relayed(map(str.encode, states), "\n")
    assert [text.strip("\r") for text in shown] == ["1999%"]


def test_a_line_without_an_end_is_not_held_for_ever():
    shown, _ = relayed([b"." * 4000] * 100, "\n")
    assert sum(map(len, shown)) == 400_000
    assert max(map(len, shown)) < 70_000
