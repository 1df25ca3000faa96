"""Trace a training step once on XLA, and afterwards replay it by running its compiled program directly."""
