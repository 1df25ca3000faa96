"""Keras 3 on any accelerator. Importing this package does not import Keras: `setup` does."""

from kit.keras.runtime import Runtime, dashboard
from kit.keras.start import setup

__all__ = ["Runtime", "dashboard", "setup"]
