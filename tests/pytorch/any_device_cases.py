"""What must hold on every device. `KIT_DEVICE` chooses it."""

import collections
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kit.pytorch import Accelerator, launch, pad_to_bucket
from kit.pytorch.nested import to_cpu
from tests.pytorch.problem import (
    BATCH,
    ROWS,
    difference,
    in_order,
    make_data,
    make_model,
    make_optimizer,
    take_step,
    train,
    train_plainly,
)

Pair = collections.namedtuple("Pair", "x y")


def exact():
    return Accelerator(precision="fp32")


def case_equals_plain_pytorch_on_prime_sizes():
    acc, data = exact(), make_data()
    trained = train(acc, make_model(), acc.batches(data, BATCH))
    assert difference(trained, make_model()) > 0.01
    assert difference(trained, train_plainly(make_model(), in_order(data))) < 1e-5


def case_batch_norm_sees_the_global_batch():
    acc, data = exact(), make_data()
    trained = train(acc, make_model(nn.BatchNorm2d), acc.batches(data, BATCH))
    expected = make_model(nn.BatchNorm2d)
    variances = []
    expected[1].register_forward_pre_hook(
        # torch_xla averages the biased variance into its running one, and torch the unbiased.
        lambda _, args: variances.append(args[0].detach().var((0, 2, 3), unbiased=acc.device.type != "xla"))
    )
    train_plainly(expected, in_order(data))
    expected[1].running_var.fill_(1)
    for variance in variances:
        expected[1].running_var.lerp_(variance, 0.1)
    assert difference(trained, expected) < 1e-5


def case_clipping():
    acc, data = exact(), make_data()
    clipped = train_plainly(make_model(), in_order(data), clip_norm=0.1)
    assert difference(clipped, train_plainly(make_model(), in_order(data))) > 0.01
    assert difference(train(acc, make_model(), acc.batches(data, BATCH), clip_norm=0.1), clipped) < 1e-5


def case_accumulation_equals_one_large_batch():
    acc, data, model = exact(), make_data(2 * BATCH), make_model()
    model, optimizer = acc.prepare(model, make_optimizer(model))
    for x, y in acc.batches(data, BATCH):
        acc.backward(F.cross_entropy(model(x), y) / 2)
    acc.step(optimizer)
    assert difference(model, train_plainly(make_model(), [data], epochs=1)) < 1e-5


def case_optimizer_follows_the_model_in_any_order():
    data = make_data(BATCH)
    expected = train_plainly(make_model(), [data], epochs=1)
    for arrange in (
        lambda acc, model, optimizer: acc.prepare(optimizer, model),
        lambda acc, model, optimizer: (acc.prepare(optimizer), acc.prepare(model)),
        lambda acc, model, optimizer: acc.prepare(model),
        lambda acc, model, optimizer: acc.prepare(model.to(acc.device), optimizer),
        lambda acc, model, optimizer: acc.prepare(acc.prepare(model, optimizer)[0].cpu()),
    ):
        acc, model = exact(), make_model()
        optimizer = make_optimizer(model)
        arrange(acc, model, optimizer)
        take_step(acc, model, optimizer, *acc.shard(data))
        assert difference(model, expected) < 1e-5


def case_momentum_survives_the_move():
    data, model = make_data(BATCH), make_model()
    optimizer = make_optimizer(model)
    take_step(Accelerator("cpu", "fp32"), model, optimizer, *data)
    acc = exact()
    take_step(acc, *acc.prepare(model, optimizer), *acc.shard(data))
    assert difference(model, train_plainly(make_model(), [data])) < 1e-5


def case_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    other = nn.Linear(4, 5)
    model[1].weight = other.weight = model[0].weight
    acc = exact()
    model, other, optimizer = acc.prepare(model, other, make_optimizer(model))
    assert model[0].weight is model[1].weight is other.weight is optimizer.param_groups[0]["params"][0]
    assert model[0].weight.device.type == acc.device.type


def case_loaders_keep_their_structure():
    acc = exact()
    for make in (lambda x: (x, 1), lambda x: [x, 1], lambda x: Pair(x, 1), lambda x: {"x": x, "name": "a"}):
        loader = DataLoader([make(torch.full((2,), i, dtype=torch.uint8)) for i in range(5)], 3)
        prepared = acc.prepare(loader)
        assert (len(prepared), prepared.batch_size) == (2, 3)
        for got, expected in zip(prepared, loader, strict=True):
            key = "x" if isinstance(expected, dict) else 0
            assert type(got) is type(expected)
            assert got[key].device.type == acc.device.type
            assert torch.equal(got[key].cpu(), expected[key])


