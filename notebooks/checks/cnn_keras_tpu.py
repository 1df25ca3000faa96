goal = 0.985 if FULL and settings.epochs >= 12 else {1: baseline, 2: 0.91}.get(settings.epochs, 0.93)
assert accuracy >= goal, f"{accuracy:.2%} is below {goal:.2%}"
assert fast_accuracy >= (0.985 if FULL else 0.95), fast_accuracy
assert difference <= 1e-4, difference
