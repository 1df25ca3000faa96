"""CSV and JSON Lines files: pixels, texts and submissions."""