def case_uint8_images_become_float_nchw():
    images = np.random.default_rng(0).integers(256, size=(5, 6, 7, 3), dtype=np.uint8)
    acc = exact()
    ((x, y),) = acc.batches((images, np.arange(5, dtype=np.uint8)), 8)
    torch.testing.assert_close(x.cpu(), torch.tensor(images.transpose(0, 3, 1, 2) / 255).float())
    assert x.is_contiguous()
    assert y.dtype == torch.int64


def case_predict_returns_every_row_in_order_from_one_shape():
    acc, (x, y) = exact(), make_data()
    model = make_model(nn.BatchNorm2d)
    expected = model.eval()(x).detach()
    shapes = set()
    model.train().register_forward_pre_hook(lambda _, args: shapes.add(args[0].shape))
    shuffled = DataLoader(TensorDataset(x, y), 8, shuffle=True, drop_last=True)
    for inputs in (
        x,
        x.numpy(),
        (x,),
        {"input": x},
        TensorDataset(x, y),
        list(zip(x, y, strict=True)),
        shuffled,
    ):
        if isinstance(inputs, dict):
            scores = acc.predict(make_model(nn.BatchNorm2d), inputs, BATCH)
        else:
            scores = acc.predict(model, inputs, BATCH)
        assert (scores.shape, scores.dtype, scores.device.type) == ((ROWS, 3), torch.float32, "cpu")
        torch.testing.assert_close(scores, expected)
    assert shapes == {(BATCH, 1, 6, 6)}
    assert model.training
    torch.testing.assert_close(acc.predict(model, x[:1], BATCH), expected[:1])


def case_predict_gives_each_layer_its_mode_back_through_train():
    class MergesForEvaluation(nn.Identity):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(nn.Linear(2, 2), MergesForEvaluation(), nn.BatchNorm1d(2).eval())
    acc = Accelerator()
    acc.predict(acc.prepare(model), torch.ones(3, 2), BATCH)
    assert [layer.training for layer in model] == [True, True, False]
    assert not model[1].merged


def case_bf16_autocast_keeps_float32_weights():
    acc, data = Accelerator(precision="bf16"), make_data(BATCH)
    model = train(acc, make_model(), acc.batches(data, BATCH))
    with acc.autocast():
        assert model(acc.shard(data)[0]).dtype == torch.bfloat16
    assert model[0].weight.dtype == torch.float32
    assert 0 < difference(model, train_plainly(make_model(), [data])) < 0.01


def with_dropout():
    return make_model(lambda _: nn.Dropout(0.5))


def case_the_seed_decides_dropout():
    def run(seed):
        model = with_dropout()
        acc = Accelerator(precision="fp32", seed=seed)
        return train(acc, model, acc.batches(make_data(BATCH), BATCH))

    assert difference(run(1), run(1)) == 0
    assert difference(run(1), run(2)) > 0


def case_manual_seed_serves_as_a_worker_init_fn():
    acc = exact()
    loader = DataLoader(
        [0],
        collate_fn=lambda _: torch.initial_seed(),
        num_workers=1,
        worker_init_fn=acc.manual_seed,
        timeout=120,
    )
    assert list(loader) == [0]


def case_resuming_from_a_file_is_exact():
    def run(acc, model, optimizer, epochs):
        for _ in range(epochs):
            for x, y in acc.batches(make_data(2 * BATCH), BATCH, shuffle=True):
                take_step(acc, model, optimizer, x, y)

    def start(seed):
        model = with_dropout()
        acc = Accelerator(precision="fp32", seed=seed)
        return acc, *acc.prepare(model, make_optimizer(model))

    straight = start(0)
    run(*straight, 2)
    cut = start(0)
    run(*cut, 1)
    with tempfile.TemporaryDirectory() as folder:
        cut[0].save([part.state_dict() for part in cut], Path(folder) / "state.pth")
        resumed = start(9)
        for part, state in zip(resumed, torch.load(Path(folder) / "state.pth"), strict=True):
            part.load_state_dict(state)
    run(*resumed, 1)
    assert difference(resumed[1], straight[1]) == 0


