"""`acc.fit` against plain PyTorch. Each case runs on the CPU, on XLA cores and in several processes."""

import copy
import os
import shutil
import signal
import tempfile
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

import kit
from tests.pytorch.problem import BATCH, difference, in_order, make_data, make_model, make_optimizer

PLAIN = {"batch_size": BATCH, "shuffle": False, "verbose": False}


def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean()


def dice(scores, labels):
    guessed, wanted = scores.softmax(1), F.one_hot(labels, 3)
    return 1 - (2 * (guessed * wanted).sum(0) / (guessed + wanted).sum(0)).mean()


def by_hand(model, batches, loss_of, epochs=2, after_step=lambda: None, optimizer=None, clip_norm=None):
    """Return each epoch's mean loss."""
    optimizer, means = optimizer or make_optimizer(model), []
    for _ in range(epochs):
        total = 0
        for x, y in batches:
            optimizer.zero_grad()
            (loss := loss_of(model(x), y)).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            after_step()
            total += loss.item() * len(y)
        means.append(total / sum(len(y) for _, y in batches))
    return means


def fit(acc, model, data, loss, **options):
    options = {"optimizer": make_optimizer(model), "epochs": 2, **PLAIN, **options}
    return acc.fit(model, data, loss=loss, **options).history


def case_a_loss_and_metrics_see_the_whole_batch_and_set(acc):
    data, held = make_data(), tuple(part[:67].flip(0) for part in make_data())
    model, plain = make_model(), make_model()
    history = fit(acc, model, data, dice, validation=held, metrics={"accuracy": accuracy}, clip_norm=0.1)
    assert history["loss"] == pytest.approx(by_hand(plain, in_order(data), dice, clip_norm=0.1), abs=1e-5)
    assert difference(model, plain) < 1e-5
    scores = plain.eval()(held[0])
    assert history["val_loss"][1] == pytest.approx(dice(scores, held[1]).item(), abs=1e-5)
    assert history["val_accuracy"][1] == pytest.approx(accuracy(scores, held[1]).item())


