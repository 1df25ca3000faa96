assert not result.out_of_time
assert correct.mean() > 0.93 > baseline, correct.mean()

# A saved model reproduces its fold's predictions, within the rounding of another device.
first = result.folds[0]
scores = acc.predict(reloaded, images[first.validation]).softmax(1)
np.testing.assert_allclose(scores, result.out_of_fold[first.validation], atol=0.02)

# A second call trains nothing.
written = {path: path.stat().st_mtime_ns for path in checkpoints.folder.glob("fold-*/*")}
again = kit.data.cross_validate(train_fold, labels, settings.folds, folder=checkpoints)
assert written == {path: path.stat().st_mtime_ns for path in checkpoints.folder.glob("fold-*/*")}
assert np.array_equal(again.test, result.test)

if not is_real:
    submitted = np.loadtxt(submission, int, delimiter=",", skiprows=1)[:, 1]
    assert (submitted == truth).mean() > 0.93
