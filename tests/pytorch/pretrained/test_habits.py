"""Every habit on the CPU, on XLA cores and in several processes."""

from importlib.util import find_spec

import pytest

from kit.pytorch import Accelerator, bucketed
from tests.isolated import Worker, cases
from tests.pytorch.pretrained import habit_cases
from tests.pytorch.pretrained.tiny import tokenizer
from tests.pytorch.xla.support import needs_xla, on_xla

needs_hub = pytest.mark.skipif(
    not all(map(find_spec, ("transformers", "peft", "datasets", "timm"))),
    reason="needs the extra `pretrained`",
)
# The CPU needs a Worker too: an earlier test's import of peft imports torch_xla, which replaces `nn.GRU`.
ONE_CPU, TWO_CORES, TWO_PROCESSES = Worker(), Worker(CPU_NUM_DEVICES="2"), Worker(processes=2)


def on_the_cpu(case):
    case(Accelerator("cpu", "fp32"))


@needs_hub
@pytest.mark.parametrize("case", cases(habit_cases))
def test_on_the_cpu(case):
    ONE_CPU.run(on_the_cpu, case)


@needs_hub
@needs_xla
@pytest.mark.parametrize("case", cases(habit_cases))
def test_on_two_cores(case):
    TWO_CORES.run(on_xla, case)


@needs_hub
@pytest.mark.parametrize("case", cases(habit_cases))
def test_in_two_processes(case):
    TWO_PROCESSES.run(case)


@pytest.mark.parametrize("side", ["left", "right"])
def test_buckets_pad_tokens_masks_and_labels_as_the_tokenizer_does(side):
    hub = pytest.importorskip("transformers")
    words = tokenizer(padding_side=side, model_max_length=100)
    collate = bucketed(hub.DataCollatorForLanguageModeling(words, mlm=False))
    lengths = {collate([words("w5 " * count)])["input_ids"].shape[1] for count in range(1, 101)}
    assert lengths == {32, 64, 100}
    batch, expected = collate([words("w5 w6")]), words("w5 w6", padding="max_length", max_length=32)
    assert all(batch[name][0].tolist() == expected[name] for name in expected)
    assert batch["labels"][0].tolist() == [token or -100 for token in expected["input_ids"]]
    with pytest.raises(ValueError, match="truncate"):
        collate([words("w5 " * 101)])
    with pytest.raises(ValueError, match="tokenizer="):
        bucketed(hub.default_data_collator)
