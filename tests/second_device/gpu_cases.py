"""What must hold on a GPU. The process has two of them."""

import functools
import gc
import math
import tempfile
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit.errors import KitError
from kit.pytorch import Accelerator, check_fit, launch
from kit.trainer.training import extensions
from tests.pytorch.pretrained.tiny import library
from tests.pytorch.problem import BATCH, difference, make_data, make_model, take_step, train
from tests.second_device.plugin import counting, counts
from tests.trainer import xla_cases
from tests.trainer.programs import weights


def waits(counted):
    """Return how often a GPU would have made the host wait."""
    return counted.reads + counted.blocking_uploads + counted.waits


def case_the_stand_in_refuses_and_counts_as_cuda_does():
    x = torch.ones(3, device="gpu")
    for other in (torch.ones(3), torch.ones(3, device="gpu:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with counting() as counted:
        x.sum().item(), x.cpu(), x[x > 0], x.nonzero(), torch.ones(3).to("gpu"), x * torch.tensor(2.0)
    assert (counted.reads, counted.blocking_uploads) == (4, 1), counted
    before = torch.get_rng_state()
    assert F.dropout(torch.ones(99, device="gpu")).unique().tolist() == [0, 2]
    assert torch.equal(torch.get_rng_state(), before)
    with torch.autocast("gpu", torch.float16):
        assert ((x @ x.outer(x)).dtype, x.half().softmax(0).dtype) == (torch.float16, torch.float32)


def case_the_device_is_chosen_and_described():
    assert repr(Accelerator()) == (
        "Device: gpu (a stand-in on the CPU), 1 device, fp16. `kit.pytorch.launch` would use all 2"
    )
    with pytest.raises(KitError, match="torch sees 2 GPUs"):
        Accelerator("gpu:2")


def case_the_second_gpu_is_the_one_that_is_seeded_used_and_waited_for():
    first = torch.gpu.get_rng_state(0)
    draws = [torch.rand(3, device=Accelerator("gpu:1", seed=seed).device).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.gpu.get_rng_state(0), first)
    acc = Accelerator("gpu:1")
    assert train(acc, make_model(), acc.batches(make_data(), BATCH))[0].weight.device.index == 1
    acc.wait()
    assert counts().last_waited == 1
    assert Accelerator().device.index == 0


def _after_adding_a_group(model, optimizer):
    optimizer.add_param_group({"params": model[0].parameters()})


def _after_adding_a_group_that_is_not_fused(model, optimizer):
    optimizer.add_param_group({"params": model[0].parameters(), "foreach": True})


def _after_loading_a_cpus_state(model, optimizer):
    plain = torch.optim.AdamW(make_model()[4].parameters())
    for parameter in plain.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    plain.step()
    optimizer.load_state_dict(plain.state_dict())


def case_fp16_adam_survives_new_groups_and_loaded_states_without_waiting():
    for change in (
        _after_adding_a_group,
        _after_adding_a_group_that_is_not_fused,
        _after_loading_a_cpus_state,
    ):
        results = []
        for acc in (Accelerator("cpu", "fp32"), Accelerator(precision="fp16")):
            model, batch = make_model(), acc.shard(make_data())
            model, optimizer = acc.prepare(model, torch.optim.AdamW(model[4].parameters(), eps=0.01))
            take_step(acc, model, optimizer, *batch)
            change(model, optimizer)
            take_step(acc, model, optimizer, *batch)
            with counting() as counted:
                take_step(acc, model, optimizer, *batch)
            results.append(model)
        assert difference(*results) < 1e-5 < 1e-3 < difference(model, make_model()), change
        assert waits(counted) == (change is _after_adding_a_group_that_is_not_fused), change


def case_fp16_skips_an_overflow_and_restores_its_scale():
    acc, model = Accelerator(), make_model()
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    x, y = acc.shard(make_data())
    take_step(acc, model, optimizer, x * math.inf, y, clip_norm=1.0)
    assert difference(model, make_model()) == 0
    resumed = Accelerator()
    resumed.load_state_dict(acc.state_dict())
    assert resumed.state_dict()["scaler"]["scale"] == 2**15


def case_the_waits_of_fit_do_not_grow_with_its_steps():
    def count(rows, **options):
        acc, model, data = Accelerator("gpu:0"), make_model(nn.BatchNorm2d), make_data(rows)
        options |= {
            "processes": 1,
            "scheduler": "cosine",
            "clip_norm": 1.0,
            "ema": 0.9,
            "validation": make_data(8),
        }
        with counting() as counted:
            acc.fit(model, data, loss=F.cross_entropy, epochs=2, batch_size=4, verbose=False, **options)
        return waits(counted)

    assert count(8) == count(40)
    assert count(16, accumulate=2) == count(48, accumulate=2)


def case_the_trainer_equals_the_cpu_and_waits_only_when_an_epoch_ends():
    trainers, seen = [], []
    for name in ("cpu", "gpu"):
        with tempfile.TemporaryDirectory() as out:
            trainers.append(trainer := xla_cases.evaluated(out, Accelerator(name, "fp32"), loader=True))
            trainer.extend(extensions.ProgressBar())
            trainer.extend(lambda t: seen.append((t.updater.is_new_epoch, waits(counts()))), priority=-200)
            seen.clear()
            trainer.run()
    torch.testing.assert_close(*map(weights, trainers), check_device=False)
    torch.testing.assert_close(*map(xla_cases.log_of, trainers), rtol=1e-5, atol=1e-6)
    grown = {now - then for (_, then), (ends, now) in pairwise(seen) if not ends}
    assert grown == {0}, seen


def case_data_that_is_changed_between_epochs_arrives_changed():
    x = torch.zeros(4, 2)
    batches = Accelerator().batches((x, x.numpy()), 4)
    for expected in (0, 8):
        assert [part.sum().item() for part in next(iter(batches))] == [expected] * 2
        x += 1


def case_a_returned_model_is_not_copied_on_the_device():
    model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 500), nn.BatchNorm1d(500), nn.LSTM(500, 2))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    acc = Accelerator()
    acc.prepare(model)
    with counting() as counted:
        returned = launch(lambda acc: model, 1, device=acc)
    assert counted.peak_bytes == 0
    assert difference(returned, model) == 0
    assert returned[1].weight is returned[0].weight
    assert [each.requires_grad for each in returned[1].parameters()] == [True, False]
    assert returned(torch.arange(3))[0].is_cpu
    assert not model[0].weight.is_cpu


