"""What `acc.fit` accepts and refuses, and what it leaves in the objects that it was given."""

import functools
import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import kit
from kit.cli import main
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.fitting import loop
from tests.pytorch.fitting.fit_cases import PLAIN, accuracy, by_hand, fit, interrupted_in_step
from tests.pytorch.problem import difference, in_order, make_data, make_model, make_optimizer

DATA = make_data()


@pytest.fixture
def acc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Accelerator("cpu", "fp32")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


MISTAKES = {
    "'val_loss', 'val_accuracy'": lambda _: {"maximize": "accuracy"},
    "not both": lambda _: {"maximize": "val_accuracy", "minimize": "val_loss"},
    "needs a value to watch": lambda _: {"patience": 2},
    "Pass one as `validation`": lambda _: {"validation": None},
    "dict from names to functions": lambda _: {"metrics": ["accuracy"]},
    r"'rows' failed .*shape \(127, 3\)": lambda _: {"metrics": {"rows": lambda scores, _: scores.argmax(1)}},
    "cannot be multiplied": lambda _: {"validation": (torch.ones(4, 1, 7, 7), DATA[1][:4])},
    "out of bounds": lambda _: {"validation": (DATA[0], torch.cat([DATA[1][1:], torch.tensor([3])]))},
    "no examples": lambda _: {"validation": Stream([])},
    "function or a module": lambda _: {"loss": nn.CrossEntropyLoss},
    "scalar tensor": lambda _: {"loss": nn.CrossEntropyLoss(reduction="none")},
    "loss=F.cross_entropy": lambda _: {"loss": None},
    "whole batch": lambda _: {"augment": lambda batch: batch[0]},
    "create the optimizer again": lambda _: {"optimizer": make_optimizer(make_model())},
    "how often the StepLR": lambda optimizer: {"scheduler": StepLR(optimizer, 1)},
    "another optimizer": lambda _: {"scheduler": (StepLR(make_optimizer(make_model()), 1), "epoch")},
    "advance 2 times": lambda optimizer: {"scheduler": (OneCycleLR(optimizer, 0.1, 6), "epoch")},
    "`minimize`": lambda each: {"scheduler": (ReduceLROnPlateau(each), "epoch"), "maximize": "val_accuracy"},
    '"one-cycle"': lambda _: {"scheduler": "linear"},
    "decay between": lambda _: {"ema": True},
    "epochs must": lambda _: {"epochs": 1.5},
    "batchsize": lambda _: {"batchsize": 8},
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_an_error_before_the_first_step(acc, words):
    optimizer = make_optimizer(model := make_model())
    options = {"loss": F.cross_entropy, "validation": DATA, "metrics": {"accuracy": accuracy}}
    options |= {"optimizer": optimizer, "checkpoints": kit.Checkpoints("run")}
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError), match=words):
        fit(acc, model, DATA, **options | MISTAKES[words](optimizer))
    assert difference(model, make_model()) == 0
    model = make_model()
    assert fit(acc, model, DATA, F.cross_entropy, checkpoints=kit.Checkpoints("run"))["loss"]


