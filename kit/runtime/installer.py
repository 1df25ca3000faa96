"""`kit.setup`: make a plan, install its packages with this interpreter's pip, and verify them by import."""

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
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from kit._relay import Relay
from kit.errors import KitError
from kit.runtime.explanation import explain, explain_failed_cells
from kit.runtime.machine import Machine, probe_machine
from kit.runtime.plans import Plan, make_plan, requirement_name
from kit.runtime.tools import run_tool
from kit.runtime.versions import NIGHTLY_LIBTPU_LINKS

INDEX_TIMEOUT = 15  # seconds
IMPORT_TIMEOUT = 600
_SATISFIED = re.compile(r"^Requirement already satisfied.*\n?", re.MULTILINE)


def setup(
    framework: str = "torch", *, dry_run: bool = False, wheels: str | os.PathLike[str] | None = None
) -> Plan:
    """Install the packages and set the environment variables that a framework needs on this machine.

    Call it before you import the framework. It prints its plan, installs only what is missing, and checks the
    installation by importing it in a new process. It never replaces the platform's own packages, except for a
    torch_xla that does not match torch. After the call, a notebook shows the cause and the fix under each
    traceback that `kit.explain` recognises.

    Args:
        framework: "torch", "keras" or "tensorflow". The value "pretrained" installs transformers, timm and
            peft if they are missing.
        dry_run: If True, print and return the plan, but change nothing.
        wheels: A folder of `.whl` files to install from, instead of the network.

    Returns:
        The [`Plan`](#plan). If its `restart` is True, restart the session and call `setup` first.

    Raises:
        ValueError: `framework` is not one of the names above.
        KitError: No set of packages fits this machine, the packages cannot be downloaded or installed, or
            they fail to import. In the last case, the added packages are removed again.
        NotADirectoryError: `wheels` is not a folder.
        FileNotFoundError: `wheels` contains no `.whl` files.

    Example:
        >>> import kit
        >>> plan = kit.setup("torch", dry_run=True)
        torch: ...
        >>> plan.framework
        'torch'
    """
    if not dry_run:
        explain_failed_cells()
    return ensure_framework(framework, dry_run=dry_run, wheels=wheels, strict=wheels is not None)


def ensure_framework(
    framework: str, *, dry_run: bool, wheels: str | os.PathLike[str] | None, strict: bool
) -> Plan:
    """Make and apply the plan for a framework.

    On a machine without a TPU, torch_xla is optional. A failure to install it is an error only if `strict`.
    """
    sources = [] if wheels is None else _wheel_options(wheels)
    machine = probe_machine()
    plan = make_plan(machine, framework)
    may_skip = plan.optional and not strict
    if may_skip and machine.offline and not dry_run:
        plan = replace(plan, install=())
    print(plan, flush=True)
    if dry_run:
        if plan:
            restart = " A restart would be needed." if plan.restart else ""
            print(f"Dry run: nothing was changed.{restart}")
        return plan
    if plan.install:
        try:
            replaced_loaded_module = _install(plan, machine, sources)
        except KitError as error:
            if not may_skip:
                raise
            print(f"Continuing without {' '.join(plan.install)}, which is optional here. {error}")
            return replace(plan, install=())
        plan = replace(plan, restart=plan.restart or replaced_loaded_module)
        print(f"{framework}: installed and verified")
    for name, value in plan.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if plan.restart:
        print(
            "Restart the session and run this setup first, because a package that it affects has already "
            "been imported."
        )
    return plan


def _wheel_options(wheels: str | os.PathLike[str]) -> list[str]:
    """Return pip's options for installing from a folder of wheels.

    Two levels of subfolders are searched too, because Kaggle datasets often nest their files.
    """
    root = Path(wheels).expanduser().resolve()
    if not root.is_dir():
        raise NotADirectoryError(f"{wheels} is not a folder. Give the folder that holds the .whl files.")
    found = {wheel.parent for pattern in ("*.whl", "*/*.whl", "*/*/*.whl") for wheel in root.glob(pattern)}
    if not found:
        raise FileNotFoundError(
            f"{wheels} holds no .whl files. Fill it with `pip download -d FOLDER PACKAGE`."
        )
    return ["--no-index", *(f"--find-links={folder.as_uri()}" for folder in sorted(found))]


def _install(plan: Plan, machine: Machine, sources: Sequence[str]) -> bool:
    """Install and verify a plan's packages. Return whether an already imported module was replaced."""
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
            message = f"pip could not install {' '.join(plan.install)}; its reason is above."
            if "--no-index" in sources:
                message += (
                    " The folder of wheels must also contain their dependencies, built for this Python "
                    "version."
                )
            if _installed() == before:
                raise KitError(f"{message} Nothing was changed.")
            raise KitError(f"{message} Some packages were changed. Run the setup again to finish.")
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
    # An environment made by uv has no pip, but Python includes a pip wheel that can be run directly.
    for wheel in Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled").glob("pip-*.whl"):
        return [sys.executable, str(wheel / "pip"), *options]
    raise KitError("This Python has no pip, so nothing was changed. Add it with `uv pip install pip`.")


def _check_network(plan: Plan, machine: Machine, sources: Sequence[str]) -> None:
    wanted = " ".join(plan.install)
    if machine.offline:
        cause = "KIT_OFFLINE is set"
    else:
        # Query the index through pip, so that the user's mirror and proxy settings apply.
        name = requirement_name(plan.install[0])
        query = ["index", "versions", "--pre", "--retries=0", "--timeout=5", name]
        if run_tool([*_pip(), *query, *sources], INDEX_TIMEOUT).status == "ok":
            return
        cause = "pip cannot reach a package index that has it"
    switch = "Turn on Settings → Internet" if machine.platform.name == "kaggle" else "Go online"
    raise KitError(
        f"Cannot download {wanted}: {cause}. Nothing was changed. {switch}, or download the packages on "
        f"another machine with `pip download -d FOLDER`. Then use kit.setup({plan.framework!r}, "
        "wheels=FOLDER), or --wheels FOLDER on the command line."
    )


def _show(command: Sequence[str]) -> int:
    """Run a command, and print its output as it arrives.

    The output goes through `print`, because not every kernel shows what a subprocess writes. See
    https://github.com/jupyter/notebook/issues/3078
    """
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
    # The order is reversed so that, of two installed copies, the one that Python would import is kept.
    return {
        _normal(h["Name"]): h["Version"] for h in reversed(headers) if h and "Name" in h and "Version" in h
    }


def _verify(plan: Plan, added: Sequence[str]) -> None:
    statement = f"import {', '.join(plan.verify)}"
    print(f"Checking `{statement}` in a fresh process", flush=True)
    # Only the child process gets the plan's variables here. This process gets them after the check passes.
    env = {name: value for name, value in {**os.environ, **plan.variables}.items() if value is not None}
    result = run_tool([sys.executable, "-c", statement], IMPORT_TIMEOUT, env)
    if result.status == "ok":
        return
    message = f"`{statement}` failed after installing {' '.join(plan.install)}"
    if added:
        _show([*_pip(), "uninstall", "--yes", "--quiet", *added])
        message += ", so the added packages were removed again"
    reason = result.text.strip().splitlines()[-5:] or [f"It {result.status.replace('timeout', 'hung')}."]
    if explanation := explain(result.text):
        reason.append(str(explanation))
    raise KitError("\n".join([f"{message}:", *reason]))
