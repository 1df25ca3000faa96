"""The manual's ```python blocks run, and its links lead somewhere."""

import importlib.util
import re
from itertools import pairwise
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from tests.notebook.helpers import ROOT, call

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def program(page):
    """The page's examples, each on its own lines, so that a traceback's line numbers are the page's."""
    lines = []
    for token in tokens(page):
        if token.type == "fence" and token.info.strip() == "python":
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


def test_only_python_blocks_are_taken_and_keep_their_lines(tmp_path):
    (tmp_path / "page.md").write_text("```python\na\n```\n```py\nb\n```\n- item\n  ```python\n  c\n  ```\n")
    assert {n: line for n, line in enumerate(program(tmp_path / "page.md").split("\n"), 1) if line} == {
        2: "a",
        9: "c",
    }


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    code = program(page)
    for library, mark in {"torch_xla": r"torch_xla|device=.xla", "tensorflow": r"\btensorflow\b"}.items():
        if re.search(mark, code) and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    # The prefix keeps a page such as keras.md from hiding the library of that name.
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(code)
    done = call(script, cwd=tmp_path, PYTHONPATH=str(ROOT), MPLBACKEND="agg", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    titles = [inline.content for before, inline in pairwise(tokens(page)) if before.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    for link in (child.attrGet("href") or child.attrGet("src") for child in inline):
        if link and ":" not in link:
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Kit's `run`\n[a](#kits-run) [b](page.md#gone) [c](gone.md) [d](https://example.invalid)"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.md"]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_headings(page):
    assert list(broken_links(page)) == []
