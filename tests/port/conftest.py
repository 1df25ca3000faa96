import importlib.util

if not (importlib.util.find_spec("libcst") and importlib.util.find_spec("nbformat")):
    collect_ignore_glob = ["test_*.py"]
