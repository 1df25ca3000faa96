"""All that exists only for torch_xla. Nothing here is imported on another device."""
