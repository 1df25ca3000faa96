import json
import pickle
from pathlib import Path

import pytest

from kit.display import remembered, settings_form
from kit.display import settings as module


def line(cell):
    return cell.outputs[-1]["text/plain"]


def restart():
    module._changed.clear()


def test_without_a_front_end_the_defaults_apply(capsys):
    assert vars(settings_form(epochs=3, backend=["jax", "tensorflow"])) == {"epochs": 3, "backend": "jax"}
    assert capsys.readouterr().out == "Settings: epochs=3, backend='jax'\n"
    assert list(vars(settings_form())) == ["accelerator", "epochs", "batch_size", "precision"]


def test_a_change_survives_a_rerun_until_the_code_changes_the_default(cell):
    settings = settings_form(accelerator="auto", epochs=3)
    cell.widgets("IntText")[0].value = 7
    cell.widgets("Dropdown")[0].value = "cpu"
    assert vars(settings) == {"accelerator": "cpu", "epochs": 7}
    assert cell.outputs[-1] == {"text/plain": "Settings: accelerator='cpu', epochs=7"}
    assert settings_form(epochs=3).epochs == 7
    assert settings_form(epochs=4).epochs == 4


def test_impossible_settings_are_refused(cell):
    settings = settings_form(batch_size=64)
    cell.widgets("IntText")[0].value = 0
    assert settings.batch_size == 64
    assert "batch_size must be above 0, not 0. It stays 64." in cell.widgets("HTML")[-1].value
    with pytest.raises(ValueError, match="epochs must be above 0"):
        settings_form(epochs=0)
    with pytest.raises(ValueError, match="no choices"):
        settings_form(model=[])
    with pytest.raises(TypeError, match="not NoneType"):
        settings_form(model=None)


def test_a_positive_number_cannot_be_made_negative(cell):
    settings = settings_form(noise=0.4, offset=0.0)
    noise, offset = cell.widgets("FloatText")
    offset.value = noise.value = -1
    assert vars(settings) == {"noise": 0.4, "offset": -1}
    assert "noise must be 0 or more, not -1.0. It stays 0.4." in cell.widgets("HTML")[-1].value


def test_a_change_that_arrives_after_the_form_was_made_again_reaches_the_new_form(cell):
    settings_form(epochs=3)
    (replaced,) = cell.widgets("IntText")
    settings = settings_form(epochs=3)
    replaced.value = 7
    assert (cell.widgets("IntText")[-1].value, settings.epochs) == (7, 7)


def test_the_line_shows_what_the_code_has_read(cell):
    settings = settings_form(epochs=3, rate=0.5)
    assert (settings.epochs, settings.rate) == (3, 0.5)
    cell.widgets("IntText")[0].value, cell.widgets("FloatText")[0].value = 7, 0.25
    str(settings)
    assert (
        line(cell)
        == "Settings: epochs=3, rate=0.5\nChanged in the form, and not used yet: epochs=7, rate=0.25"
    )
    assert settings.epochs == 7
    assert line(cell) == "Settings: epochs=7, rate=0.5\nChanged in the form, and not used yet: rate=0.25"
    cell.widgets("FloatText")[0].value = 0.5
    assert line(cell) == "Settings: epochs=7, rate=0.5"


def test_a_copy_for_a_worker_counts_as_a_use(cell):
    settings = settings_form(epochs=3)
    cell.widgets("IntText")[0].value = 7
    assert vars(pickle.loads(pickle.dumps(settings))) == {"epochs": 7}
    assert line(cell) == "Settings: epochs=7"


def test_a_change_survives_a_restart_in_its_own_notebook_only(cell, monkeypatch):
    defaults = {"epochs": 3, "size": ["auto", 32], "flip": False, "data": "mnist"}
    monkeypatch.setenv("JPY_SESSION_NAME", "/a/one.ipynb")
    settings_form(**defaults)
    changed = {"epochs": 7, "size": 32, "flip": True, "data": "花/"}
    for kind, value in zip(("IntText", "Dropdown", "Checkbox", "Text"), changed.values(), strict=True):
        cell.widgets(kind)[0].value = value
    restart()
    assert vars(settings_form(**defaults)) == changed
    assert "<code>epochs=7, size=32, flip=True" in cell.widgets("HTML")[-1].value
    assert settings_form(**defaults | {"epochs": 4}).epochs == 4
    monkeypatch.setenv("JPY_SESSION_NAME", "/a/other.ipynb")
    assert settings_form(**defaults).epochs == 3
    monkeypatch.setenv("JPY_SESSION_NAME", "/a/one.ipynb")
    monkeypatch.setenv("KIT_PLAIN", "1")
    assert settings_form(**defaults).epochs == 3


@pytest.mark.parametrize(
    ("stored", "epochs"),
    [
        ('{"version": 1, "notebooks": {"epochs": {"epochs=3": "7"}}}', 7),
        ('{"version": 1, "notebooks": {"epochs": {"epochs=3": "0"}}}', 3),
        ('{"version": 2, "notebooks": {"epochs": {"epochs=3": "7"}}}', 3),
        ('{"version": 1, "notebooks": {"epochs": 5}}', 3),
        ('{"vers', 3),
    ],
)
def test_the_file_of_changes_is_read_if_it_is_sound(cell, stored, epochs):
    Path(remembered.FILE).write_text(stored)
    assert settings_form(epochs=3).epochs == epochs


def test_where_nothing_can_be_written_the_form_says_how_to_keep_a_change(cell):
    Path(remembered.FILE).mkdir()
    settings = settings_form(epochs=3)
    cell.widgets("IntText")[0].value = 7
    assert settings.epochs == 7
    assert "To keep it over a restart, write <code>epochs=7</code>" in cell.widgets("HTML")[-1].value


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"epochs": "1.5"}, "epochs must be a whole number"),
        ({"epochs": "0"}, "above 0"),
        ({"size": "33"}, "one of auto, 32"),
    ],
)
def test_values_from_the_command_line_are_checked(monkeypatch, asked, message):
    monkeypatch.setenv("KIT_SETTINGS", json.dumps(asked))
    with pytest.raises(ValueError, match=message):
        settings_form(epochs=3, size=["auto", 32])
