"""Checkpoints on JAX with one device."""

import sys

import kit
from tests.keras.worker import run_cases

sys.modules["tensorflow"] = None
runtime = kit.keras.setup("jax", device="cpu")

from tests.keras import resume_cases, resume_stories  # noqa: E402

resume_cases.runtime = runtime
run_cases(resume_cases, resume_stories)
