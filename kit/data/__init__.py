"""Data sets as NumPy arrays, folds and submissions. Imports no framework."""

from kit.data.folds import CrossValidation, Fold, cross_validate
from kit.data.images import ImageData
from kit.data.loading import load
from kit.data.search import find_attached
from kit.data.submission import write_submission

__all__ = [
    "CrossValidation",
    "Fold",
    "ImageData",
    "cross_validate",
    "find_attached",
    "load",
    "write_submission",
]
