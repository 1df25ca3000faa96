"""What pretrained models need: their precision, their files, their text and generation."""
