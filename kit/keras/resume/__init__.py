"""`Runtime.fit` with checkpoints. These modules import Keras."""
