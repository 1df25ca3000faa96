assert accuracy > 0.8 > 2 * baseline, (accuracy, baseline)
assert (again == guesses[:32]).all()
assert tuple(reopened.config.id2label.values()) == data.class_names
assert not any("lora" in name for name in reopened.state_dict())

# A second run finds the first one finished.
assert np.array_equal(launch(train, device=acc)[1], guesses)
