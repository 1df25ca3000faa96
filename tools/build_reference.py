"""Write the API reference from the docstrings: `python -m tools.build_reference`."""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
# For each page: its subject, then the modules whose `__all__` it covers and the classes that they return.
# Such a class is written as PACKAGE:NAME, and may be defined in any module of that package.
PAGES = {
    "kit": (
        "Diagnosing and setting up a runtime, and checkpoint settings",
        "kit",
        "kit.runtime:Report",
        "kit.runtime:Plan",
        "kit.runtime:Explanation",
    ),
    "data": ("Datasets, cross-validation and submissions", "kit.data"),
    "display": ("The dashboard, pictures and controls", "kit.display"),
    "pytorch": (
        "The Accelerator and its helpers",
        "kit.pytorch",
        "kit.pytorch:Run",
        "kit.pytorch:Profile",
        "kit.pytorch:FitReport",
    ),
    "keras": ("Keras on any accelerator", "kit.keras", "kit.keras:Runtime"),
    "trainer": (
        "The Chainer-style Trainer",
        "kit.trainer",
        "kit.trainer.dataset",
        "kit.trainer.iterators",
        "kit.trainer.training",
        "kit.trainer.training.triggers",
        "kit.trainer.training.extensions",
        "kit.trainer.training.extensions.snapshot_writers",
    ),
    "port": ("The porter", "kit.port"),
    "notebook": ("Helpers for notebooks", "kit.notebook"),
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
_ITEM = re.compile(r"^([\w*][\w*., ]*): ", re.MULTILINE)
_LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
# Sphinx's mark for a method that only the kit itself calls.
_HIDDEN = ":meta private:"


@dataclass(frozen=True)
class Entry:
    name: str
    value: Any
    is_member: bool = False
    aliases: tuple[str, ...] = ()
    # A constant has no docstring. It is described under `Attributes:` in its module's docstring.
    constant_description: str | None = None

    @property
    def is_constant(self) -> bool:
        return self.constant_description is not None

    @cached_property
    def sections(self) -> dict[str, str]:
        """The docstring's sections by heading. The description has the heading ""."""
        if self.constant_description is not None:
            return {"": self.constant_description}
        description, *rest = _SECTION.split(inspect.cleandoc(self.value.__doc__ or ""))
        bodies = [textwrap.dedent(body).strip() for body in rest[1::2]]
        return {"": description.strip(), **dict(zip(rest[::2], bodies, strict=True))}

    @cached_property
    def parameters(self) -> list[inspect.Parameter] | None:
        """None for a property, and for a class that users receive but do not construct."""
        if not callable(self.value) or "." not in self.name:
            return None
        if inspect.isclass(self.value) and not inspect.isfunction(self.value.__init__):
            return []
        found = list(inspect.signature(self.value).parameters.values())
        public = [p for p in found if p.name not in ("self", "cls") and not p.name.startswith("_")]
        return [p.replace(annotation=p.empty) for p in public]

    def items(self, heading: str) -> dict[str, str]:
        _, *parts = _ITEM.split(self.sections.get(heading, ""))
        return {name: " ".join(text.split()) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def _modules(page: str) -> list[ModuleType]:
    return [importlib.import_module(source) for source in PAGES[page][1:] if ":" not in source]


def _exports(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in getattr(module, "__all__", ())}


def _find_class(package: str, name: str) -> type:
    # The source is searched because importing every module would also import torch_xla and TensorFlow.
    files = ROOT.joinpath(*package.split(".")).rglob("*.py")
    found = [file for file in files if re.search(rf"^class {name}\b", file.read_text("utf-8"), re.MULTILINE)]
    if len(found) != 1:
        raise LookupError(f"Expected one class called {name} in {package}, but found {len(found)}.")
    module = ".".join(found[0].relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return getattr(importlib.import_module(module), name)


def entries(page: str) -> Iterator[Entry]:
    names: dict[Any, list[str]] = {}
    constants = []
    for module in _modules(page):
        described = Entry(module.__name__, module).items("Attributes")
        for name, value in _exports(module).items():
            path = f"{module.__name__}.{name}"
            if callable(value):
                names.setdefault(value, []).append(path)
            elif not inspect.ismodule(value):
                constants.append(Entry(path, value, constant_description=described.get(name, "")))
    for source in PAGES[page][1:]:
        if ":" in source:
            package, _, name = source.partition(":")
            names.setdefault(_find_class(package, name), []).insert(0, name)
    for value, paths in names.items():
        # Of several names for one object, the heading is the one that it was defined with.
        own_name = getattr(value, "__name__", None)
        name = next((path for path in paths if _last_part(path) == own_name), paths[0])
        yield Entry(name, value, aliases=tuple(path for path in paths if path != name))
        if inspect.isclass(value):
            yield from _members(value, names)
    yield from constants


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _members(owner: type, listed: Container[Any]) -> Iterator[Entry]:
    """Methods and properties, except those described under a base class that has its own entry."""
    seen = set()
    for base in owner.__mro__:
        if not base.__module__.startswith("kit.") or (base is not owner and base in listed):
            return
        for name, member in vars(base).items():
            if name.startswith("_") or name in seen:
                continue
            seen.add(name)
            if isinstance(member, staticmethod | classmethod):
                member = getattr(base, name)
            if not (inspect.isfunction(member) or isinstance(member, property | cached_property)):
                continue
            is_override = any(hasattr(parent, name) for parent in base.__mro__[1:])
            if _HIDDEN not in (member.__doc__ or "") and (member.__doc__ or not is_override):
                yield Entry(f"{owner.__name__}.{name}", member, is_member=True)


def _signature(entry: Entry) -> str:
    if entry.parameters is None:
        return entry.name
    text = f"{entry.name}{inspect.Signature(entry.parameters)}"
    # A default such as a function would print its address, which differs from run to run.
    text = re.sub(r"<function ([\w.<>]+) at 0x\w+>", r"\1", text)
    text = re.sub(r"<[\w. ]+ at 0x\w+>|<_io\..*?>|<factory>", "...", text)
    return textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


def _render(entry: Entry) -> Iterator[str]:
    yield f"{'###' if entry.is_member else '##'} `{entry.name}`"
    if entry.parameters is not None:
        yield f"```py\n{_signature(entry)}\n```"
    if entry.is_constant:
        yield f"```py\n{_last_part(entry.name)} = {entry.value!r}\n```"
    if entry.aliases:
        yield f"Also available as {', '.join(f'`{alias}`' for alias in entry.aliases)}."
    for heading, body in entry.sections.items():
        if heading in _LISTS:
            lines = "\n".join(f"- `{name}`: {text}" for name, text in entry.items(heading).items())
            yield f"**{_LISTS[heading]}**\n\n{lines}"
        elif heading == "Example":
            yield f"```pycon\n{body}\n```"
        elif heading:
            yield f"**{heading}:** {' '.join(body.split())}"
        else:
            yield body


def _link(name: str, entry: Entry) -> str:
    return f"[{name}](#{entry.name.lower().replace('.', '')})"


def _contents(page: str, found: list[Entry]) -> str:
    """A line of links, or for a page with several public modules a table of each one's names."""
    modules = _modules(page)
    modules += [value for module in modules for value in _exports(module).values() if inspect.ismodule(value)]
    if len(modules) == 1:
        return " · ".join(_link(_last_part(entry.name), entry) for entry in found)
    by_name = {_last_part(name): entry for entry in found for name in (entry.name, *entry.aliases)}
    rows = ["| Module | Subject | Names |", "|---|---|---|"]
    for module in dict.fromkeys(modules):
        subject = inspect.cleandoc(module.__doc__ or "").partition("\n")[0]
        names = [name for name, value in _exports(module).items() if not inspect.ismodule(value)]
        links = " · ".join(_link(name, by_name[name]) for name in names)
        rows.append(f"| `{module.__name__}` | {subject} | {links} |")
    return "\n".join(rows)


def render(page: str) -> str:
    found = list(entries(page))
    title = "kit" if page == "kit" else f"kit.{page}"
    parts = [
        f"# `{title}`",
        f"{PAGES[page][0]}. This page is [built from the docstrings](README.md).",
        _contents(page, [entry for entry in found if not entry.is_member]),
    ]
    return "\n\n".join([*parts, *(part for entry in found for part in _render(entry))]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / f"{page}.md").write_text(render(page), encoding="utf-8")
