"""Carry on after a cut-off: PyTorch's state in the files of `kit.Checkpoints`."""
