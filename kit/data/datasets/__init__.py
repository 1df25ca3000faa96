"""Standard datasets, and the array formats that they are published in."""
