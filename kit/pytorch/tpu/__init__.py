"""What a TPU needs under both torch_xla and TorchTPU, because XLA compiles the programs of both."""
