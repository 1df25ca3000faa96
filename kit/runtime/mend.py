"""`kit.setup`: inspect the machine, make a plan, and apply it."""

from __future__ import annotations

import os
from dataclasses import replace

from kit.errors import KitError
from kit.runtime import installer
from kit.runtime.explanation import explain_failed_cells
from kit.runtime.plans import make_plan
from kit.runtime.plans.plan import Plan
from kit.runtime.probe import probe_machine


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
    return mend(framework, dry_run=dry_run, wheels=wheels, insist=wheels is not None)


def mend(framework: str, *, dry_run: bool, wheels: str | os.PathLike[str] | None, insist: bool) -> Plan:
    """Make and apply the plan for a framework.

    On a machine without a TPU, torch_xla is optional. A failure to install it is an error only with `insist`.
    """
    sources = [] if wheels is None else installer.wheel_options(wheels)
    machine = probe_machine()
    plan = make_plan(machine, framework)
    may_skip = plan.optional and not insist
    if may_skip and machine.offline and not dry_run:
        plan = replace(plan, install=())
    print(plan, flush=True)
    if dry_run:
        if plan:
            print("Dry run: nothing was changed." + " A restart would be needed." * plan.restart)
        return plan
    if plan.install:
        try:
            replaced_loaded_module = installer.install(plan, machine, sources)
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
