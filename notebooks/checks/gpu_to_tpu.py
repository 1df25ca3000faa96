assert ported.complete
assert after > 0.75, after
assert abs(after - original) < 0.02, (after, original)
if BY_HAND:
    assert losses[-1] < losses[0], losses
    assert scores.dtype == torch.bfloat16
    assert all(torch.equal(weights[name], value.cpu()) for name, value in model.state_dict().items())
    assert accuracy_of("result/by_hand.pt") > 0.75
