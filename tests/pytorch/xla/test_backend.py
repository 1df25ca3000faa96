import json

import pytest

from tests.isolated import Worker, cases, run_python
from tests.pytorch import any_device_cases, augmentation_cases, sharding_cases
from tests.pytorch.xla import xla_cases
from tests.pytorch.xla.support import needs_xla, on_xla

pytestmark = needs_xla
EIGHT_CORES = {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8"}
WORKER = Worker(**EIGHT_CORES)
TRAIN_AND_COMPARE = """
from kit.pytorch import Accelerator
from tests.pytorch.problem import *
expected = train_plainly(make_model(), in_order(make_data()), epochs=4)
{before}
acc = Accelerator()
assert difference(train(acc, make_model(), acc.batches(make_data(), BATCH), epochs=4), expected) < 1e-5
print(acc.device_count)
"""


@pytest.mark.parametrize("case", cases(any_device_cases, xla_cases, augmentation_cases))
def test_on_eight_cores(case):
    WORKER.run(case)


@pytest.mark.parametrize("case", cases(sharding_cases))
def test_sharded_weights(case):
    WORKER.run(on_xla, case)


def test_loading_sends_each_core_only_its_part():
    WORKER.run(on_xla, sharding_cases.loading_sends_each_core_only_its_part)


def test_xla_used_before_the_accelerator_falls_back_to_one_core_loudly():
    program = TRAIN_AND_COMPARE.format(before="import torch_xla; torch_xla.device()")
    done = run_python("-c", program, **EIGHT_CORES)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert "TRAINING ON 1 OF 8 CORES" in done.stderr


def test_a_cpu_backward_before_xla_starts_does_no_harm():
    # torch_xla 2.8 has an invalid escape, of which Python 3.12 warns when it first compiles the file.
    done = run_python("-Wignore::SyntaxWarning", "-c", TRAIN_AND_COMPARE.format(before=""), **EIGHT_CORES)
    assert (done.returncode, done.stdout, done.stderr) == (0, "8\n", "")


def test_a_large_product_on_the_cpu_uses_the_updated_weights():
    program = """
import os, torch
from kit.pytorch import Accelerator
acc = Accelerator("xla")
x, weights = torch.ones(128, 784).to(acc.device), torch.ones(784, 512).to(acc.device)
for _ in range(3):
    weights += (x @ weights).mean() / 784
    acc.sync()
print(round(weights.mean().item()), "xnnpack" in os.environ["XLA_FLAGS"])
"""
    done = run_python("-c", program, CPU_NUM_DEVICES="1", XLA_FLAGS=None)
    assert done.stdout == "8 False\n", done.stderr


def test_fork_per_core_applies_kaggles_rules_and_refuses_a_started_runtime():
    program = """
import os
from kit.pytorch import Accelerator
from kit.pytorch.xla import backend as xla
def show(index, word):
    print(index, word, os.getenv("TPU_PROCESS_ADDRESSES"), os.getenv("CLOUD_TPU_TASK_ID"), flush=True)
xla.fork_per_core(show, ("hello",))
Accelerator("xla")
xla.fork_per_core(show, ("again",))
"""
    done = run_python(
        "-c", program, CPU_NUM_DEVICES="1", TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID="0"
    )
    assert done.stdout == "0 hello None None\n"
    assert "already used XLA" in done.stderr


def test_xlas_plan_keeps_rows_split_and_shrinks_with_sharding_and_checkpointing():
    program = """
import json, tempfile
from benchmarks import memory
from kit.pytorch import Accelerator
memory.WIDTH, memory.LAYERS = 128, 4
with tempfile.TemporaryDirectory() as folder:
    memory.dump_programs(folder)
    acc = Accelerator("xla")
    ways = [(104, False, False), (104, True, False), (4000, True, False), (4000, True, True)]
    print(json.dumps([memory.planned(acc, folder, *way) for way in ways]))
"""
    done = run_python("-c", program, CPU_NUM_DEVICES="8")
    assert done.returncode == 0, done.stderr
    (whole, sharded, kept, recomputed), texts, _ = zip(*json.loads(done.stdout), strict=True)
    assert sharded < whole / 3
    assert recomputed < 0.85 * kept
    for text, rows in zip(texts, (104, 104, 4000, 4000), strict=True):
        assert f"f32[{rows // 8},512]" in text
        assert f"f32[{rows}," not in text
