"""Spare each Python that the tests start about a second of collecting the frameworks' objects."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
