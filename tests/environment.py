"""A pytest plugin that gives every test, and so its subprocesses, the environment that the run began with.

Importing JAX, TensorFlow or torch_xla sets variables such as TF_CPP_MIN_LOG_LEVEL and XLA_FLAGS.
"""

import os
from unittest import mock

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with mock.patch.dict(os.environ):
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def _module_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _test_environment():
    with mock.patch.dict(os.environ):
        yield
