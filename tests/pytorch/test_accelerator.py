import copy
import math
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from kit.errors import KitError
from kit.pytorch import Accelerator, pad_to_bucket, private, selfcheck
from kit.pytorch.backend import fuse
from kit.pytorch.tpu.backend import defer_and_fuse
from tests.isolated import cases, run_python
from tests.pytorch import any_device_cases
from tests.pytorch.problem import difference, make_data, make_model, make_optimizer, take_step, train_plainly


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("KIT_DEVICE", "cpu")


@pytest.mark.parametrize("case", cases(any_device_cases))
def test_on_the_cpu(case):
    case()


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.integers(1, 40), st.integers(1, 50), st.booleans(), st.sampled_from([np.arange, torch.arange, range])
)
def test_an_epoch_holds_every_row_once(rows, batch_size, shuffle, make):
    batches = Accelerator("cpu").batches(make(rows), batch_size, shuffle)
    served = list(batches)
    assert len(served) == len(batches)
    assert all(len(batch) == batch_size for batch in served[:-1])
    order = torch.cat(served).tolist()
    assert (sorted(order) if shuffle else order) == list(range(rows))


def test_each_epoch_has_a_new_order_that_only_the_seed_decides():
    def orders(seed, disturb):
        acc = Accelerator(seed=seed)
        torch.rand(disturb)
        return [next(iter(acc.batches(torch.arange(30), 30, shuffle=True))).tolist() for _ in range(2)]

    assert orders(0, 1) == orders(0, 5) != orders(1, 1)
    assert orders(0, 1)[0] != orders(0, 1)[1]


def test_seed_none_leaves_the_generators_alone():
    before = torch.get_rng_state()
    Accelerator(seed=None)
    assert torch.equal(torch.get_rng_state(), before)


def test_changing_a_batch_does_not_change_the_data():
    data = torch.ones(4)
    for batch in Accelerator().batches(data, 2):
        batch.zero_()
    assert data.tolist() == [1, 1, 1, 1]


def test_awkward_arrays_read_like_plain_ones():
    backwards = np.arange(4.0)[::-1]
    backwards.flags.writeable = False
    data = {"x": backwards, "y": [1, 2, 3, 4], "z": np.arange(4, dtype=">f4")}
    (batch,) = Accelerator().batches(data, 3, drop_last=True)
    assert {key: (value.tolist(), value.dtype) for key, value in batch.items()} == {
        "x": ([3, 2, 1], torch.float32),
        "y": ([1, 2, 3], torch.int64),
        "z": ([0, 1, 2], torch.float32),
    }


def test_image_scaling_keeps_nchw_and_can_be_turned_off():
    images = torch.full((2, 3, 8, 8), 51, dtype=torch.uint8)
    (scaled,), (raw,) = (Accelerator().batches(images, 2, scale_images=on) for on in (True, False))
    torch.testing.assert_close(scaled, torch.full((2, 3, 8, 8), 0.2))
    assert torch.equal(raw, images)


