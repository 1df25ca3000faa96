"""Datasets as NumPy arrays, cross-validation and submissions. This package imports no framework."""

from kit.data.arrays import ImageData
from kit.data.examples import write_example_competition, write_example_texts
from kit.data.folds import CrossValidation, Fold, cross_validate
from kit.data.loading import load
from kit.data.search import find_attached
from kit.data.tables.submission import check_submission, write_submission
from kit.data.tables.texts import TextData, load_texts

__all__ = [
    "CrossValidation",
    "Fold",
    "ImageData",
    "TextData",
    "check_submission",
    "cross_validate",
    "find_attached",
    "load",
    "load_texts",
    "write_example_competition",
    "write_example_texts",
    "write_submission",
]
