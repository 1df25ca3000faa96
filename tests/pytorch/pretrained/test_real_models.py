"""Published weights, which are downloaded once. The notebooks cover DistilBERT and ResNet-18."""

from importlib.util import find_spec

import pytest

from tests.isolated import run_python

PROGRAM = """
import sys, torch, transformers
from kit.pytorch import Accelerator

def opened(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)

acc, name = Accelerator("xla"), "distilbert/distilgpt2"
words = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
prompts = words(["The cheapest way to train a model is", "Once upon"], padding=True, return_tensors="pt")
model = acc.prepare(opened(name, dtype=torch.float16), shard_weights=True)
acc.generate(model, prompts, 3)
compiles = acc._strategy.backend.compiles()
tokens = acc.generate(model, prompts, 12)
model.save_pretrained(sys.argv[1])
assert acc._strategy.backend.compiles() == compiles <= 4, (compiles, acc._strategy.backend.compiles())
assert tokens.tolist() == opened(sys.argv[1]).generate(**prompts, max_new_tokens=12).tolist()
assert len(set(tokens[0, -12:].tolist())) > 6
"""


def test_distilgpt2_from_half_weights_is_sharded_saved_and_generates_the_cpus_tokens(tmp_path):
    pytest.importorskip("transformers")
    if not find_spec("torch_xla"):
        pytest.skip("needs torch_xla")
    done = run_python("-c", PROGRAM, tmp_path, CPU_NUM_DEVICES="2", XLA_FLAGS=None)
    assert done.returncode == 0, done.stderr
