"""Make nbval run each notebook and its checks as the builder does: on CPU devices, in an empty folder."""

import math
import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from queue import Empty
from unittest import mock

import pytest
from nbformat.v4 import new_code_cell
from nbval.kernel import CURRENT_ENV_KERNEL_NAME, RunningKernel
from nbval.plugin import IPyNbCell, IPyNbFile

from kit.notebook.environment import RunOptions, has_accelerator, run_environment, simulated_device
from kit.notebook.outputs import tidy
from tools.build_notebooks import checks_of

collect_ignore = ["checks", "scripts", "result", "runs"]


class Kernel(RunningKernel):
    def await_reply(self, msg_id, timeout=None):
        """Fail as soon as the kernel dies. nbval would wait for the cell's whole time limit."""
        for _ in range(math.ceil(timeout)):
            with suppress(Empty):
                return super().await_reply(msg_id, timeout=1)
            if not self.is_alive():
                raise RuntimeError("The kernel died. Run the notebook with `kit run` to see its last output.")
        raise Empty


class Cell(IPyNbCell):
    def setup(self):
        super().setup()
        self.output_timeout = 60  # nbval's default of 5 seconds is too short on a busy machine.

    def compare_outputs(self, test, ref, skip_compare=None):
        return super().compare_outputs(tidy(test, self.parent.folder), tidy(ref), skip_compare)


class Notebook(IPyNbFile):
    def collect(self):
        for cell in super().collect():
            # Without torch_xla or JAX the notebook prints another device, so outputs are not compared.
            if simulated_device(self.nb) is None:
                cell.options["check"] = False
            yield Cell.from_parent(
                self, name=cell.name, cell_num=cell.cell_num, cell=cell.cell, options=cell.options
            )
        if (checks := checks_of(self.path)).exists():
            code, options = new_code_cell(checks.read_text("utf-8")), defaultdict(bool)
            yield Cell.from_parent(
                self, name="Checks", cell_num=cell.cell_num + 1, cell=code, options=options
            )

    def get_sanitize_files(self):
        return [Path(__file__).with_name("nbval.cfg"), *super().get_sanitize_files()]

    def setup(self):
        self.scratch = tempfile.TemporaryDirectory(prefix="kit-")
        self.folder = Path(self.scratch.name).resolve()
        device = simulated_device(self.nb) or ({"KIT_DEVICE": "cpu"} if has_accelerator() else {})
        with mock.patch.dict(os.environ, run_environment(self.nb, RunOptions(), os.environ | device)):
            self.kernel = Kernel(CURRENT_ENV_KERNEL_NAME, cwd=str(self.folder), startup_timeout=180)
        # Rare garbage collections make the frameworks' imports faster, as in tests/__init__.py.
        self.kernel.execute_cell_input("__import__('gc').set_threshold(100_000)")
        self.setup_sanitize_files()

    def teardown(self):
        super().teardown()
        self.scratch.cleanup()


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path, parent):
    collectors = yield
    return [
        Notebook.from_parent(parent, path=file_path) if isinstance(collector, IPyNbFile) else collector
        for collector in collectors
    ]
