"""Real JupyterLab on loopback, in headless Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
PATIENCE = 90  # Seconds; only a failure or a very busy machine waits this long.
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SERVER_SETTINGS = {
    "LabApp": {
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    },
    "LanguageServerManager": {"autodetect": False},
}
_USER_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def _server(folder):
    home = folder / ".jupyter"
    for name, values in _USER_SETTINGS.items():
        path = home / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    environment = {k: v for k, v in os.environ.items() if k not in ("KIT_PLAIN", "KAGGLE_KERNEL_RUN_TYPE")}
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        environment[name] = str(home)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment["JUPYTER_TOKEN"] = token = secrets.token_hex()
    (home / "jupyter_server_config.json").write_text(json.dumps(_SERVER_SETTINGS))
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        info, deadline = home / f"jpserver-{server.pid}.json", time.monotonic() + PATIENCE
        while "is running at" not in (home / "log").read_text() or not info.exists():
            assert server.poll() is None, (home / "log").read_text()
            assert time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{json.loads(info.read_text())['port']}", token
    finally:
        server.terminate()
        try:
            server.wait(30)
        finally:
            server.kill()


class Lab:
    def __init__(self, page, address):
        self.page = page
        self.address = address
        self.requests = []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: self.requests.append(request.url))

    def choose(self, menu, command):
        self.page.locator(".lm-MenuBar-itemLabel").get_by_text(menu, exact=True).click()
        self.page.locator(f'.lm-Menu-item[data-command="{command}"]').click()

    def run_all(self):
        self.choose("Run", "runmenu:run-all")

    def save(self):
        with self.page.expect_response(lambda r: r.request.method == "PUT" and "/api/contents/" in r.url):
            self.choose("File", "docmanager:save")

    def run(self, index):
        self.page.locator(".jp-CodeCell .jp-InputPrompt").nth(index).click()
        self.choose("Run", "runmenu:run")

    def restart_and_run_all(self):
        self.choose("Run", "runmenu:restart-and-run-all")
        self.page.locator(".jp-Dialog .jp-mod-accept").click()

    def reopen_without_kernel(self):
        """As on the next day: the saved file, and a new kernel that has run nothing."""
        self.save()
        with self.page.expect_response(lambda r: r.request.method == "DELETE" and "/api/sessions/" in r.url):
            self.choose("Kernel", "kernelmenu:shutdown")
        self.page.reload()
        self.page.get_by_text(re.compile(r"\| Idle")).wait_for()

    def output(self, index):
        return self.page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea")


@contextmanager
def open_notebook(folder, cells, scale=1):
    """Write a notebook of these cells, where a text is a code cell, and open it with its kernel ready."""
    import nbformat
    from playwright.sync_api import sync_playwright

    cells = [nbformat.v4.new_code_cell(cell.strip()) if isinstance(cell, str) else cell for cell in cells]
    notebook = nbformat.v4.new_notebook(cells=cells)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, folder / "test.ipynb")
    with _server(folder) as (address, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 1000}, device_scale_factor=scale)
        lab = Lab(page, address)
        page.goto(f"{address}/lab/tree/test.ipynb?token={token}")
        page.get_by_text(re.compile(r"\| Idle")).wait_for()
        yield lab
        browser.close()
