"""`acc.fit`: the whole training loop in one call. `loop.py` is the place to start reading."""
