"""Write surface.txt and stored/. They are the record of 4dcb11f, so only that release may run this:

python -m tests.released.write    # in its checkout, with this folder's .py files copied there
"""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import shutil
import tempfile
from functools import cached_property, partial
from pathlib import Path

import nbformat
import numpy as np

import kit
from kit.cli import COMMANDS, main
from kit.pytorch import Accelerator, launch
from kit.runtime.report import Report
from tests.released import programs, surface
from tests.runtime.recorded import machine

HERE = Path(__file__).parent
STORED = HERE / "stored"
# In no `__all__`, but returned or raised by what is, or imported by a notebook.
REACHED = """
kit.cli.main kit.errors.KitError kit.pytorch.batches.Batches kit.pytorch.loader.PreparedLoader
kit.pytorch.profiling.Profile kit.pytorch.findings.Finding kit.runtime.report.Report
kit.runtime.findings.Finding kit.runtime.explanation.Explanation kit.runtime.tpu.find_tpu kit.runtime.tpu.Tpu
kit.notebook.first_cell.source kit.trainer.training.extensions.snapshots.Snapshot
"""
# Users receive these and never make them.
RECEIVED = ("Batches", "PreparedLoader", "Profile", "Report", "Explanation", "Runtime", "Snapshot")
# Only the Accelerator calls these, on a Profile.
HOOKS = ("end_step", "got_batch")
PROTOCOLS = (
    "__call__",
    "__iter__",
    "__next__",
    "__len__",
    "__getitem__",
    "__enter__",
    "__exit__",
    "__bool__",
)


def public_objects():
    names = [each.name for each in pkgutil.walk_packages(kit.__path__, "kit.")]
    for name in ["kit", *names]:
        if "__all__ =" in Path(importlib.util.find_spec(name).origin).read_text():
            yield from (f"{name}.{each}" for each in importlib.import_module(name).__all__)
    yield from REACHED.split()


def home(thing):
    return f"{thing.__module__}.{thing.__qualname__}"


def class_lines(kind, listed):
    name = home(kind)
    if kind.__name__.endswith("Program"):  # the porter's rules alone use these
        yield name
        return
    bases = [base for base in kind.__mro__[1:] if base in listed or issubclass(base, Exception)]
    yield from (f"{name} extends {home(base)}" for base in bases[:1])
    is_made = kind.__name__ not in RECEIVED and inspect.isfunction(kind.__init__)
    yield f"{name}{surface.signature(kind)}" if is_made else name
    for owner in surface.own_classes(kind):
        if any(issubclass(base, owner) for base in bases):
            continue
        for member in {*vars(owner), *surface.attributes(owner)}:
            if member in PROTOCOLS or not (member.startswith("_") or member in HOOKS):
                value = getattr(kind, member, None)
                is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
                yield f"{name}.{member}{surface.signature(value) if is_method else ''}"


def surface_lines():
    things = {name: surface.resolve(name) for name in public_objects()}
    classes = [thing for thing in things.values() if inspect.isclass(thing)]
    for name, thing in things.items():
        if inspect.ismodule(thing):
            yield f"{thing.__name__} module"
            yield name if name == thing.__name__ else f"{name} is {thing.__name__}"
        elif not callable(thing):
            yield f"{name} = {thing}" if isinstance(thing, int) else name
        else:
            yield f"{thing.__module__} module"
            if name != home(thing):
                yield f"{name} is {home(thing)}"
            is_class = inspect.isclass(thing)
            yield from (
                class_lines(thing, classes) if is_class else [f"{home(thing)}{surface.signature(thing)}"]
            )
    for command in COMMANDS:
        yield from (f"kit {command} {name} {json.dumps(x)}" for name, x in surface.arguments(command).items())


def write_json(name, value):
    (STORED / name).write_text(json.dumps(value, indent=1) + "\n")


def write_training(scratch):
    reached = {"own_loop": programs.own_loop(STORED / "accelerator.pt", resume=False)}
    for source in programs.SOURCES:
        train = partial(programs.train, source=source, out=scratch / source)
        is_launched = source == "launch"
        reached[source] = (
            launch(train, 2, device="cpu", precision="fp32")
            if is_launched
            else train(Accelerator("cpu", "fp32"))
        )
        (STORED / source).mkdir()
        shutil.copy(scratch / source / f"snapshot_iter_{programs.SNAPSHOT_AT}", STORED / source)
    write_json("reached.json", reached)


def write_reports(scratch):
    for name in ("broken-jax-replaced-libtpu", "broken-p100"):
        write_json(f"doctor-{name}.json", json.loads(Report(machine(name)).to_json()))
    cells = ["import torch\nx = torch.ones(2).cuda()\nprint(torch.cuda.get_device_properties(0).major)"]
    for name, code in (("gpu", cells), ("mine", ["print('kit', kit.__version__, 'from', kit.__file__)"])):
        folder = STORED if name == "gpu" else scratch
        nbformat.write(
            nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, code)]), folder / f"{name}.ipynb"
        )
    with contextlib.chdir(STORED), contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["port", "gpu.ipynb", "--json"])
    write_json("port.json", json.loads(printed.getvalue()))
    main(["bundle", str(scratch / "mine.ipynb"), "-o", str(STORED / "bundle.ipynb")])


if __name__ == "__main__":
    STORED.mkdir()
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(set(surface_lines()))))
    with tempfile.TemporaryDirectory() as folder:
        write_training(Path(folder))
        write_reports(Path(folder))
    kit.data.cross_validate(
        lambda fold: (fold.validation / 2, np.full(3, float(fold.number))),
        np.arange(12) % 3,
        2,
        folder=STORED / "folds",
    )