def measured(acc, outputs, targets, loss, **metrics):
    """Return the metrics of a model that returns its input."""
    model = nn.PReLU(init=1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    data = outputs, targets
    history = fit(acc, model, data, loss, validation=data, metrics=metrics, optimizer=optimizer)
    return {name: history[f"val_{name}"][1] for name in metrics}


def test_scikit_learn_gets_its_own_order_and_classes_or_probabilities(acc):
    sk = pytest.importorskip("sklearn.metrics")
    scores, labels = torch.randn(127, 3), DATA[1]
    macro = functools.partial(sk.recall_score, average="macro")
    assert measured(acc, scores, labels, F.cross_entropy, recall=macro, log=sk.log_loss) == pytest.approx(
        {"recall": macro(labels, scores.argmax(1)), "log": F.cross_entropy(scores, labels).item()}
    )
    two, yes = scores[:, :2], labels % 2
    expected = {
        "auc": sk.roc_auc_score(yes, two[:, 1] - two[:, 0]),
        "p": sk.precision_score(yes, two.argmax(1)),
    }
    both = {"auc": sk.roc_auc_score, "p": sk.precision_score}
    assert measured(acc, two, yes, F.cross_entropy, **both) == pytest.approx(expected)
    logits, column = two[:, 1:] - two[:, :1], yes[:, None].float()
    assert measured(acc, logits, column, nn.BCEWithLogitsLoss(), **both) == pytest.approx(expected)
    assert measured(acc, logits.sigmoid(), column, nn.BCELoss(), **both) == pytest.approx(expected)
    with pytest.raises(ValueError, match="logits or probabilities"):
        measured(acc, logits, column, F.mse_loss, **both)
    with pytest.raises(ValueError, match="pred_decision"):
        measured(acc, two, yes, F.cross_entropy, hinge=sk.hinge_loss)
    own = {"r2": sk.r2_score, "own": lambda y_true, y_pred: y_true.sum()}
    assert measured(acc, logits, column, F.mse_loss, **own) == pytest.approx(
        {"r2": sk.r2_score(column, logits), "own": yes.sum().item()}
    )


@pytest.mark.parametrize("loss", [F.mse_loss, nn.L1Loss(), F.huber_loss, F.smooth_l1_loss])
@pytest.mark.parametrize("batch_size", [2, 16])
def test_a_loss_that_broadcasts_is_refused_before_the_first_step(acc, loss, batch_size):
    model, x = nn.Linear(3, 1), torch.randn(33, 3)
    before = model.weight.clone()
    with pytest.raises(ValueError, match=r"same shape, for example with `y\[:, None\]`"):
        acc.fit(model, (x, x.sum(1)), loss=loss, batch_size=batch_size, verbose=False)
    assert torch.equal(model.weight, before)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_squeezed_last_batch_of_one_example_is_not_refused(acc):
    x = torch.randn(33, 3)
    history = acc.fit(
        nn.Linear(3, 1), (x, x.sum(1)), loss=lambda out, y: F.mse_loss(out.squeeze(), y), verbose=False
    )
    assert history.epoch == [0]


def test_a_torchmetrics_object_counts_each_epoch_alone(acc):
    torchmetrics = pytest.importorskip("torchmetrics")
    scores, metric = torch.randn(127, 3), torchmetrics.Accuracy("multiclass", num_classes=3)
    metric.update(scores, scores.argmax(1))
    found = measured(acc, scores, DATA[1], F.cross_entropy, accuracy=metric)
    assert found["accuracy"] == pytest.approx(accuracy(scores, DATA[1]).item())


def test_one_array_is_its_own_target_and_a_loss_may_have_weights(acc):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, outputs, targets):
            return F.mse_loss(outputs * self.scale, targets)

    model, loss, x = nn.Linear(2, 2).eval(), Scaled(), torch.randn(9, 2)
    before = F.mse_loss(model(x), x).item()
    assert acc.fit(model, x, loss=loss, verbose=False).history == {"loss": [pytest.approx(before)]}
    assert loss.scale != 1
    assert not model.training


def test_a_stream_accumulates_its_last_batches_too(acc):
    model, plain = make_model(), make_model()
    stream = Stream(list(zip(*DATA, strict=True)))
    history = fit(acc, model, stream, F.cross_entropy, accumulate=4, batch_size=10, shuffle=None)
    assert history["loss"] == pytest.approx(by_hand(plain, in_order(DATA, 40), F.cross_entropy))
    with pytest.raises(ValueError, match="no batches in epoch 2"):
        fit(acc, model, Stream(iter(stream)), F.cross_entropy, shuffle=None)


def test_a_plateau_scheduler_watches_the_chosen_value(acc):
    optimizer = make_optimizer(model := make_model())
    options = {"metrics": {"flat": lambda *_: 1}, "maximize": "val_flat", "validation": DATA, "epochs": 3}
    scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    fit(acc, model, DATA, F.cross_entropy, optimizer=optimizer, scheduler=(scheduler, "epoch"), **options)
    assert optimizer.param_groups[0]["lr"] == 0.0125


def test_diverged_weights_are_an_error_without_checkpoints_too(acc):
    with pytest.raises(KitError, match="diverged"):
        fit(acc, make_model(), (DATA[0] * torch.inf, DATA[1]), F.cross_entropy)


def test_an_interrupt_finishes_the_step_and_leaves_its_weights(acc):
    model, plain = make_model(), make_model()
    by_hand(plain, in_order(DATA)[:2], F.cross_entropy, 1)
    with interrupted_in_step(2), pytest.raises(KeyboardInterrupt):
        fit(acc, model, DATA, F.cross_entropy)
    assert difference(model, plain) == 0


