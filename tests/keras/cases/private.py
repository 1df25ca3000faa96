"""A Keras that lacks a private name loses only the feature that needs it."""

import contextlib
import inspect
import pkgutil
from importlib.util import find_spec

import keras
import pytest
from keras import callbacks

import kit
from kit.errors import KitError
from kit.keras import private
from tests.keras.cases import devices
from tests.keras.cases.models import X, Y, one_input
from tests.keras.worker import on

FEATURES = [each for each in vars(private).values() if isinstance(each, private.Feature)]
DATA = X[:8], Y[:8]


@contextlib.contextmanager
def lacking(place, name):
    """Rename an attribute throughout one of Keras's modules or classes, as a new version might."""

    def forget():
        for feature in FEATURES:
            vars(feature).pop("missing", None)

    owner = pkgutil.resolve_name(place)
    with pytest.MonkeyPatch.context() as patch:
        if name in vars(owner):
            patch.setattr(owner, "renamed", vars(owner)[name], raising=False)
            patch.delattr(owner, name)
        for function in map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values())):
            names = tuple("renamed" if each == name else each for each in function.__code__.co_names)
            patch.setattr(function, "__code__", function.__code__.replace(co_names=names))
        forget()
        try:
            yield
        finally:
            forget()


def refused(feature, name):
    return pytest.raises(KitError, match=rf"lacks .* for {feature}: .*\.{name}\b.*pip install")


def model_on(name):
    with devices.set_up(name).scope():
        return one_input()


@on("jax_with_others", "tensorflow")
def case_the_installed_keras_lacks_nothing():
    is_needed = {
        private.JAX_DEVICES.title: keras.backend.backend() == "jax",
        private.STACKING.title: private.stacks_batches(),
        private.TF_DATA.title: find_spec("tensorflow"),
    }
    needed = [feature for feature in FEATURES if is_needed.get(feature.title, True)]
    assert [name for feature in needed for name in feature.missing] == []


@on("jax")
def case_a_name_for_checkpoints_is_needed_only_with_checkpoints(one, folder):
    model = model_on("one")
    with lacking("keras.src.trainers.epoch_iterator:EpochIterator", "_interrupted_warning"):
        kit.keras.setup(device="cpu")
        one.fit(model, *DATA, verbose=0)
        assert one.evaluate(model, *DATA)["loss"] > 0
        assert one.predict(model, DATA[0]).shape == (8, 3)
        with refused("fit with checkpoints", "_interrupted_warning"):
            one.fit(model, *DATA, checkpoints=kit.Checkpoints(folder))
    assert not list(folder.iterdir())


@on("jax")
def case_a_name_for_one_callback_is_needed_only_to_resume_that_callback(one, folder):
    model, saver = model_on("one"), callbacks.ModelCheckpoint(folder / "model.keras")
    for name in ("_save_model", "_last_batch_seen"):
        with lacking("keras:callbacks.ModelCheckpoint", name):
            one.fit(model, *DATA, verbose=0, checkpoints=kit.Checkpoints(folder / name))
            with refused("resuming a ModelCheckpoint", name):
                one.fit(model, *DATA, callbacks=[saver], checkpoints=kit.Checkpoints(folder / "saver"))


@on("jax")
def case_a_name_for_the_automatic_seed_is_not_needed_with_a_number():
    with lacking("keras.src.utils.rng_utils", "GLOBAL_RANDOM_SEED"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.utils, "set_random_seed", lambda seed: None)
        kit.keras.setup(seed=0)
        with refused(r'setup\(seed="auto"\)', "GLOBAL_RANDOM_SEED"):
            kit.keras.setup()


@on("jax")
def case_a_name_for_several_devices_is_not_needed_on_one():
    with lacking("keras.src.backend.jax.distribution_lib", "distribute_data_input"):
        model = model_on("one")
        assert devices.latest.predict(model, DATA[0]).shape == (8, 3)
        model = model_on("several")
        with refused("batches of any size on several devices", "distribute_data_input"):
            devices.latest.predict(model, DATA[0])


@on("jax", "tensorflow")
def case_a_name_for_the_runtime_s_methods_is_not_needed_by_setup():
    with lacking("keras.src.trainers.data_adapters.array_slicing", "train_validation_split"):
        model = model_on("one")
        assert model(DATA[0]).shape == (8, 3)
        with refused("fit, evaluate and predict", "train_validation_split"):
            devices.latest.fit(model, *DATA)
