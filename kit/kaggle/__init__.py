"""Push a notebook to Kaggle, follow it, and continue it. `kit kaggle` is the public interface."""
