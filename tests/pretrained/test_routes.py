"""Every case on the CPU, on XLA cores and in several processes."""

import json
from importlib.util import find_spec

import pytest

from kit.pytorch import Accelerator, launch
from tests.isolated import case_names, run_python
from tests.pretrained import habit_cases, sharding_cases

needs_xla = pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")
needs_hub = pytest.mark.skipif(
    not all(map(find_spec, ("transformers", "peft", "datasets", "timm"))),
    reason="needs the extra `pretrained`",
)
ON_XLA = """
import json
from kit.pytorch import Accelerator
from tests.isolated import run_here
from tests.pretrained import {0}
print("\\n" + json.dumps(run_here({0}, Accelerator("xla"))))
"""


def on_xla(module, cores):
    done = run_python("-c", ON_XLA.format(module), CPU_NUM_DEVICES=cores)
    assert done.returncode == 0, done.stderr
    return [json.loads(done.stdout.splitlines()[-1])]


def launched(module, processes):
    def run_cases(acc):
        import importlib

        from tests.isolated import run_here

        return acc._strategy.group.gather_objects(
            run_here(importlib.import_module(f"tests.pretrained.{module}"), acc)
        )

    return launch(run_cases, processes, device="cpu", precision="fp32")


@pytest.fixture(scope="module", params=[pytest.param("xla", marks=needs_xla), "launch"])
def sharded(request):
    return on_xla("sharding_cases", "8") if request.param == "xla" else launched("sharding_cases", 3)


@pytest.mark.parametrize("name", case_names(sharding_cases))
def test_sharding(sharded, name):
    for result in sharded:
        assert result[name] is None, result[name]


@pytest.fixture(scope="module", params=[pytest.param("xla", marks=needs_xla), "launch"])
def habits(request):
    return on_xla("habit_cases", "2") if request.param == "xla" else launched("habit_cases", 2)


@needs_hub
@pytest.mark.parametrize("name", case_names(habit_cases))
def test_on_several_devices(habits, name):
    for result in habits:
        assert result[name] is None, result[name]


@needs_hub
@pytest.mark.parametrize("name", case_names(habit_cases))
def test_on_the_cpu(name):
    getattr(habit_cases, name)(Accelerator("cpu", "fp32"))


@needs_xla
def test_loading_sends_each_core_only_its_part():
    program = """
from kit.pytorch import Accelerator
from tests.pretrained.sharding_cases import loading_sends_each_core_only_its_part
loading_sends_each_core_only_its_part(Accelerator("xla"))
"""
    done = run_python("-c", program, CPU_NUM_DEVICES="8")
    assert done.returncode == 0, done.stderr


@needs_xla
def test_xlas_plan_keeps_rows_split_and_shrinks_with_sharding_and_checkpointing():
    program = """
import json, tempfile
from benchmarks import memory
from kit.pytorch import Accelerator
memory.LAYERS = 4
with tempfile.TemporaryDirectory() as folder:
    memory.dump_programs(folder)
    acc = Accelerator("xla")
    ways = [(200, False, False), (200, True, False), (8000, True, False), (8000, True, True)]
    print(json.dumps([memory.planned(acc, folder, *way) for way in ways]))
"""
    done = run_python("-c", program, CPU_NUM_DEVICES="8")
    assert done.returncode == 0, done.stderr
    (whole, sharded, kept, recomputed), texts, _ = zip(*json.loads(done.stdout), strict=True)
    assert sharded < whole / 3
    assert recomputed < 0.85 * kept
    for text, rows in zip(texts, (200, 200, 8000, 8000), strict=True):
        assert f"f32[{rows // 8},1024]" in text
        assert f"f32[{rows}," not in text
