assert errors["mean image"] < 1.5 * x_test.var(0).mean(), "the baseline is on another scale"
assert all(errors[name] < errors["mean image"] for name in models), errors
assert noise_errors["trained on noise"] < noise_errors["with noise"], noise_errors
np.testing.assert_allclose(again, rebuilt["convolutional"][:1], atol=1e-5)
