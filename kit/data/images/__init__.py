"""Datasets of image files, in a folder or a zip archive."""
