"""What transformers, timm and peft need: half-precision weights, saving and padding text."""
