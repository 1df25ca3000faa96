"""Carry an install out with the running interpreter's pip, and prove it by importing."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from kit._relay import Relay
from kit.errors import KitError
from kit.runtime.explanation import explain
from kit.runtime.machine import Machine
from kit.runtime.plans.plan import Plan, requirement_name
from kit.runtime.tools import run_tool
from kit.runtime.versions import NIGHTLY_LIBTPU_LINKS

INDEX_TIMEOUT = 15  # seconds
IMPORT_TIMEOUT = 600
_SATISFIED = re.compile(r"^Requirement already satisfied.*\n?", re.MULTILINE)


def wheel_options(wheels: str | os.PathLike[str]) -> list[str]:
    """pip's options for a folder of wheels. Kaggle datasets often nest it, so two levels down count too."""
    root = Path(wheels).expanduser().resolve()
    if not root.is_dir():
        raise NotADirectoryError(f"{wheels} is not a folder. Give the folder that holds the .whl files.")
    found = {wheel.parent for pattern in ("*.whl", "*/*.whl", "*/*/*.whl") for wheel in root.glob(pattern)}
    if not found:
        raise FileNotFoundError(
            f"{wheels} holds no .whl files. Fill it with `pip download -d FOLDER PACKAGE`."
        )
    return ["--no-index", *(f"--find-links={folder.as_uri()}" for folder in sorted(found))]


def install(plan: Plan, machine: Machine, sources: Sequence[str]) -> bool:
    """Install and verify. Return whether a module that is loaded already was replaced."""
    if not sources:
        nightly = any(requirement.startswith("libtpu-nightly") for requirement in plan.install)
        sources = [f"--find-links={NIGHTLY_LIBTPU_LINKS}"] if nightly else []
        _check_network(plan, machine, sources)
    before = _installed()
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "keep.txt")
        constraints.write_text("\n".join(plan.keep))
        # pip resolves and downloads everything before it touches the environment.
        options = ["--retries=2", "--timeout=20", "--prefer-binary", f"--constraint={constraints}", *sources]
        if _show([*_pip(), "install", *options, *plan.install]):
            raise KitError(
                f"pip could not install {' '.join(plan.install)}; its reason is above. "
                + (
                    "The folder must hold their dependencies too, for this Python. "
                    if "--no-index" in sources
                    else ""
                )
                + ("Nothing was changed." if _installed() == before else "Run it again to finish.")
            )
    now = _installed()
    _verify(plan, added=sorted(now.keys() - before.keys()))
    replaced = {name for name in before if now.get(name) != before[name]}
    return bool(replaced) and any(
        module in sys.modules and replaced & set(map(_normal, names))
        for module, names in metadata.packages_distributions().items()
    )


def _pip() -> list[str]:
    options = ["--disable-pip-version-check", "--no-input"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *options]
    # uv's environments have no pip, but Python carries one that runs from its wheel.
    for wheel in Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled").glob("pip-*.whl"):
        return [sys.executable, str(wheel / "pip"), *options]
    raise KitError("This Python has no pip, so nothing was changed. Add it with `uv pip install pip`.")


def _check_network(plan: Plan, machine: Machine, sources: Sequence[str]) -> None:
    wanted = " ".join(plan.install)
    if machine.offline:
        cause = "KIT_OFFLINE is set"
    else:
        # Asking pip, not a fixed host, respects the user's mirror and proxy.
        query = [
            "index",
            "versions",
            "--pre",
            "--retries=0",
            "--timeout=5",
            requirement_name(plan.install[0]),
        ]
        if run_tool([*_pip(), *query, *sources], INDEX_TIMEOUT).status == "ok":
            return
        cause = "pip cannot reach a package index that has it"
    switch = "Turn on Settings → Internet" if machine.platform.name == "kaggle" else "Go online"
    raise KitError(
        f"Cannot download {wanted}: {cause}. Nothing was changed. {switch}, or fill a folder elsewhere with "
        f"`pip download -d FOLDER` and pass it: kit.setup({plan.framework!r}, wheels=FOLDER), or --wheels "
        "FOLDER."
    )


def _show(command: Sequence[str]) -> int:
    """Run a command and print its lines as they come. A notebook shows only what Python prints."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
    ) as process:
        assert process.stdout
        relay = Relay(lambda text: print(_SATISFIED.sub("", text), end="", flush=True), ends="\r\n")
        try:
            relay.copy(process.stdout)
        except BaseException:
            process.terminate()
            raise
    return process.returncode


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _installed() -> dict[str, str]:
    importlib.invalidate_caches()
    headers = [found.metadata for found in metadata.distributions()]
    # Reversed, so that the copy that Python would import wins.
    return {
        _normal(h["Name"]): h["Version"] for h in reversed(headers) if h and "Name" in h and "Version" in h
    }


def _verify(plan: Plan, added: Sequence[str]) -> None:
    statement = f"import {', '.join(plan.verify)}"
    print(f"Checking `{statement}` in a fresh process", flush=True)
    # The child gets the plan's variables; this process only once everything has worked.
    env = {name: value for name, value in {**os.environ, **plan.variables}.items() if value is not None}
    result = run_tool([sys.executable, "-c", statement], IMPORT_TIMEOUT, env)
    if result.status == "ok":
        return
    if added:
        _show([*_pip(), "uninstall", "--yes", "--quiet", *added])
    reason = (
        "\n".join(result.text.strip().splitlines()[-5:]) or f"It {result.status.replace('timeout', 'hung')}."
    )
    hint = explain(result.text)
    raise KitError(
        f"`{statement}` failed after installing {' '.join(plan.install)}"
        + (", so the added packages were removed again" if added else "")
        + f":\n{reason}"
        + (f"\n{hint}" if hint else "")
    )
