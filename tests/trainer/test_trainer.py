import gc
import graphlib
import importlib
import signal
import threading
import tracemalloc
import weakref

import pytest
import torch

import kit.trainer
from kit.trainer import report, training
from kit.trainer.training import extensions, triggers
from tests.trainer.programs import Classifier, files, run, signal_at, simple

MODULES = {
    "": "Reporter report report_scope get_current_reporter Summary DictSummary",
    "reporter": "Reporter report report_scope get_current_reporter Summary DictSummary",
    "dataset": "Iterator concat_examples to_device converter",
    "dataset.convert": "concat_examples to_device converter",
    "iterators": "SerialIterator MultithreadIterator MultiprocessIterator OrderSampler ShuffleOrderSampler",
    "training": "Trainer Updater StandardUpdater Extension make_extension get_trigger IntervalTrigger "
    "PRIORITY_WRITER PRIORITY_EDITOR PRIORITY_READER",
    "training.updaters": "StandardUpdater",
    "training.triggers": "IntervalTrigger ManualScheduleTrigger OnceTrigger TimeTrigger BestValueTrigger "
    "MaxValueTrigger MinValueTrigger EarlyStoppingTrigger",
    "training.extensions": "Evaluator snapshot snapshot_object LogReport PrintReport PlotReport ProgressBar "
    "MicroAverage FailOnNonNumber observe_lr observe_value ExponentialShift InverseShift StepShift "
    "PolynomialShift MultistepShift LinearShift WarmupShift",
    "training.extensions.snapshot_writers": "SimpleWriter ThreadWriter ThreadQueueWriter ProcessWriter "
    "ProcessQueueWriter",
}


@pytest.mark.parametrize("path", MODULES)
def test_names_are_reached_by_import_and_by_attribute(path):
    module = kit.trainer
    for part in filter(None, path.split(".")):
        module = getattr(module, part)
    assert module is importlib.import_module(f"kit.trainer.{path}".rstrip("."))
    assert set(MODULES[path].split()) <= set(module.__all__) <= set(vars(module))


def test_the_imports_have_no_circle_and_only_the_trainer_itself_knows_extensions():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("kit", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.find_descendants("kit.trainer")
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)
    needed = {f"kit.trainer.training.{name}" for name in ("manager", "state", "updater")}
    for _ in modules:
        needed = needed.union(*(imports[module] for module in needed))
    assert [module for module in needed if ".extensions" in module or ".triggers" in module] == []


class Recorder(training.Extension):
    def __init__(self, events, fails_in=""):
        self.events, self.fails_in = events, fails_in

    def note(self, event):
        self.events.append(f"{self.name} {event}")
        if event == self.fails_in:
            raise ZeroDivisionError(event)

    def __call__(self, trainer):
        self.note(str(trainer.updater.iteration))

    def initialize(self, trainer):
        self.note("begin")

    def on_error(self, trainer, exc, tb):
        assert tb is not None
        self.note("error")

    def finalize(self):
        self.note("end")


def test_the_order_of_a_run(tmp_path):
    trainer, events = simple(tmp_path / "new" / "folder", (2, "iteration")), []
    trainer.extend(Recorder(events), "a", call_before_training=True, trigger=(2, "iteration"))
    trainer.extend(Recorder(events), "b", priority=training.PRIORITY_WRITER)
    assert (trainer.is_before_training, trainer.elapsed_time) == (True, 0)
    trainer.run()
    assert events == ["b begin", "a begin", "a 0", "b 1", "b 2", "a 2", "b end", "a end"]
    assert not trainer.is_before_training
    assert 0 < trainer.elapsed_time == trainer.elapsed_time
    assert (tmp_path / "new" / "folder").is_dir()
    with pytest.raises(RuntimeError, match="has finished"):
        trainer.run()


@pytest.mark.parametrize("announce", [True, False])
def test_an_error_reaches_every_extension_and_then_the_caller(tmp_path, capsys, announce):
    trainer, events = simple(tmp_path), []
    trainer.extend(Recorder(events, "error"), "a")
    trainer.extend(Recorder(events, "1"), "b")
    with pytest.raises(ZeroDivisionError, match="1"), pytest.warns(UserWarning, match="`on_error` of a"):
        trainer.run(show_loop_exception_msg=announce)
    assert events[-4:] == ["a error", "b error", "a end", "b end"]
    assert bool(capsys.readouterr().err) == announce


@pytest.mark.parametrize("hook", ["begin", "end"])
def test_all_are_finalized_when_one_fails(tmp_path, hook):
    trainer, events = simple(tmp_path), []
    trainer.extend(Recorder(events, hook), "a")
    trainer.extend(Recorder(events), "b")
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert events[-2:] == ["a end", "b end"]


