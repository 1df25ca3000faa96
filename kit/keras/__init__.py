"""Keras 3 on any accelerator. Importing this package does not import Keras: `setup` does."""

from kit.keras.layers import crop_and_flip
from kit.keras.runtime import Runtime, dashboard
from kit.keras.start import setup

__all__ = ["Runtime", "crop_and_flip", "dashboard", "setup"]
