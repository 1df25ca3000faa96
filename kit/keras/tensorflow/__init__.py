"""Keras on TensorFlow, which runs a replica of each step on each device."""
