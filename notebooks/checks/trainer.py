assert len(log) == settings.epochs
assert list(resumed) == ["by hand", "with autoload"]
for resumed_weights, resumed_log in resumed.values():
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
    assert resumed_log == log
assert accuracy > 0.85, accuracy
