"""What must hold in every one of several processes. Each case takes the launched Accelerator."""

import functools
import gc
import itertools
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from kit.errors import KitError
from tests.pytorch.batching import positions
from tests.pytorch.problem import (
    BATCH,
    difference,
    in_order,
    make_data,
    make_model,
    make_optimizer,
    train,
    train_plainly,
)

# Two uneven batches, then one with fewer rows than processes.
DATA = make_data(2 * BATCH + 2)


def everyones(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def case_batches_equal_one_process(acc):
    trained = train(acc, make_model(), acc.batches(DATA, BATCH), clip_norm=0.5)
    assert difference(trained, train_plainly(make_model(), in_order(DATA), clip_norm=0.5)) < 1e-5


def case_steps_free_their_tensors_without_a_garbage_collection(acc):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model, optimizer = acc.prepare(model, make_optimizer(model))
    made = []

    def epoch():
        for x, y in acc.batches((torch.ones(36, 4), torch.zeros(36).long()), 6):
            loss = F.cross_entropy(scores := model(x), y)
            acc.backward(loss)
            acc.step(optimizer)
            made.append([weakref.ref(tensor) for tensor in (x, scores, loss)])

    gc.disable()
    try:
        epoch()
        assert [tensor() for step in made[:-1] for tensor in step] == [None] * 15
    finally:
        gc.enable()


def case_a_shuffling_loader_equal_one_process(acc):
    loader = DataLoader(TensorDataset(*DATA), BATCH, shuffle=True)
    trained = train(acc, make_model(), acc.prepare(loader), epochs=3)
    assert difference(trained, train_plainly(make_model(), loader, epochs=3)) < 1e-5


def case_a_stream_equals_one_process(acc):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*DATA, strict=True)

    trained = train(acc, make_model(), acc.batches(Stream(), BATCH))
    assert difference(trained, train_plainly(make_model(), in_order(DATA))) < 1e-5


def case_accumulation_through_submodules_equals_one_process(acc):
    model, data = make_model(), make_data(2 * BATCH)
    model, optimizer = acc.prepare(model, make_optimizer(model))
    for x, y in acc.batches(data, BATCH):
        acc.backward(F.cross_entropy(model[4](model[:4](x)), y) / 2)
    acc.step(optimizer)
    assert difference(model, train_plainly(make_model(), [data], epochs=1)) < 1e-5


def case_two_models_in_turn_and_a_layer_unfrozen_later_stay_in_step(acc):
    first, second = acc.prepare(make_model(), make_model(nn.BatchNorm2d))
    first[0].requires_grad_(False)
    for model in (first, second, first):
        optimizer = make_optimizer(model)
        for x, y in acc.batches(DATA, BATCH):
            optimizer.zero_grad()
            acc.backward(F.cross_entropy(model(x), y))
            acc.step(optimizer)
        first.requires_grad_(True)
    assert not torch.equal(first[0].weight, make_model()[0].weight)
    for model in (first, second):
        assert all(difference(model, other) == 0 for other in everyones(model))


def case_every_example_is_served_once_and_reshuffled(acc):
    sampled = DataLoader(range(10), 4, sampler=DistributedSampler(range(10)))
    for batches in (acc.batches(torch.arange(10), 4, shuffle=True), acc.prepare(sampled)):
        assert len(batches) == 3
        first = torch.cat([acc.gather(batch) for batch in batches]).tolist()
        second = acc.gather(torch.cat(list(batches))).tolist()
        assert sorted(first) == sorted(second) == list(range(10))
        assert first != second


def case_an_endless_sampler_is_split_batch_by_batch(acc):
    loader = acc.prepare(DataLoader(range(5), 4, sampler=itertools.cycle(range(5))))
    assert [acc.gather(batch).tolist() for batch in itertools.islice(loader, 2)] == [
        [0, 1, 2, 3],
        [4, 0, 1, 2],
    ]


def case_means_count_every_example_once(acc):
    batches = acc.batches(torch.arange(10.0) ** 2, 8)
    assert [acc.mean(x.mean()).item() for x in batches] == pytest.approx([17.5, 72.5])
    assert acc.mean(torch.cat(list(batches))).item() == 28.5


def case_shard_splits_names_too(acc):
    batch = acc.shard({"x": torch.arange(4), "names": list("abcd")})
    assert everyones(batch["names"]) == [["a", "b"], ["c"], ["d"]]
    assert acc.gather(batch["x"]).tolist() == [0, 1, 2, 3]


def case_predict_gives_every_process_all_rows(acc):
    model = acc.prepare(make_model())
    for inputs in (DATA[0], DATA[0][:1]):
        torch.testing.assert_close(acc.predict(model, inputs, 16), model(inputs).detach())
    torch.testing.assert_close(acc.predict(model, TensorDataset(*DATA), 16), model(DATA[0]).detach())


def case_randomness_differs_inside_an_epoch_and_agrees_outside(acc):
    inside = [torch.rand(()).item() for _ in range(2) for _ in acc.batches(torch.arange(3), 3)]
    assert len({draw for draws in everyones(inside) for draw in draws}) == 6
    assert len(set(everyones(torch.rand(()).item()))) == 1


