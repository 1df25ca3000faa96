"""The one path of a batch: source, order, this process's share, conversion, device."""