def case_saved_files_hold_cpu_tensors_and_plain_values():
    acc = exact()
    model = acc.prepare(make_model())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "new" / "model.pth"
        acc.save({"model": model.state_dict(), "score": np.float64(0.5), "order": np.arange(3)}, path)
        assert b"xla" not in path.read_bytes().lower().partition(b"byteorder")[0]
        saved = torch.load(path)
    assert all(tensor.is_cpu for tensor in saved["model"].values())
    assert (saved["score"], saved["order"].tolist()) == (0.5, [0, 1, 2])


def case_saved_values_open_plainly_and_tied_weights_are_stored_once():
    acc, model = exact(), nn.Sequential(nn.Embedding(500, 40), nn.Linear(40, 500, bias=False))
    model[1].weight = model[0].weight
    history = collections.defaultdict(list, {np.int64(1): [np.float32(0.5)]})
    others = [
        np.array(["cat", "dog"]),
        Path("a"),
        np.array([Path("b"), 1]),
        np.datetime64("2020-01-02"),
        history,
    ]
    with tempfile.TemporaryDirectory() as folder:
        acc.save([acc.prepare(model).state_dict(), *others], path := Path(folder) / "model.pth")
        (state, *loaded), size = torch.load(path), path.stat().st_size
        with pytest.warns(UserWarning, match="weights_only=False.*Pair"):
            acc.save(Pair(1, 2), path)
    assert loaded == [["cat", "dog"], "a", ["b", 1], "2020-01-02", {1: [0.5]}]
    assert torch.equal(state["1.weight"], model[0].weight.cpu())
    assert 80_000 < size < 90_000


def case_a_label_or_token_out_of_range_is_an_error_in_any_batch():
    def run(tokens, labels, convert=lambda y: y):
        acc, model = exact(), nn.Sequential(nn.Embedding(5, 3))
        model, optimizer = acc.prepare(model, make_optimizer(model))
        for x, y in acc.batches((torch.tensor(tokens), torch.tensor(labels)), 8):
            take_step(acc, model, optimizer, x, convert(y))

    fine = [0, 1, 2, -100] * 5
    run([4] * 24, [*fine, 0, 1, 2, 2])
    run([4] * 24, [1, 2, 3] * 8, lambda y: y - 1)
    for tokens, labels, convert in [
        ([4] * 24, [3, 0, 0, 0, *fine], lambda y: y),
        ([4] * 24, [*fine, 0, 0, 0, 3], lambda y: y),
        ([4] * 24, [*fine, 0, 0, 0, -1], lambda y: y.view(-1)),
        ([4] * 24, [*fine, 0, 0, 0, 3.0], lambda y: y.long()),
        ([4] * 24, [1, 2, 3] * 7 + [1, 2, 0], lambda y: y - 1),
        ([4] * 23 + [5], [0] * 24, lambda y: y),
    ]:
        with pytest.raises(IndexError, match=r"out of (bounds|range)|scores 3 classes|entries 0 to 4"):
            run(tokens, labels, convert)


def case_a_label_out_of_range_is_found_in_evaluation_and_in_batches_moved_by_hand():
    acc = exact()
    model = acc.prepare(nn.Embedding(5, 3).requires_grad_(False))
    with pytest.raises(IndexError, match=r"out of range|entries 0 to 4 received the index 7"):
        acc.predict(model, torch.tensor([0, 7, 1]))
    with pytest.raises(IndexError, match=r"out of bounds|A label is -3"):  # noqa: PT012
        F.cross_entropy(model(torch.tensor([0, 1]).to(acc.device)), torch.tensor([0, -3]).to(acc.device))
        acc.state_dict()
    assert acc.predict(model, torch.tensor([4])).shape == (1, 3)


def case_views_of_one_tensor_stay_distinct_on_the_cpu():
    whole = exact().shard(torch.arange(8.0).view(2, 4))[:, :2].contiguous()
    copies = to_cpu([whole[0], whole[1].detach(), whole, whole.t()])
    assert [copy.tolist() for copy in copies] == [[0, 1], [4, 5], [[0, 1], [4, 5]], [[0, 4], [1, 5]]]


def case_launch_on_one_process_returns_the_result_on_the_cpu():
    data = make_data()
    model = launch(lambda acc: train(acc, make_model(), acc.batches(data, BATCH)), precision="fp32")
    assert model[0].weight.is_cpu
    assert difference(model, train_plainly(make_model(), in_order(data))) < 1e-5


