import importlib.util

if not all(map(importlib.util.find_spec, ("libcst", "nbformat", "ruff"))):
    collect_ignore_glob = ["test_*.py"]
