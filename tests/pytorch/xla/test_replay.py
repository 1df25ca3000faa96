import pytest

from tests.isolated import Worker, cases
from tests.pytorch.xla import replay_cases
from tests.pytorch.xla.support import needs_xla

WORKERS = {cores: Worker(KIT_DEVICE="xla", CPU_NUM_DEVICES=cores) for cores in ("1", "4")}


@needs_xla
@pytest.mark.parametrize("case", cases(replay_cases))
@pytest.mark.parametrize("cores", WORKERS)
def test_replay(cores, case):
    WORKERS[cores].run(case)