def test_a_stream_is_batched_in_its_own_order():
    class Counting(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert [batch.tolist() for batch in Accelerator().batches(Counting(), 2)] == [[0, 1], [2, 3], [4]]


def test_a_loader_of_tensors_gives_its_own_batches_without_reading_single_rows(monkeypatch):
    acc = Accelerator()
    loader = DataLoader(
        TensorDataset(torch.rand(11, 4, 3).transpose(1, 2), torch.arange(11)), 4, shuffle=True
    )
    torch.manual_seed(3)
    expected = list(loader), torch.rand(())
    monkeypatch.delattr(TensorDataset, "__getitem__")
    torch.manual_seed(3)
    served = list(acc.prepare(loader)), torch.rand(())
    torch.testing.assert_close(served, expected, atol=0, rtol=0, check_stride=True)


def test_a_distributed_sampler_is_undone_and_reshuffles():
    loader = DataLoader(range(9), 4, sampler=DistributedSampler(range(9), num_replicas=2, rank=1))
    prepared = Accelerator().prepare(loader)
    first, second = (torch.cat(list(prepared)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second


def test_fp16_scales_the_loss_and_clips_the_true_gradients():
    acc, data, model = Accelerator(precision="fp16"), make_data(16), make_model()
    optimizer = make_optimizer(model)
    for _ in range(2):
        take_step(acc, model, optimizer, *data, clip_norm=0.5)
    assert difference(model, make_model()) > 0.005
    assert difference(model, train_plainly(make_model(), [data], clip_norm=0.5)) < 1e-3


def test_fp16_skips_an_overflowing_step_for_two_optimizers_and_halves_the_scale_once():
    acc, (x, y), model = Accelerator(precision="fp16"), make_data(16), make_model()
    acc.backward(F.cross_entropy(model(x), y) * float("inf"))
    for part in (model[0], model[4]):
        optimizer = make_optimizer(part)
        acc.unscale(optimizer)
        acc.step(optimizer, clip_norm=1.0)
    assert difference(model, make_model()) == 0
    assert acc.state_dict()["scaler"]["scale"] == 2.0**15


@pytest.mark.parametrize("calls", ["buus", "bubus", "bubs", "buzbus", "bsbs", "bobs", "buobs"])
def test_fp16_gradients_are_unscaled_once_in_any_order_of_calls(calls):
    def run(precision):
        acc, (x, y), model = Accelerator(precision=precision), make_data(16), make_model()
        optimizer, other = acc.prepare(make_optimizer(model[0]), make_optimizer(model[4]))
        if precision == "fp16":  # The scale changes at every chance.
            acc._strategy.scaler._scaler.set_growth_interval(1)
        actions = {
            "b": lambda: acc.backward(F.cross_entropy(model(x), y)),
            "u": lambda: acc.unscale(optimizer),
            "z": optimizer.zero_grad,
            "s": lambda: acc.step(optimizer, clip_norm=1e9),
            "o": lambda: acc.step(other),
        }
        for call in calls:
            actions[call]()
        return model

    assert difference(run("fp16"), run("fp32")) < 1e-6 < difference(run("fp32"), make_model())


def test_fp16_refuses_a_bare_backward():
    model = make_model()
    model(make_data()[0]).sum().backward()
    with pytest.raises(KitError, match=r"acc\.backward\(loss\)"):
        Accelerator(precision="fp16").step(make_optimizer(model))


def test_compile_leaves_a_step_as_it_is_on_an_eager_device():
    assert Accelerator().compile(take_step) is take_step


def test_channels_last_is_opt_in():
    for on in (False, True):
        weight = Accelerator(channels_last=on).prepare(torch.nn.Conv2d(3, 4, 3)).weight
        assert weight.is_contiguous(memory_format=torch.channels_last) == on


def test_fp16_with_a_fused_optimizer_skips_an_overflow_without_reading_a_value():
    acc, model = Accelerator(precision="fp16"), make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    fuse(optimizer)
    images, labels = make_data()
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError("waited")):
        take_step(acc, model, optimizer, images * math.inf, labels)
        unchanged = copy.deepcopy(model)
        for _ in range(6):
            take_step(acc, model, optimizer, images, labels, clip_norm=1.0)
    assert difference(unchanged, make_model()) == 0 < difference(model, make_model()) < 0.01


@pytest.mark.parametrize(
    ("mode", "variable", "expected"),
    [("never", "", "fuse"), ("blocking", "", "blocking"), ("never", "0", "never")],
)
def test_torchtpu_fuses_unless_the_user_chose_a_mode(monkeypatch, mode, variable, expected):
    monkeypatch.setenv("TORCH_TPU_DEFER_AND_FUSE", variable)
    modes = SimpleNamespace(DEFER_NEVER="never", DEFER_AND_FUSE="fuse")
    defer_and_fuse(tpu := SimpleNamespace(EagerMode=modes, eager_mode=mode))
    assert tpu.eager_mode == expected


def test_a_torch_that_lacks_a_private_name_is_announced(monkeypatch):
    assert private.missing() == []
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    private.warn_if_changed.cache_clear()
    with pytest.warns(RuntimeWarning, match="lacks torch.cpu:_is_avx512_bf16_supported.*Update the kit"):
        Accelerator("cpu", "fp32")


def test_a_fused_optimizer_takes_the_same_steps():
    models = make_model(), make_model()
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    fuse(optimizers[0])
    for model, optimizer in zip(models, optimizers, strict=True):
        take_step(Accelerator(precision="fp32"), model, optimizer, *make_data())
    assert optimizers[0].param_groups[0]["fused"]
    assert difference(*models) < 1e-6 < difference(models[0], make_model())


def test_a_failed_save_keeps_the_old_file(tmp_path):
    acc, path = Accelerator(), tmp_path / "model.pth"
    acc.save({"epoch": 1}, path)
    with pytest.raises(TypeError, match="pickle"):
        acc.save({"epoch": (n for n in range(2))}, path)
    assert (torch.load(path), list(tmp_path.iterdir())) == ({"epoch": 1}, [path])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda acc: Accelerator("gpu0"), "Unknown device 'gpu0'"),
        (lambda acc: Accelerator(precision="half"), "Unknown precision"),
        (lambda acc: Accelerator("cuda:63"), "'cuda:63' is missing"),
        (lambda acc: acc.batches(torch.ones(3), 0), "at least 1"),
        (lambda acc: acc.batches(torch.ones(0), 1), "no rows"),
        (lambda acc: acc.batches(torch.ones(3), 4, drop_last=True), "leaves nothing"),
        (lambda acc: acc.batches(np.array(["a"]), 1), "numeric array"),
        (lambda acc: acc.batches(DataLoader([1]), 1), "acc.prepare"),
        (lambda acc: acc.prepare(TensorDataset(torch.ones(1))), "acc.batches"),
        (lambda acc: acc.step(make_optimizer(make_model()), clip_norm=0), "above 0"),
        (lambda acc: acc.load_state_dict({"version": 2}), "update the kit"),
        (lambda acc: pad_to_bucket([[1, 2, 3]], (2,)), "3 entries, but the longest bucket holds 2"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError, KitError), match=message):
        call(Accelerator())


