"""Data sets as NumPy arrays. Imports no framework."""

from kit.data.images import ImageData
from kit.data.loading import load

__all__ = ["ImageData", "load"]
