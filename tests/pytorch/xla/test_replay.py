import pytest

from tests.isolated import Worker, cases
from tests.pytorch.xla import replay_cases, soundness_cases
from tests.pytorch.xla.support import needs_xla

WORKERS = {cores: Worker(KIT_DEVICE="xla", CPU_NUM_DEVICES=cores) for cores in ("1", "4")}


@needs_xla
@pytest.mark.parametrize("case", cases(replay_cases))
@pytest.mark.parametrize("cores", WORKERS)
def test_replay(cores, case):
    WORKERS[cores].run(case)


@needs_xla
@pytest.mark.parametrize("case", cases(soundness_cases))
def test_replay_equals_tracing(case):
    WORKERS["4" if "gradients" in case.__name__ else "1"].run(case)