def profile(after_forward=lambda loss: None, lengths=(4,) * 6):
    acc = exact()
    model = nn.Sequential(nn.Embedding(3, 2))
    model, optimizer = acc.prepare(model, make_optimizer(model))
    loader = DataLoader([torch.ones(8, length, dtype=torch.long) for length in lengths], batch_size=None)
    with acc.profile() as report:
        for tokens in acc.prepare(loader):
            optimizer.zero_grad()
            loss = model(tokens).mean()
            after_forward(loss)
            acc.backward(loss)
            acc.step(optimizer)
    return report


def found(report):
    return [(finding.kind, finding.line.code) for finding in report.findings]


def case_profile_of_a_clean_loop_is_empty():
    acc, model = exact(), make_model()
    model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters()))
    with acc.profile() as report:
        for _ in range(3):
            for x, y in acc.batches(make_data(), BATCH):
                loss = take_step(acc, model, optimizer, x, y)
            assert loss.item() > 0
            acc.predict(model, make_data()[0], 16)
    assert (report.steps, report.findings) == (9, [])
    assert "Nothing to fix" in str(report)


def case_profile_finds_each_wait():
    def careless(loss):
        value = loss.item()
        print(loss)
        if loss > 1e9:
            return value
        return loss.detach().cpu()

    waits = ["value = loss.item()", "print(loss)", "if loss > 1e9:", "return loss.detach().cpu()"]
    assert found(profile(careless)) == [("wait", code) for code in waits]


def case_profile_finds_changing_shapes():
    report = profile(lengths=(5, 6, 7, 8, 9))
    assert found(report) == [("compile", "loss = model(tokens).mean()")]
    assert "from (8, 6) to (8, 7)" in str(report)


def case_profile_accepts_a_few_buckets():
    assert profile(lengths=(4, 8, 16) * 4).findings == []
    assert profile(lengths=(4, 8) * 5 + (16, 4)).findings == []
    pad_to_bucket([[1]], (17, 18, 19))
    assert profile(lengths=(17, 18, 17, 19)).findings == []


def case_profile_splits_the_time_without_counting_any_twice():
    began = time.perf_counter()
    seconds = profile(lambda loss: time.sleep(0.05), lengths=(21,) * 3).seconds
    assert 0.1 <= seconds["tracing"] <= sum(seconds.values()) <= time.perf_counter() - began
    assert seconds["input"] > 0
    if Accelerator().device.type == "xla":
        assert min(seconds["compiling"], seconds["device"]) > 0


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return index, np.float32(np.random.rand()), os.getpid()


def case_workers_keep_the_order_and_resume_with_the_same_augmentations():
    def epochs(workers, cut=None):
        acc, served = exact(), []
        batches = acc.batches(Noisy(), 4, shuffle=True, workers=workers)
        for number, batch in enumerate(batches):
            served.append(batch)
            if number == cut:
                states = batches.state_dict(), acc.state_dict()
                acc = Accelerator(seed=5)
                batches = acc.batches(Noisy(), 4, shuffle=True, workers=workers)
                batches.load_state_dict(states[0]), acc.load_state_dict(states[1])
                served += batches
                break
        return [torch.cat(column).tolist() for column in zip(*to_cpu([*served, *batches]), strict=True)]

    order, noise, processes = epochs(2)
    assert order == epochs(0)[0]
    assert len(set(noise)) == 42
    assert os.getpid() not in processes
    assert epochs(1, cut=2)[:2] == [order, noise]


def case_large_batches_are_read_ahead_and_still_resume():
    acc, images = (
        exact(),
        np.arange(24, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros((1, 512, 256, 1), "u1"),
    )
    batches = acc.batches(images, 8)
    served = iter(batches)
    assert next(served).shape == (8, 1, 512, 256)
    assert any(thread.name.startswith("kit-input") for thread in threading.enumerate())
    state = batches.state_dict()
    served.close()
    assert not any(thread.name.startswith("kit-input") for thread in threading.enumerate())
    batches.load_state_dict(state)
    assert [round(x.cpu()[0].max().item() * 255) for x in batches] == [8, 16]


def case_bad_data_is_named():
    acc = exact()
    with pytest.raises(ValueError, match=r"\[3, 4\]"):
        acc.batches((torch.zeros(3), torch.zeros(4)), 2)
    with pytest.raises(ValueError, match="not a loss"):
        acc.predict(nn.Flatten(0), torch.zeros(4, 2), 4)
