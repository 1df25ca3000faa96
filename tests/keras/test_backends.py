from importlib.util import find_spec

import pytest

from tests.keras.worker import case_names, check


def needs(*packages):
    missing = [package for package in ("keras", *packages) if find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@needs("jax")
@pytest.mark.parametrize("case", case_names("exact") + case_names("jax_cases"))
def test_jax(case):
    check("jax_cases", case)


@needs("jax", "tensorflow")
def test_jax_takes_tf_data():
    check("jax_tf_data_cases", "case_tf_data")


@needs("tensorflow")
@pytest.mark.parametrize("case", case_names("exact") + case_names("tensorflow_cases"))
def test_tensorflow(case):
    check("tensorflow_cases", case)