@pytest.mark.parametrize("name", ["one-cycle", None])
def test_the_same_cell_runs_again_with_the_objects_that_it_has_trained(acc, name):
    def cell(folder):
        optimizer = make_optimizer(model := make_model())
        options = {"optimizer": optimizer, "scheduler": name or (StepLR(optimizer, 2), "step"), "ema": 0.5}
        options |= {"validation": DATA, "minimize": "val_loss", "checkpoints": kit.Checkpoints.named(folder)}
        return model, functools.partial(fit, acc, model, DATA, F.cross_entropy, **options)

    (whole, run_whole), (model, run) = cell("whole"), cell("cut")
    expected = run_whole()
    with interrupted_in_step(5), pytest.raises(KeyboardInterrupt):
        run()
    assert run() == run() == expected
    assert difference(model, whole) == 0


def test_a_rehearsal_takes_a_few_steps_in_two_epochs_and_saves_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import torch, kit\n"
        "from kit.pytorch import Accelerator\n"
        "x, options = torch.randn(9000, 2), {'epochs': 900, 'checkpoints': kit.Checkpoints('run')}\n"
        "mse = torch.nn.functional.mse_loss\n"
        "print(Accelerator('cpu').fit(torch.nn.Linear(2, 2), x, loss=mse, validation=x, **options).epoch)\n"
    )
    assert main(["run", "train.py", "--max-steps", "3"]) == 0
    said = capfd.readouterr().out
    assert "after 6 of 253,800 steps" in said
    assert "[0, 1]" in said
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"validation": (DATA[0][:9], DATA[1][:9])}, "validation"),
        ({"augment": lambda x, y: (-x, y)}, "augment"),
        ({"metrics": {"accuracy": lambda scores, labels: 0}}, "metrics"),
        ({"accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"epochs": 3}, "T_max was 6 and is now 9"),
    ],
)
def test_an_edited_call_is_another_experiment(acc, edit, words):
    options = {"validation": DATA, "metrics": {"accuracy": accuracy}, "scheduler": "cosine"}
    fit(acc, make_model(), DATA, F.cross_entropy, checkpoints=kit.Checkpoints("run"), **options)
    with pytest.raises(KitError, match=words):
        fit(acc, make_model(), DATA, F.cross_entropy, checkpoints=kit.Checkpoints("run"), **options | edit)


def test_a_long_epoch_shows_its_loss_so_far(acc, monkeypatch, capsys):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_READS", 0)
    first = F.cross_entropy(make_model()(DATA[0][:61]), DATA[1][:61]).item()
    fit(acc, make_model(), DATA, F.cross_entropy, verbose=True)
    assert f"epoch 0.3333  loss_so_far {first:.4f}" in capsys.readouterr().out
    fit(acc, make_model(), DATA, F.cross_entropy, verbose=False)
    assert capsys.readouterr().out == ""


def test_out_of_time_it_returns_and_says_so(acc, clock, capsys):
    model, calls = make_model(), iter(range(100))
    optimizer = make_optimizer(model)
    optimizer.register_step_post_hook(lambda *_: next(calls) == 3 and clock(7200))
    options = {"optimizer": optimizer, "epochs": 5, "checkpoints": kit.Checkpoints("run", hours=1), **PLAIN}
    history = acc.fit(model, DATA, loss=F.cross_entropy, **options)
    assert (history.out_of_time, history.epoch, history.best_epoch) == (True, [0], None)
    assert "time" in capsys.readouterr().out


def test_workers_leave_their_result_in_the_given_objects_even_after_an_interrupt(acc):
    def session(processes, stop_at=None, epochs=3):
        model, steps = make_model(nn.BatchNorm2d), iter(range(1, 100))
        optimizer = make_optimizer(model)
        scheduler = StepLR(optimizer, 2, 0.5)

        def interrupt(*_):
            if next(steps) == stop_at:
                os.kill(os.getpid(), signal.SIGINT)

        model[-1].register_full_backward_pre_hook(interrupt)
        options = {"optimizer": optimizer, "scheduler": (scheduler, "step"), "processes": processes}
        loader = DataLoader(TensorDataset(*DATA), 61)
        with pytest.raises(KeyboardInterrupt) if stop_at else nullcontext():
            acc.fit(model, loader, loss=F.cross_entropy, epochs=epochs, verbose=False, **options)
        return model, optimizer.state_dict(), scheduler.state_dict()

    for stop_at in (None, 4):
        alone, together = session(1, stop_at), session(2, stop_at)
        assert difference(alone[0], together[0]) < 1e-6 < difference(alone[0], make_model(nn.BatchNorm2d))
        torch.testing.assert_close(alone[1]["state"], together[1]["state"])
        assert (alone[1]["param_groups"], alone[2]) == (together[1]["param_groups"], together[2])
