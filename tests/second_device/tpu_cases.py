"""What must hold on TorchTPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit.pytorch import Accelerator
from tests.pytorch.pretrained.tiny import bert, gpt
from tests.pytorch.problem import make_data, make_model, make_optimizer, take_step
from tests.second_device.plugin import counting, counts


def case_any_registered_tpu_is_accepted():
    assert repr(Accelerator("tpu")) == "Device: tpu (a stand-in on the CPU), 1 device, bf16"


def case_the_stand_in_checks_no_bounds():
    table = torch.ones(3, 2, device="tpu")
    assert table.index_select(0, torch.tensor([7], device="tpu")).shape == (1, 2)


def case_each_step_is_one_graph_that_compiles_once_and_reads_nothing():
    acc, model, seen = Accelerator(), make_model(nn.BatchNorm2d), []
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    for x, y in acc.batches(make_data(80), 8):
        take_step(acc, model, optimizer, x, y, clip_norm=1.0)
        seen.append(counts())
    assert (seen[-1].cuts - seen[2].cuts, seen[-1].graphs, seen[-1].reads) == (
        7,
        seen[2].graphs,
        seen[0].reads,
    )


def case_no_graph_grows_with_the_data():
    def longest(rows):
        acc, model, data = Accelerator(), make_model(), make_data(rows)
        with counting():
            acc.fit(model, data, loss=F.cross_entropy, batch_size=4, epochs=1, validation=data, verbose=False)
            acc.predict(model, data[0], 4)
            sum(model(x).sum() for x, _ in acc.batches(data, 4))
        return counts().longest_graph

    assert longest(8) == longest(400)


def case_endless_compiling_is_reported():
    def run(lengths):
        acc, model = Accelerator(), nn.Embedding(3, 2)
        model, optimizer = acc.prepare(model, make_optimizer(model))
        for length in lengths:
            acc.backward(model(acc.shard(torch.ones(2, length, dtype=torch.long))).mean())
            acc.step(optimizer)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run([5] * 12)
    with pytest.warns(RuntimeWarning, match="keeps compiling"):
        run(range(30, 42))


def case_a_label_out_of_range_is_found_in_inference_mode():
    acc = Accelerator()
    scores, labels = acc.shard((torch.ones(2, 3), torch.tensor([0, 3])))
    with torch.inference_mode():
        F.cross_entropy(scores + 1, labels + 0)
    with pytest.raises(IndexError, match="A label is 3"):
        acc.wait()


def case_an_attention_mask_is_not_read():
    acc = Accelerator()
    model, tokens = acc.prepare(bert()), acc.shard(torch.ones(2, 4, dtype=torch.long))
    with counting() as counted:
        model(tokens, attention_mask=tokens)
    assert counted.reads == 0


def case_generation_from_other_inputs_takes_the_plain_way():
    model = gpt().eval()
    inputs = {"inputs_embeds": model.transformer.wte(torch.tensor([[5, 9]])).detach()}
    expected = model.generate(**inputs, max_new_tokens=3)
    assert Accelerator(precision="fp32").generate(model, inputs, 3).tolist() == expected.tolist()
