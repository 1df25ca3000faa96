"""Trace a step once on XLA, and run its compiled program from then on."""
