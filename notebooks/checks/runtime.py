assert difference < 1e-2, difference
assert x.device.type == layer.weight.device.type == device.type != left_behind.device.type