def test_names(tmp_path):
    def mine(trainer):
        pass

    trainer, recorders = simple(tmp_path), [Recorder([]) for _ in range(3)]
    for extension in (*recorders, mine, recorders[0].note):
        trainer.extend(extension)
    assert [recorder.name for recorder in recorders] == ["Recorder", "Recorder_1", "Recorder_2"]
    assert trainer.get_extension("mine") is mine
    assert trainer.get_extension("note") == recorders[0].note
    with pytest.raises(ValueError, match="reserved"):
        trainer.extend(mine, name="training")
    with pytest.raises(ValueError, match="no extension named 'other'"):
        trainer.get_extension("other")
    for wrong in (5, extensions.LogReport):
        with pytest.raises(TypeError, match=r"callable|brackets"):
            trainer.extend(wrong)


def test_make_extension(tmp_path):
    events = []

    @training.make_extension(
        (1, "epoch"), "named", 7, lambda: events.append("end"), lambda _: events.append("begin")
    )
    def extension(trainer):
        events.append(trainer.updater.iteration)

    trainer = run(training.Trainer(simple(tmp_path).updater, (2, "epoch"), tmp_path, [extension]))
    assert events == ["begin", 4, 8, "end"]
    assert trainer.get_extension("named").priority == 7


def test_an_extension_whose_trigger_has_finished_is_not_initialized(tmp_path):
    trainer, events, once = simple(tmp_path), [], triggers.OnceTrigger()
    once(trainer)
    trainer.extend(Recorder(events), "a", once)
    trainer.run()
    assert events == ["a end"]


def every_other_call():
    calls = iter(range(100))
    return lambda trainer: next(calls) % 2


@pytest.mark.parametrize("make", [lambda: triggers.IntervalTrigger(2, "iteration"), every_other_call])
def test_a_shared_trigger_fires_for_all(tmp_path, make):
    trainer, events, trigger = simple(tmp_path, (3, "iteration")), [], make()
    for name in "ab":
        trainer.extend(Recorder(events), name, trigger)
    trainer.run()
    assert events[2:-2] == ["a 2", "b 2"]


def test_each_iteration_has_a_new_observation_with_the_parts_named(tmp_path):
    model, seen = Classifier(), []
    model.net[0].register_forward_hook(lambda layer, *_: report({"called": 1}, layer))
    trainer = simple(tmp_path, lambda trainer: len(seen) == 2, model=model)
    trainer.extend(lambda trainer: seen.append(trainer.observation))
    trainer.run()
    assert seen[0] is not seen[1]
    assert set(seen[0]) == {"main/loss", "main/accuracy", "main/prediction", "main/net/0/called"}


def test_an_updater_of_ones_own(tmp_path):
    class Counter(training.Updater):
        def update(self):
            self.iteration += 1

    trainer = training.Trainer(Counter(), (3, "iteration"), tmp_path)
    trainer.extend(extensions.snapshot(), trigger=(3, "iteration"))
    trainer.run()
    assert torch.load(tmp_path / "snapshot_iter_3")["updater"] == {"iteration": 3}


def test_a_second_interrupt_does_not_wait(tmp_path):
    trainer, before = simple(tmp_path), signal.getsignal(signal.SIGINT)
    for _ in range(2):
        signal_at(trainer, 2)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert files(tmp_path) == []
    assert signal.getsignal(signal.SIGINT) is before


def test_the_programs_own_sigterm_handler_is_called_after_the_snapshot(tmp_path):
    trainer, seen = simple(tmp_path), []
    signal_at(trainer, 3, signal.SIGTERM)
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(files(tmp_path)))
    try:
        trainer.run()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [["snapshot_iter_3"]]


def test_a_run_in_another_thread(tmp_path):
    trainer = simple(tmp_path)
    thread = threading.Thread(target=trainer.run)
    thread.start()
    thread.join()
    assert trainer.updater.iteration == 8


def test_memory_does_not_grow_with_the_iterations(tmp_path):
    trainer, used = simple(tmp_path, (600, "iteration")), []
    trainer.extend(extensions.LogReport(trigger=(1000, "iteration")))
    trainer.extend(lambda _: used.append(tracemalloc.take_snapshot()), trigger=(200, "iteration"))
    tracemalloc.start()
    try:
        trainer.run()
    finally:
        tracemalloc.stop()
    ours = tracemalloc.Filter(True, f"{kit.trainer.__path__[0]}/*")
    first, _, last = (len(snapshot.filter_traces([ours]).traces) for snapshot in used)
    assert last - first < 100


def test_deleting_a_trainer_frees_its_model_without_the_garbage_collector(tmp_path):
    run(simple(tmp_path))  # The first optimizer imports modules, whose frames can keep it alive.
    gc.disable()
    try:
        model = weakref.ref(run(simple(tmp_path)).updater.get_all_models()["main"])
        assert model() is None
    finally:
        gc.enable()
