goal = 0.99 if FULL and settings.epochs >= 12 else {1: baseline, 2: 0.91}.get(settings.epochs, 0.93)
assert test_accuracy >= goal, f"{test_accuracy:.2%} is below {goal:.2%}"
assert fast_accuracy >= (0.985 if FULL else 0.95), fast_accuracy
np.testing.assert_allclose(chances, np.exp(scores[0]) / np.exp(scores[0]).sum(), atol=1e-4)