def case_only_the_main_process_writes_and_all_can_read_at_once(acc):
    with tempfile.TemporaryDirectory() as folder:
        path = acc.broadcast(Path(folder) / "who.pth")
        acc.save({"main": acc.is_main}, path)
        assert everyones(torch.load(path)) == [{"main": True}] * 3
        if acc.is_main:
            acc.save({"alone": True}, path)


def case_a_bare_backward_or_an_unprepared_model_is_an_error(acc):
    model = make_model()
    with pytest.raises(KitError, match="no prepared model"):
        acc.step(make_optimizer(model))
    model, optimizer = acc.prepare(model, make_optimizer(model))
    acc.backward(model(DATA[0]).mean())
    acc.step(optimizer)
    model(DATA[0]).mean().backward()
    with pytest.raises(KitError, match=r"acc\.backward"):
        acc.step(optimizer)


def case_a_saved_position_gives_the_remaining_batches(acc):
    with tempfile.TemporaryDirectory() as folder:
        for source in positions.SOURCES:
            positions.check(acc, source, 6, acc.broadcast(Path(folder)))
            acc.broadcast(None)


def case_each_process_loads_only_its_share(acc):
    for source in ("dataset", "loader"):
        data = positions.Noisy()
        list(positions.SOURCES[source](acc, data))
        # The last batch has two rows, so the third process borrows one.
        assert [len(loaded) for loaded in everyones(data.loaded)] == [4, 4, 4]


def case_a_stream_that_shuffles_stays_in_step_although_shares_draw_differently(acc):
    batches = acc.batches(positions.Shuffled(), 4)
    for _ in range(3):
        rows = [(batch, torch.rand(len(batch) + acc.is_main))[0] for batch in batches]
        assert sorted(acc.gather(torch.cat(rows)).tolist()) == list(range(11))


def case_gather_and_mean_take_containers_after_the_pass_too(acc):
    x, names = zip(*acc.batches((torch.arange(7.0), list("abcdefg")), 5), strict=True)
    whole = acc.gather(
        {"x": torch.cat(x), "more": ([n for part in names for n in part], torch.cat(x).numpy())}
    )
    assert (whole["x"].tolist(), whole["more"][0]) == ([*range(7)], list("abcdefg"))
    assert whole["more"][1].tolist() == [*range(7)]
    assert acc.mean({"x": torch.cat(x)}) == {"x": 3}
    with pytest.raises(ValueError, match="one row for each"):
        acc.gather(torch.ones(50))


def case_a_process_without_weight_adds_nothing_although_its_loss_is_nan(acc):
    model, x = acc.prepare(nn.Linear(1, 1)), torch.arange(6.0)[:, None]
    mine = acc.shard(x)
    counted = mine > 1
    acc.backward((model(mine) * counted).sum() / counted.sum(), weight=counted.sum())
    torch.testing.assert_close((model.weight.grad.item(), model.bias.grad.item()), (3.5, 1.0))


def case_batch_norm_equals_one_process_with_its_running_statistics(acc):
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    data = make_data(2 * BATCH + 2)  # The last batch leaves one process without an example.
    for layer in (
        nn.BatchNorm2d,
        WithActivation,
        functools.partial(nn.BatchNorm2d, affine=False, momentum=None),
    ):
        trained = train(acc, make_model(layer), acc.batches(data, BATCH))
        with mock.patch.object(F, "batch_norm", F.batch_norm.__wrapped__):
            assert difference(trained, train_plainly(make_model(layer), in_order(data))) < 1e-5


def case_a_compiled_model_has_its_batch_norm_synchronised(acc):
    data, model = make_data(), make_model(nn.BatchNorm2d)
    train(acc, torch.compile(model, backend="eager"), acc.batches(data, BATCH))
    with mock.patch.object(F, "batch_norm", F.batch_norm.__wrapped__):
        assert difference(model, train_plainly(make_model(nn.BatchNorm2d), in_order(data))) < 1e-5


def case_one_cross_entropy_for_each_example_is_not_guessed_at(acc):
    scores, labels = (
        torch.randn(6, 4, 3),
        torch.tensor([[0, 1, 2, 0], [0, -100, -100, -100]] * 2 + [[1] * 4] * 2),
    )

    def gradient(model, x, y, backward):
        model.zero_grad()
        backward(sum(F.cross_entropy(model(row), own) for row, own in zip(x, y, strict=True)) / len(x))
        return model.weight.grad.clone()

    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    expected = gradient(model, acc.broadcast(scores), labels, torch.Tensor.backward)
    batch = acc.shard((acc.broadcast(scores), labels))
    with pytest.raises(KitError, match=r"weight=len\(labels\)"):
        gradient(acc.prepare(model), *batch, acc.backward)
    torch.testing.assert_close(gradient(model, *batch, lambda loss: acc.backward(loss, weight=2)), expected)


def case_gradients_flow_back_through_a_whole_epochs_rows(acc):
    data, model = make_data(11), make_model()
    model(data[0]).cumsum(0).square().mean().backward()
    expected = model[0].weight.grad.clone()
    acc.prepare(model).zero_grad()
    scores = torch.cat([model(x) for x, _ in acc.batches(data, 5)])
    acc.backward(acc.gather(scores).cumsum(0).square().mean())
    torch.testing.assert_close(model[0].weight.grad, expected)


def case_predict_gives_lists_in_order(acc):
    names = acc.predict(lambda x: [str(int(each)) for each in x], DataLoader(range(9), 4, shuffle=True))
    assert names == list("012345678")