def case_check_fit_is_close_to_what_the_device_holds():
    gc.collect()
    acc, before, x = Accelerator(precision="fp32"), counts().bytes, torch.ones(512, 128)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(128, 128), nn.Tanh())))
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    need = check_fit(model, optimizer, acc.shard(x), lambda x: model(x).mean(), precision="fp32")["T4"].need
    with counting():
        for _ in range(2):
            optimizer.zero_grad()
            acc.backward(model(acc.shard(x)).mean())
            acc.step(optimizer)
    assert sum(need) == pytest.approx(counts().peak_bytes - before, rel=0.1)


def case_a_loaded_model_looks_for_no_hub_kernels():
    hub = library("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        hub.LlamaModel(hub.LlamaConfig(vocab_size=9, **sizes)).save_pretrained(folder)
        model = Accelerator().prepare(hub.AutoModel.from_pretrained(folder))
    with mock.patch.object(type(model), "set_use_kernels", side_effect=AssertionError("It looked.")):
        model.train().eval()


def _loss(class_weights, device, scores, labels):
    return F.cross_entropy(scores, labels, class_weights) * torch.ones(1, device=device).sum()


def fit_uses_both_gpus_with_a_loss_whose_tensors_are_on_the_first():
    acc, data, models = Accelerator(precision="fp32"), make_data(), [make_model(), make_model()]
    loss = functools.partial(_loss, torch.tensor([1.0, 2, 5], device=acc.device), acc.device)
    with tempfile.TemporaryDirectory() as folder:

        def note_device(batch):
            Path(folder, str(batch[0].device)).touch()
            return batch

        for model, processes in zip(models, (1, None), strict=True):
            options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "shuffle": False, "epochs": 2}
            acc.fit(
                model, data, loss=loss, batch_size=BATCH, processes=processes, augment=note_device, **options
            )
        assert {path.name for path in Path(folder).iterdir()} == {"gpu:0", "gpu:1"}
    assert difference(*models) < 1e-5 < 0.01 < difference(models[1], make_model())
