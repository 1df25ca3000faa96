import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from kit.pytorch import Accelerator
from kit.trainer import DictSummary, iterators, report, report_scope
from kit.trainer.dataset import concat_examples
from kit.trainer.training import extensions
from tests.routes.kinds import KINDS, Net, X, Y
from tests.trainer.programs import Classifier, auc, in_order, points, run, simple


class Mean(nn.Module):
    def forward(self, x):
        assert not self.training
        assert not torch.is_grad_enabled()
        report({"x": x.mean(), "large": (x[x > 0].mean(), (x > 0).sum())}, self)


VALUES = [0.0, 0.0, 0.0, 0.0, 1.0]


@pytest.mark.parametrize(
    "source",
    [
        in_order(VALUES, 4),
        iterators.MultithreadIterator(VALUES, 2, repeat=False),
        DataLoader(VALUES, 4),
        DataLoader(VALUES, 4, collate_fn=lambda examples: torch.tensor([examples])),
        DataLoader(VALUES, batch_sampler=[[0, 1, 2], [3, 4]]),
        [VALUES[:4], VALUES[4:]],
    ],
)
def test_every_example_counts_once(source):
    evaluator = extensions.Evaluator(source, Mean())
    for result in (evaluator(), evaluator(), evaluator.evaluate()):
        assert result == pytest.approx({"main/x": 0.2, "main/large": 1})


def test_a_repeating_iterator_gets_a_warning_and_one_pass():
    with pytest.warns(UserWarning, match="repeat=False"):
        evaluator = extensions.Evaluator(iterators.SerialIterator(VALUES, 4), Mean())
    assert evaluator()["main/x"] == pytest.approx(0.2)


def test_in_a_trainer_it_reports_under_its_name_and_restores_each_layers_mode(tmp_path, capsys):
    model, hooked = Classifier(dropout=0.5, norm=True), []
    model.net[1].eval()
    trainer = simple(tmp_path, model=model)
    for name in (None, "test"):
        evaluator = extensions.Evaluator(
            in_order(points(7), 3), model, eval_hook=hooked.append, progress_bar=True
        )
        trainer.extend(evaluator, name)
    trainer.run()
    assert [model.training, model.net[1].training, model.net[3].training] == [True, False, True]
    expected = model.eval()(*points(7).tensors).item()
    assert trainer.observation["validation/main/loss"] == pytest.approx(expected)
    assert trainer.observation["test/main/loss"] == pytest.approx(expected)
    assert len(hooked) == 4
    assert "test: done after 3 steps" in capsys.readouterr().out


@pytest.mark.parametrize("returned", [False, True])
def test_metrics_see_all_predictions_in_float32(returned):
    model, data = Classifier(), points(201)

    def scores(x, y):
        return model.net(x).diff()[:, 0]

    metrics = {"auc": auc}
    evaluator = extensions.Evaluator(
        in_order(data, 2),
        model,
        device=Accelerator("cpu", "bf16"),
        eval_func=scores if returned else None,
        metrics=metrics,
    )
    assert evaluator()["main/auc"] == auc(scores(*data.tensors).detach(), data.tensors[1])


@pytest.mark.parametrize(("device", "dtype"), [(None, torch.bfloat16), ("cpu", torch.float32)])
def test_it_takes_the_trainers_precision_unless_given_a_plain_device(tmp_path, device, dtype):
    model, seen = Classifier(), set()
    trainer = simple(tmp_path, model=model, device=Accelerator("cpu", "bf16"))
    trainer.extend(
        extensions.Evaluator(
            in_order(points(4), 4), model, device=device, eval_func=lambda x, y: seen.add(model.net(x).dtype)
        )
    )
    trainer.run()
    assert seen == {dtype}


def test_metrics_without_predictions_are_explained():
    evaluator = extensions.Evaluator(in_order(VALUES, 2), Mean(), metrics={"auc": max})
    with pytest.raises(ValueError, match="a prediction for each"):
        evaluator()


def test_a_subclass_with_its_own_evaluate(tmp_path):
    class Own(extensions.Evaluator):
        default_name = "own"

        def evaluate(self):
            iterator, summary = self.get_iterator("main"), DictSummary()
            iterator.reset()
            for batch in iterator:
                observation = {}
                with report_scope(observation):
                    self.get_target("main")(*self.converter(batch, self.device))
                summary.add(observation)
            return summary.compute_mean()

    model = Classifier(dropout=0.5)
    trainer = simple(tmp_path, model=model)
    trainer.extend(Own(DataLoader(points(6), 3), {"main": model}, concat_examples))
    assert run(trainer).observation["own/main/loss"] == pytest.approx(model.eval()(*points(6).tensors).item())


@pytest.mark.parametrize("names", [["dev"], ["test", "validation"], ["dev", "test"]])
def test_a_plateau_watches_the_evaluator_under_any_name(tmp_path, names):
    trainer = simple(tmp_path, (1, "epoch"))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.updater.get_optimizer("main"))
    trainer.extend(plateau)
    for seed, name in enumerate(names, 1):
        model = trainer.updater.get_all_models()["main"]
        trainer.extend(extensions.Evaluator(in_order(points(7, seed), 3), model), name)
    if names == ["dev", "test"]:
        with pytest.raises(ValueError, match='monitor="dev/main/loss"'):
            trainer.run()
    else:
        assert run(trainer).observation[f"{names[-1]}/main/loss"] == plateau.best


@pytest.mark.parametrize("kind", ["dict", "namedtuple", "dataclass", "mapping with a loss"])
def test_metrics_get_the_labels_of_named_batches(kind):
    kind = KINDS[kind]
    model = kind.model()
    scores = (lambda x, y: model(x)) if kind.model is Net else None
    metrics = {"right": lambda scores, labels: (scores.argmax(1) == labels).sum()}
    result = extensions.Evaluator(in_order(kind.examples, 5), model, eval_func=scores, metrics=metrics)()
    assert result["main/right"] == (model.linear(X).argmax(1) == Y).sum()


def test_an_eval_func_needs_no_target(tmp_path):
    evaluator = extensions.Evaluator(
        in_order([1.0, 2.0, 6.0], 2), {}, eval_func=lambda x: report({"x": x.mean()})
    )
    assert evaluator() == {"x": 3}
    trainer = simple(tmp_path)
    trainer.extend(evaluator)
    assert run(trainer).observation["x"] == 3
    with pytest.raises(ValueError, match="targets is empty"):
        extensions.Evaluator(in_order([1.0], 1), {})