def case_a_dataloader_is_validated_whole_even_if_it_drops_rows(acc):
    data, model, plain = make_data(), make_model(), make_model()
    loader = DataLoader(TensorDataset(*data), BATCH)
    held = DataLoader(TensorDataset(*data), BATCH, shuffle=True, drop_last=True)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))
    expected = by_hand(plain, in_order(data), loss), loss(plain(data[0]), data[1]).item()
    history = fit(acc, model, loader, loss, validation=held, batch_size=None, shuffle=None)
    assert [*history["loss"], history["val_loss"][1]] == pytest.approx([*expected[0], expected[1]], abs=1e-5)


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 7, (2 + row * 5 % 3 + row // 9,), generator=generator) for row in range(13)]


def padded(rows):
    return {"tokens": pad_sequence(rows, True), "labels": pad_sequence([row % 3 for row in rows], True, -100)}


def token_loss(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(7, 3)

    def forward(self, tokens, labels=None):
        scores = self.words(tokens)
        return scores if labels is None else {"loss": token_loss(scores, labels), "logits": scores}


def case_accumulated_token_losses_equal_one_large_batch(acc):
    """The last step has two batches, and its last batch has fewer rows than there are devices."""
    rows, plain = sentences(), Tagger()
    large = [tuple(padded(part).values()) for part in (rows[:9], rows[9:])]
    expected = by_hand(plain, large, token_loss)
    everything = padded(rows)
    for loss in (token_loss, None):
        model, metrics = Tagger(), {"rows": lambda scores, labels: len(scores) + len(labels)}
        options = {"collate_fn": padded, "batch_size": 3, "validation": rows, "metrics": metrics}
        history = fit(acc, model, rows, loss, accumulate=3, **options)
        assert difference(model, plain) < 1e-6
        assert history["loss"] == pytest.approx(expected, abs=1e-5)
        assert history["val_loss"][1] == pytest.approx(plain(**everything)["loss"].item(), abs=1e-5)
        assert history["val_rows"] == [26, 26]


def case_a_models_own_loss_is_weighted_by_its_tokens(acc):
    rows, model, plain = sentences(), Tagger(), Tagger()
    batches = [tuple(padded(rows[at : at + 6]).values()) for at in (0, 6, 12)]
    history = fit(acc, model, rows, None, collate_fn=padded, batch_size=6, validation=rows)
    assert history["loss"] == pytest.approx(by_hand(plain, batches, token_loss), abs=1e-5)
    assert history["val_loss"][1] == pytest.approx(plain(**padded(rows))["loss"].item(), abs=1e-5)
    assert difference(model, plain) < 1e-6


def case_schedule_augmentation_and_average(acc):
    data, model, plain, seen = make_data(122), make_model(), make_model(), []
    optimizer = make_optimizer(plain)
    schedule = CosineAnnealingLR(optimizer, 12)

    def after_step():
        schedule.step()
        seen.append(copy.deepcopy(plain.state_dict()))

    by_hand(plain, in_order((data[0].flip(-1), data[1])), F.cross_entropy, 6, after_step, optimizer)
    shares = 0.8 ** torch.arange(11, -1, -1)
    plain.load_state_dict(
        {
            name: sum(share * each[name] for share, each in zip(shares, seen, strict=True)) / shares.sum()
            for name in seen[0]
        }
    )
    optimizer = make_optimizer(model)
    options = {"scheduler": "cosine", "ema": 0.8, "augment": lambda x, y: (x.flip(-1), y), "validation": data}
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # On XLA, the step must be replayed.
        history = fit(acc, model, data, F.cross_entropy, optimizer=optimizer, epochs=6, **options)
    assert difference(model, plain) < 1e-5
    assert history["val_loss"][5] == pytest.approx(F.cross_entropy(plain(data[0]), data[1]).item(), abs=1e-5)
    assert optimizer.param_groups[0]["lr"] == 0.05


def case_the_best_weights_are_kept_and_patience_stops(acc):
    data, model, plain, scores = make_data(122), make_model(), make_model(), iter([0, 1, 3, 3, 2, 9])
    optimizer = make_optimizer(model)
    options = {"validation": data, "metrics": {"score": lambda *_: next(scores)}, "maximize": "val_score"}
    options |= {"optimizer": optimizer, "scheduler": (StepLR(optimizer, 1, 0.5), "epoch"), **PLAIN}
    history = acc.fit(model, data, loss=F.cross_entropy, epochs=9, patience=2, **options)
    assert (history.history["val_score"], history.epoch, history.best_epoch) == (
        [1, 3, 3, 2],
        [0, 1, 2, 3],
        1,
    )
    optimizer = make_optimizer(plain)
    for rate in (0.05, 0.025):
        optimizer.param_groups[0]["lr"] = rate
        by_hand(plain, in_order(data), F.cross_entropy, 1, optimizer=optimizer)
    assert difference(model, plain) < 1e-6


def case_sharding_changes_neither_the_average_nor_the_best_weights(acc):
    folder, results = acc.broadcast(tempfile.mkdtemp() if acc.is_main else None), []
    for name, is_sharded in ("whole", False), ("sharded", True), ("sharded", True):
        model, data = make_model(), make_data(122)
        options = {"validation": data, "maximize": "val_loss", "ema": 0.5, "shard_weights": is_sharded}
        history = fit(
            acc, model, data, F.cross_entropy, checkpoints=kit.Checkpoints(f"{folder}/{name}"), **options
        )
        results.append((history, acc.predict(model, data[0], BATCH)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=1e-5)
    if acc.broadcast(True) and acc.is_main:
        shutil.rmtree(folder)


@contextmanager
def interrupted_in_step(number):
    steps = iter(range(1, 1000))
    with register_optimizer_step_post_hook(
        lambda *_: next(steps) == number and os.kill(os.getpid(), signal.SIGINT)
    ):
        yield


def case_an_interrupted_run_resumes_bit_for_bit(acc):
    folder = acc.broadcast(tempfile.mkdtemp() if acc.is_main else None)

    def session(name):
        acc.manual_seed(0)
        model = make_model(lambda _: nn.Dropout(0.3))
        # XLA's fused update calls no hooks, but it does not cover Adagrad.
        options = {"optimizer": torch.optim.Adagrad(model.parameters(), 0.1), "scheduler": "one-cycle"}
        options |= {"validation": make_data(8), "minimize": "val_loss", "ema": 0.5, "accumulate": 2}
        options |= {"checkpoints": kit.Checkpoints(f"{folder}/{name}"), "epochs": 3, "verbose": False}
        return model, acc.fit(model, make_data(40), loss=F.cross_entropy, batch_size=8, **options)

    whole, expected = session("whole")
    for step in (1, 4):
        with interrupted_in_step(step), pytest.raises(KeyboardInterrupt):
            session("cut")
    for _ in range(2):  # The second call finds the run finished.
        model, history = session("cut")
        assert history == expected
        assert difference(model, whole) == 0
    if acc.broadcast(True) and acc.is_main:
        shutil.rmtree(folder)
