"""The form of the TOML tables. `library_cases` compares their contents with the installed libraries."""

import re
import tomllib
from pathlib import Path

import kit
from kit.runtime.removed import load_arguments, load_removed

KIT = Path(kit.__file__).parent
DOTTED = re.compile(r"\w+(\.\w+)*")
ADVICE = re.compile(r"\S+( \S+)*\.")


def test_each_old_name_has_a_successor_or_advice():
    removed = load_removed()
    for name, old in (*removed.names.items(), *removed.methods.items()):
        assert DOTTED.fullmatch(name)
        assert old.new or old.fix, name
        assert not old.new or DOTTED.fullmatch(old.new), name
        assert not old.fix or ADVICE.fullmatch(old.fix), name
    for name, old in removed.names.items():
        assert not old.status or (old.new and name in removed.xla_names), name
        assert all(old.new and list(map(type, default)) == [int, str, str] for default in old.defaults), name


def test_each_old_argument_is_listed_once_and_has_one_treatment():
    calls = load_arguments().calls
    entries = tomllib.loads((KIT / "runtime/knowledge/arguments.toml").read_text())["calls"]
    assert all(set(entry) == {"callees", "arguments"} for entry in entries)
    assert len(calls) == sum(len(entry["callees"]) * len(entry["arguments"]) for entry in entries)
    for (callee, name), old in calls.items():
        assert DOTTED.fullmatch(callee.removeprefix(".")), callee
        assert sum(map(bool, [old.new, old.drop, old.values or old.fix])) == 1, (callee, name)
        assert not old.new or old.new.isidentifier(), (callee, name)
        assert not old.fix or ADVICE.fullmatch(old.fix), (callee, name)
        assert all(re.fullmatch(r"(\w+=.+)?", text) for text in old.values.values()), (callee, name)


def test_the_plain_tables_hold_names_advice_or_patterns():
    removed, arguments = load_removed(), load_arguments()
    for table in (removed.builtins, removed.keras_metrics, arguments.keras_renamed):
        assert all(map(DOTTED.fullmatch, (*table, *table.values())))
    for table in (
        removed.keras_methods,
        removed.keras_attributes,
        arguments.keras_fit,
        arguments.training_settings,
    ):
        assert all(name.isidentifier() and ADVICE.fullmatch(fix) for name, fix in table.items())
    for old in removed.patterns.values():
        assert ADVICE.fullmatch(old.fix)
        assert not any(re.match(pattern, "") for pattern in old.names)
    assert all(re.sub(old, new, "keras.Model") == "keras.Model" for old, new in removed.keras_moved.items())


def test_each_preinstalled_package_is_listed_once():
    packages = tomllib.loads((KIT / "port/common/packages.toml").read_text())
    names = [*packages["both"], *packages["kaggle"], *packages["colab"]]
    assert len(names) == len(set(names))
    assert all(name.isidentifier() for name in (*names, *packages["pip_names"]))
