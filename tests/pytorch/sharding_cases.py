"""Sharded weights against one device. Each case takes an Accelerator with several cores or processes."""

import copy
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
from kit.pytorch.nested import to_cpu
from kit.trainer import iterators, training
from kit.trainer.training import extensions
from tests.trainer.programs import Cut

WORDS = 131
TOKENS = torch.randint(WORDS, (33, 2), generator=torch.Generator().manual_seed(0))
DATA = TOKENS[:, 0], TOKENS[:, 1]


class Tied(nn.Module):
    """With a tied, a frozen and a scalar weight, and sizes that no number of devices divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(WORDS, 61), nn.Linear(61, WORDS, bias=False)
        self.blocks = nn.ModuleList([nn.Linear(61, 61), nn.Linear(61, 61)])
        self.head.weight, self.temperature = self.embedding.weight, nn.Parameter(torch.tensor(0.3))
        self.blocks[0].requires_grad_(False)

    def forward(self, x, y=None):
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x).tanh()
        scores = self.head(x) * self.temperature
        return scores if y is None else F.cross_entropy(scores, y)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)


def on_one_device(make_optimizer, epochs, clip_norm=None, rows=33):
    model = Tied()
    optimizer = make_optimizer(model)
    for _ in range(epochs):
        for x, y in zip(*(part[:rows].split(16) for part in DATA), strict=True):
            optimizer.zero_grad()
            model(x, y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm or 1e9)
            optimizer.step()
    return model


def share_held(acc, model, optimizer):
    """The greatest part of the weights, gradients and optimizer state that is on one device."""
    tensors = [*model.parameters(), *(each.grad for each in model.parameters() if each.grad is not None)]
    tensors += [each for state in optimizer.state.values() for each in state.values() if each.ndim]
    acc.wait()
    if acc.device.type == "xla":
        from kit.pytorch.xla.backend import native

        held = sum(shards[0][0].numel() for shards in native._get_local_shards(tensors))
    else:
        held = sum((each.to_local() if each.ndim else each).numel() for each in tensors)
    return held / sum(each.numel() for each in tensors)


def assert_spread(acc, model, optimizer):
    assert share_held(acc, model, optimizer) <= 1.2 / acc.device_count


def assert_close(state, model):
    torch.testing.assert_close(to_cpu(state), model.state_dict(), atol=1e-5, rtol=0)


@contextmanager
def shared_folder(acc):
    folder = Path(acc.broadcast(tempfile.mkdtemp() if acc.is_main else None))
    yield folder
    acc.mean(0.0)
    if acc.is_main:
        shutil.rmtree(folder)


def other_weights(seed):
    """A model from another seed, in a run that keeps its own."""
    with torch.random.fork_rng([]):
        return Tied(seed)


def case_a_compiled_run_is_cut_resumed_saved_and_equal(acc):
    def session(folder, seed, cut=None):
        model = other_weights(seed)
        model, optimizer = acc.prepare(model, adam(model), shard_weights=True)
        run = acc.resume(kit.Checkpoints(folder, (2, "iteration")), model=model, optimizer=optimizer)
        assert_spread(acc, model, optimizer)

        @acc.compile
        def step(x, y):
            optimizer.zero_grad()
            acc.backward(model(x, y))
            acc.step(optimizer, clip_norm=0.5)

        for _ in run.epochs(4):
            for x, y in run.batches(DATA, 16):
                if run.iteration == cut:
                    raise Cut
                step(x, y)
        assert acc.device.type != "xla" or step._replays
        return model, optimizer

    with shared_folder(acc) as folder:
        with pytest.raises(Cut):
            session(folder, 0, cut=5)
        model, optimizer = session(folder, 9)
        assert_spread(acc, model, optimizer)
        compiles = acc._strategy.backend.compiles()
        acc.save(model.state_dict(), folder / "model.pth")
        assert acc._strategy.backend.compiles() == compiles
        saved = torch.load(folder / "model.pth")
    expected = on_one_device(adam, 4, 0.5)
    assert_close(saved, expected)
    assert saved["head.weight"].data_ptr() == saved["embedding.weight"].data_ptr()
    torch.testing.assert_close(acc.predict(model, DATA[0], 16), expected(DATA[0]).detach(), atol=1e-4, rtol=0)


def case_the_trainer_with_another_optimizer_resumes_sharded(acc):
    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-4)

    def session(out, seed, epochs):
        model = other_weights(seed)
        model, optimizer = acc.prepare(model, adagrad(model), shard_weights=True)
        examples = torch.utils.data.TensorDataset(*(part[:32] for part in DATA))
        source = iterators.SerialIterator(examples, 8, shuffle=False)
        updater = training.StandardUpdater(source, optimizer, model, device=acc, accumulate=2)
        trainer = training.Trainer(updater, (epochs, "epoch"), out)
        trainer.extend(extensions.snapshot(autoload=True))
        trainer.run()
        assert_spread(acc, model, optimizer)
        return model

    with shared_folder(acc) as folder:
        session(folder, 0, 1)
        assert_close(session(folder, 9, 2).state_dict(), on_one_device(adagrad, 2, rows=32))


def loading_sends_each_core_only_its_part(acc):
    from kit.pytorch.xla import backend as xla

    model = nn.Linear(512, 512, bias=False)
    state, size = copy.deepcopy(model.state_dict()), model.weight.nbytes
    for load in (lambda: acc.prepare(model, shard_weights=True), lambda: model.load_state_dict(state)):
        before = (xla.metrics.metric_data("OutboundData") or [0, 0])[1]
        load()
        acc.wait()
        assert size <= xla.metrics.metric_data("OutboundData")[1] - before < 1.1 * size
        assert xla.split_axis(model.weight) == 0
