"""Keras on JAX, which runs one program across all devices."""
