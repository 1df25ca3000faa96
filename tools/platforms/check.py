"""Build replicas of Colab's and Kaggle's packages in .platforms/, and run the tests and notebooks in each."""

from __future__ import annotations

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = {path.stem: path for path in sorted(ROOT.glob("tools/platforms/*.txt"))}
NOTEBOOKS = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
TEST_TOOLS = {"hatchling", "hypothesis", "jupytext", "nbval", "playwright", "pytest", "pytest-xdist"}
UV = os.environ.get("UV", "uv")


def find_python(pins: Path) -> str:
    """Return the Python that the file's first line names. uv cannot find pyenv's inactive versions itself."""
    version = pins.read_text().splitlines()[0].removeprefix("# python ")
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return str(next(pyenv.glob(f"versions/{version}.*/bin/python"), version))


def installed(python: Path) -> set[str]:
    listing = [UV, "pip", "freeze", "--quiet", "--exclude-editable", "--python", str(python)]
    return set(subprocess.check_output(listing, text=True).split())


def build(name: str) -> Path:
    """Install the platform's packages, then the kit as a user would. Returns the interpreter."""
    folder = ROOT / ".platforms" / name
    python = folder / "bin" / "python"
    if not python.exists():
        create = [UV, "venv", "--quiet", "--clear", "--seed", "--python", find_python(PINS[name])]
        subprocess.run([*create, folder], check=True)
    requirements = (ROOT / "requirements.txt").read_text().splitlines()
    tools = [line for line in requirements if line.partition("==")[0] in TEST_TOOLS]
    install = [UV, "pip", "install", "--quiet", "--python", str(python)]
    subprocess.run([*install, "-r", PINS[name], *tools, "datasets"], check=True)
    before = installed(python)
    kit_with_extras = f"{ROOT}[torch,keras,port,run]"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", kit_with_extras], check=True)
    after = installed(python)
    if replaced := before - after:
        raise RuntimeError(f"installing the kit replaced {', '.join(sorted(replaced))}")
    print(f"Installing the kit changed none of {len(before)} packages. Added: {sorted(after - before)}")
    # The fine-tuning notebooks start with this call, but they run offline here.
    online = {name: value for name, value in os.environ.items() if name != "KIT_OFFLINE"}
    subprocess.run([python, "-m", "kit", "setup", "pretrained"], env=online, check=True)
    return python


def check(name: str, tests: list[str], notebooks: list[str]) -> dict[str, bool]:
    """Build one replica, run the tests and notebooks in it, and return whether each step passed."""
    try:
        python = build(name)
    except (subprocess.CalledProcessError, RuntimeError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return {"build": False}
    variables = dict(os.environ, PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}")

    def passes(*arguments: str | Path, folder: str | Path) -> bool:
        return subprocess.run([python, "-m", *arguments], cwd=folder, env=variables).returncode == 0

    results = {"build": True}
    if tests:
        results["tests"] = passes("pytest", "-q", "-n", "2", "--dist", "loadfile", *tests, folder=ROOT)
    # The stored outputs come from other versions, so a notebook only has to run and pass its checks.
    for notebook in notebooks:
        report = ROOT / "reports" / name / f"{notebook}.html"
        checks = ROOT / "notebooks" / "checks" / f"{notebook}.py"
        with tempfile.TemporaryDirectory() as scratch:
            results[notebook] = passes(
                "kit", "run", notebook, "--report", report, "--then", checks, folder=scratch
            )
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="./setup_env.sh platforms", description=__doc__)
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="a path under tests/, a notebook's name, or `notebooks` (default: tests notebooks)",
    )
    parser.add_argument("--on", action="append", choices=PINS, help="only this platform; may be repeated")
    parser.add_argument("--build-only", action="store_true", help="build the replicas and run nothing")
    options = parser.parse_args()
    targets = [] if options.build_only else options.targets or ["tests", "notebooks"]
    tests = [target for target in targets if target.startswith("tests")]
    if unknown := set(targets) - {*tests, *NOTEBOOKS, "notebooks"}:
        parser.error(f"{min(unknown)} is neither under tests/ nor one of: {', '.join(NOTEBOOKS)}")
    notebooks = [name for name in NOTEBOOKS if name in targets or "notebooks" in targets]

    runpy.run_path(str(ROOT / "conftest.py"))  # keeps the notebooks, like the tests, offline and on the CPU
    results = {}
    for name in options.on or PINS:
        print(f"\n=== {name}", flush=True)
        results[name] = check(name, tests, notebooks)
    print()
    for name, steps in results.items():
        for step, passed in steps.items():
            print(f"{name:18} {step:24} {'passed' if passed else 'FAILED'}")
    return 0 if all(all(steps.values()) for steps in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
