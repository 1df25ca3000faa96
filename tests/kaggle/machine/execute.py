"""Run a pushed notebook, and print its log. Arguments: the file, and "kernel" for a real Jupyter kernel."""

import json
import sys
from pathlib import Path

notebook = json.loads(Path(sys.argv[1]).read_text())
if notebook["metadata"]["kernelspec"]["name"] != "python3":
    sys.exit("NoSuchKernel")
if sys.argv[2] == "kernel":
    import nbclient
    import nbformat

    class Client(nbclient.NotebookClient):
        def output(self, outs, msg, *more):
            print(end=msg["content"].get("text", ""))
            return super().output(outs, msg, *more)

    Client(nbformat.read(sys.argv[1], 4), startup_timeout=180).execute()
else:
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code" and not shell.run_cell(cell["source"], store_history=True).success:
            sys.exit(1)
