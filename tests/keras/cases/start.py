"""Setting Keras up, its precision, and the doctor's check."""

import keras
import numpy as np
import pytest
from keras import layers

import kit
from kit.keras import seeds, selfcheck
from kit.runtime.selfcheck import tolerance
from tests.keras.cases.models import X, assert_close, classifier
from tests.keras.worker import on


def set_up(**options):
    return kit.keras.setup(keras.backend.backend(), **options)


@on("jax", "tensorflow")
def case_a_users_dtype_policy_is_kept():
    def built_with(runtime):
        with runtime.scope():
            return layers.Dense(1).dtype_policy.name, runtime.precision

    runtime = set_up(precision="bf16")
    with pytest.raises(ValueError, match="Choose one of: fp32, bf16, fp16"):
        runtime.precision = "float32"
    assert built_with(runtime) == ("mixed_bfloat16", "bf16")
    keras.config.set_dtype_policy("float32")
    assert built_with(runtime) == ("float32", "fp32")
    keras.config.set_dtype_policy("mixed_float16")
    assert built_with(runtime) == built_with(set_up()) == ("mixed_float16", "fp16")
    keras.utils.clear_session(free_memory=False)
    assert built_with(runtime) == built_with(runtime) == ("mixed_bfloat16", "bf16")
    keras.config.set_dtype_policy("bfloat16")
    assert built_with(set_up()) == ("bfloat16", "bfloat16")
    assert built_with(set_up(precision="fp32")) == ("float32", "fp32")


def drawn(**options):
    """The initial weights of a layer after another set-up."""
    with set_up(**options).scope():
        return keras.Sequential([keras.Input((1,)), layers.Dense(2)]).get_weights()[0].tobytes()


@on("jax", "tensorflow")
def case_a_seed_that_was_just_set_is_kept(patch):
    patch.setattr(seeds._automatic, "seed", 0)
    expected = {seed: drawn(seed=seed) for seed in (1, 2, 3, 0)}
    assert len(set(expected.values())) == 4
    for between in (lambda: None, np.random.random, lambda: keras.utils.clear_session(free_memory=False)):
        for seed in (0, 1, 2, 3):
            keras.utils.set_random_seed(seed)
            between()
            assert drawn() == drawn() == expected[seed]
    keras.utils.set_random_seed(1)
    assert drawn(seed=2) == expected[2]


@on("jax")
def case_a_notebook_does_not_inherit_the_seeds_of_its_later_cells(one, patch):
    patch.setattr(seeds._automatic, "seed", 0)
    with one.scope():
        model = classifier()
    first = drawn(seed=0)
    set_up(seed=5)
    assert drawn() == first
    keras.utils.set_random_seed(6)
    with one.scope():
        classifier()
    assert drawn() == first
    keras.utils.set_random_seed(7)
    one.predict(model, X[:3])
    assert drawn() == first


@on("jax")
def case_mixed_precision_on_one_cpu_predicts_float32():
    mixed = kit.keras.setup(device="cpu", precision="bf16")
    with mixed.scope():
        model = classifier()
    assert (mixed.device_count, model.layers[0].compute_dtype) == (1, "bfloat16")
    assert mixed.predict(model, X[:3]).dtype == np.float32


@on("jax", "tensorflow")
def case_models_outlive_another_setup_and_a_file(several, folder):
    with several.scope():
        model = classifier()
    again = kit.keras.setup(several.backend)
    scores = again.predict(model, X[:3])
    model.save(f"{folder}/model.keras")
    with again.scope():
        assert_close(again.predict(keras.saving.load_model(f"{folder}/model.keras"), X[:3]), scores)


@on("jax", "tensorflow")
def case_the_doctors_check_passes_and_catches_rows_of_unequal_weight():
    def fit_unevenly(runtime, model, x, y, size, *arguments, fit=kit.keras.Runtime.fit, **options):
        """As if each device's mean counted equally, whatever its rows."""
        weights = []
        for batch in np.split(y, range(size, len(y), size)):
            shares = [share for share in np.array_split(batch, runtime.device_count) if len(share)]
            weights += [len(batch) / len(shares) / len(share) for share in shares for _ in share]
        return fit(runtime, model, x, y, size, *arguments, sample_weight=np.array(weights), **options)

    right = selfcheck.check("fp32", keras.backend.backend())
    assert all(right.checks().values()), right
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kit.keras.Runtime, "fit", fit_unevenly)
        wrong = selfcheck.check("fp32", keras.backend.backend())
    assert wrong.weights_differ > tolerance(accelerated=True, rounds_products=True)
