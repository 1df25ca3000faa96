"""The API reference is complete and current, and its examples run."""

import doctest
import importlib
import inspect
import os
import sys
import tempfile

import pytest

from tests.isolated import run_python
from tools import build_reference as build

each_page = pytest.mark.parametrize("page", build.PAGES)


def faults(entry):
    if not entry.sections[""]:
        yield "no description"
    if entry.parameters is not None:
        listed = [*entry.items("Args"), *entry.items("Attributes")]
        described = {name.strip("* ") for names in listed for name in names.split(",")}
        taken = {parameter.name for parameter in entry.parameters if not parameter.name.startswith("_")}
        yield from (f"{name} is not described" for name in sorted(taken - described))
        arguments = {name.strip("* ") for names in entry.items("Args") for name in names.split(",")}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in entry.parameters):
            yield from (f"{name} is no argument" for name in sorted(arguments - taken))


def test_a_thin_docstring_is_found():
    def function(a, b):
        """Args:
        a: One.
        c: Another.
        """

    assert list(faults(build.Entry("module.function", function))) == [
        "no description",
        "b is not described",
        "c is no argument",
    ]


def test_a_colon_in_a_continued_line_starts_no_argument():
    def function(a):
        """One.

        Args:
            a: A mode, which is
                one of these: up or down.
        """

    assert build.Entry("function", function).items("Args") == {
        "a": "A mode, which is one of these: up or down."
    }


@each_page
def test_every_name_in_an_all_is_on_the_page(page):
    text, missing = build.render(page), []
    for source in (source for source in build.PAGES[page][1:] if ":" not in source):
        module = importlib.import_module(source)
        for name in module.__all__:
            value = getattr(module, name)
            path = value.__name__ if inspect.ismodule(value) else f"{source}.{name}"
            if f"`{path}`" not in text:
                missing.append(path)
    assert missing == []


def test_aliases_share_an_entry_and_constants_show_their_value():
    writers = "kit.trainer.training.extensions.snapshot_writers"
    found = {entry.name: entry for entry in build.entries("trainer")}
    assert f"{writers}.ProcessWriter" in found[f"{writers}.ThreadWriter"].aliases
    assert f"{writers}.ProcessWriter" not in found
    assert "PRIORITY_WRITER = 300" in build.render("trainer")


@each_page
def test_every_name_has_a_description_and_its_arguments(page):
    assert [f"{entry.name}: {fault}" for entry in build.entries(page) for fault in faults(entry)] == []


@each_page
def test_the_page_is_current(page):
    stored = (build.FOLDER / f"{page}.md").read_text(encoding="utf-8")
    assert stored == build.render(page), "Run python -m tools.build_reference"


# Keras gets a process of its own, because its examples choose a back end for the whole process.
@pytest.mark.parametrize(
    "pages", [[page for page in build.PAGES if page != "keras"], ["keras"]], ids="-".join
)
def test_the_examples_run(pages):
    done = run_python("-m", "tests.test_reference", *pages, MPLBACKEND="agg", KIT_DEVICE="cpu")
    assert done.returncode == 0, done.stdout + done.stderr


def run_examples(page):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for entry in build.entries(page):
        example = doctest.DocTestParser().get_doctest(
            entry.sections.get("Example", ""), {}, entry.name, None, 0
        )
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            runner.run(example)
            os.chdir(build.FOLDER)
    return runner.failures == 0 and (runner.tries > 0 or ">>>" not in build.render(page))


if __name__ == "__main__":
    failed = [page for page in sys.argv[1:] if not run_examples(page)]
    sys.exit(f"Examples failed on these pages: {failed}" if failed else 0)
