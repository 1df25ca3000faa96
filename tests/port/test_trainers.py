"""Programs for pytorch-trainer and for the Trainer of transformers."""

import pytest

from kit.port import port_source
from tests.port.porting import found, rewritten
from tests.port.running import run

MODULES = {
    "iterators": "serial_iterator multithread_iterator multiprocess_iterator",
    "training": "util",
    "training.updaters": "standard_updater",
    "training.extensions": "util evaluator exponential_shift fail_on_nonnumber inverse_shift linear_shift "
    "log_report micro_average multistep_shift plot_report polynomial_shift print_report progress_bar "
    "step_shift value_observation warmup_shift",
    "training.triggers": "early_stopping_trigger interval_trigger manual_schedule_trigger "
    "minmax_value_trigger once_trigger time_trigger",
}
PROGRAM = """\
import torch
import pytorch_trainer
import pytorch_trainer.training.triggers.once_trigger
import pytorch_trainer.training.extensions.step_shift as shifts
from pytorch_trainer import reporter, training
from pytorch_trainer.dataset import convert
from pytorch_trainer.dataset.convert import _call_converter as call
from pytorch_trainer.iterators import serial_iterator
from pytorch_trainer.training.extensions.log_report import LogReport
from pytorch_trainer.training.triggers.interval_trigger import *

class Updater(training.updaters.standard_updater.StandardUpdater):
    def update_core(self):
        x, y = convert._call_converter(self.converter, self.get_iterator("main").next(), self.device)
        optimizer = self.get_optimizer("main")
        optimizer.zero_grad()
        loss = (model(x) - y).pow(2).mean()
        loss.backward()
        optimizer.step()
        reporter.report({"loss": loss})

rows = [([1.0], [3.0]), ([-1.0], [-3.0])]
assert len(call(convert.concat_examples, rows, -1)) == 2
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.25)
updater = Updater(serial_iterator.SerialIterator(rows, 2), optimizer, model, device=-1)
trainer = pytorch_trainer.training.Trainer(updater, training.util.get_trigger((30, "epoch")))
once = pytorch_trainer.training.triggers.once_trigger.OnceTrigger()
trainer.extend(shifts.StepShift("lr", 1, 5), trigger=once)
trainer.extend(LogReport(trigger=IntervalTrigger(10, "epoch")))
trainer.run()
result = model.weight.item(), len(trainer.get_extension("LogReport").log)
"""


def test_every_one_class_module_becomes_its_package():
    pairs = [(package, module) for package, modules in MODULES.items() for module in modules.split()]
    before = "\n".join(f"from pytorch_trainer.{package}.{module} import Name" for package, module in pairs)
    assert rewritten("import torch\n", before).splitlines() == [
        f"from kit.trainer.{p} import Name" for p, _ in pairs
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("StandardUpdater(i, o, m)", "StandardUpdater(i, o, m, device=acc.device)"),
        ("StandardUpdater(i, o, m, c, args.gpu)", "StandardUpdater(i, o, m, c, acc.device)"),
        ("extensions.Evaluator(i, m, device=0)", "extensions.Evaluator(i, m, device=acc.device)"),
    ],
)
def test_the_updater_and_the_evaluator_get_the_device(before, after):
    assert rewritten("from pytorch_trainer import training\n", f"training.{before}") == f"training.{after}"


def test_an_updater_that_cannot_be_given_the_device_is_reported():
    case = "class Own(training.StandardUpdater):\n    def __init__(self, rows): pass\nOwn(1)"
    assert found("from pytorch_trainer import training\n", case) & {"todo:no-model", "warning:no-model"}


def test_a_program_runs_after_its_port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KIT_DEVICE", "cpu")
    result = port_source(PROGRAM)
    assert result.complete, result
    assert port_source(result.text).text == result.text
    assert run(result.text) == (pytest.approx(3), 3)


TRANSFORMERS = "import torch\nfrom transformers import Trainer, TrainingArguments\n"
ON_GPU = 'acc.device.type == "cuda"'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("t = Trainer(m)\nt.train()", "t = Trainer(m)\nt = acc.prepare(t)\nt.train()"),
        ("Trainer(m).train()", "acc.prepare(Trainer(m)).train()"),
        ("class T(Trainer): pass\na.t = T(m)", "class T(Trainer): pass\na.t = T(m)\na.t = acc.prepare(a.t)"),
        ("Trainer\nTrainingArguments(fp16=True)", f"Trainer\nTrainingArguments(fp16={ON_GPU})"),
        (
            "Trainer\nTrainingArguments(fp16=torch.cuda.is_available())",
            f"Trainer\nTrainingArguments(fp16={ON_GPU})",
        ),
        (
            "Trainer\nTrainingArguments(fp16=a or b)",
            f"Trainer\nTrainingArguments(fp16={ON_GPU} and (a or b))",
        ),
    ],
)
def test_a_transformers_trainer_is_prepared(before, after):
    assert rewritten(TRANSFORMERS, before) == after


def test_a_transformers_trainer_steps_its_own_optimizer():
    case = (
        "m = torch.nn.Linear(1, 1).cuda()\no = torch.optim.SGD(m.parameters())\n"
        "Trainer(m, TrainingArguments(fp16=True), optimizers=(o, None)).train()"
    )
    assert found(TRANSFORMERS, case) == {"note:resume"}