def test_pad_to_bucket_takes_the_shortest_that_fits():
    padded, mask = pad_to_bucket([[], [7, 8, 9], [5]], (8, 2, 4), value=-1)
    assert padded.tolist() == [[-1, -1, -1, -1], [7, 8, 9, -1], [5, -1, -1, -1]]
    assert padded.dtype == torch.int64
    assert torch.equal(mask, padded != -1)


def test_profile_finds_slow_data(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow_collate(examples):
        now[0] += 0.5
        return torch.utils.data.default_collate(examples)

    acc, model = Accelerator(), make_model()
    optimizer = make_optimizer(model)
    loader = acc.prepare(DataLoader(TensorDataset(*make_data(12)), 4, collate_fn=slow_collate))
    with acc.profile() as report:
        for x, y in loader:
            take_step(acc, model, optimizer, x, y)
    assert any_device_cases.found(report) == [("data", "for x, y in loader:")]
    assert report.data_seconds == 1.5


def test_the_variable_alone_shortens_the_batches_and_the_trainer(tmp_path):
    program = """
from kit.pytorch import Accelerator
from tests.pytorch.problem import *
acc = Accelerator()
model = make_model()
train(acc, model, acc.batches(make_data(), 2))
print("steps", acc._strategy.steps)

from kit.trainer import iterators, training
from kit.trainer.training import extensions
rows = list(torch.ones(100, 2))
class Loss(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()
model = Loss(2, 1)
updater = training.StandardUpdater(
    iterators.SerialIterator(rows, 2), torch.optim.SGD(model.parameters(), 0.1), model
)
trainer = training.Trainer(updater, (9, "epoch"), out=OUT)
trainer.extend(lambda t: print("epoch ends at", t.updater.iteration), trigger=(1, "epoch"), name="a")
trainer.extend(extensions.snapshot())
trainer.run()
print("went on")
"""
    done = run_python("-c", program.replace("OUT", repr(str(tmp_path))), KIT_MAX_STEPS="3")
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith(("steps", "epoch", "went"))]
    assert lines == ["steps 6", "epoch ends at 3", "went on"]
    assert done.stdout.count("Profile of 3 steps") == 2
    assert not list(tmp_path.glob("snapshot*"))


def test_the_training_check_passes_here_and_fails_when_training_is_wrong(capsys, monkeypatch):
    assert selfcheck.main() == 0
    monkeypatch.setattr(Accelerator, "backward", lambda self, loss: (loss * 0.5).backward())
    assert selfcheck.main() == 1
    assert "FAILED equals plain PyTorch" in capsys.readouterr().out


def test_a_seed_that_the_user_has_set_is_respected():
    program = """
import random, numpy as np, torch
from kit.pytorch import Accelerator
def draws(acc):
    model = torch.nn.Linear(1, 1)
    acc.step(acc.prepare(torch.optim.SGD(model.parameters(), 0.1)))
    return torch.initial_seed(), next(iter(acc.batches(torch.arange(99), 1, shuffle=True))).item()
first = draws(Accelerator())
torch.manual_seed(7)  # A later cell's seed, which running all cells again must not inherit.
acc = Accelerator(seed=None)
draws(acc)
assert draws(Accelerator()) == first == draws(Accelerator(seed=0))
for seed in (1, 2, 2, 2**40):
    for builds_first in (False, True):
        torch.manual_seed(seed)
        torch.rand(int(builds_first))
        assert draws(Accelerator()) == draws(Accelerator(seed=seed)) != first
random.seed(5), np.random.seed(6)
Accelerator()
assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(6).rand())
Accelerator()
assert (random.random(), np.random.rand()) == (random.Random(2**40).random(), np.random.RandomState(0).rand())
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr
