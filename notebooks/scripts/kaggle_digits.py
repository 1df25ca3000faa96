# ---
# jupyter:
#   kit: {accelerator: gpu}
# ---

# %% [markdown]
# # How do I get from a Kaggle data set to a submission I can trust?
#
# This notebook enters the Digit Recognizer competition. You end with a `submission.csv`, and with an
# estimate of its score that costs no submission. If the session is cut off, run all cells again: finished
# folds are not trained twice, and the unfinished one goes on.
#
# On Kaggle, attach the competition (Add Input) and select a GPU or TPU. The internet can stay off if the kit
# is [bundled or attached as a wheel](../docs/notebooks.md). Without an accelerator the same code does a quick
# run on a part of the data. The stored outputs are from such a run, on two busy Intel Xeon cores.

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto")

# %%
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from kit.display import Dashboard, browse_mistakes, show_images
from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, channels_last=True)
print(acc)

# %% [markdown]
# ## Settings
#
# `MAX_EPOCHS` is only a ceiling: a fold stops once its validation loss has not improved for `PATIENCE`
# epochs. The settings are part of the folder's name, so changing one starts new folds. After changing the
# model, change `EXPERIMENT`.
#
# Training is saved in the folder `CHECKPOINTS`. Run all again, and it goes on from there; name another folder
# to start afresh. On Colab choose one on your mounted Drive. On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/kaggle_digits"  # @param {type:"string"}
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
FOLDS, MAX_EPOCHS, PATIENCE = (5, 40, 4) if FULL else (3, 12, 2)
MAX_ROWS = None if FULL else 3000
SEED, BATCH_SIZE, LEARNING_RATE = 0, 64, 3e-3
EXPERIMENT = f"cnn-{FOLDS}-{MAX_EPOCHS}-{PATIENCE}-{SEED}-{BATCH_SIZE}-{LEARNING_RATE}"
print("Full run." if FULL else f"Quick run, on {MAX_ROWS:,} training images at most.")

# %% [markdown]
# ## Data
#
# Kaggle mounts a competition in one of several places, and `find_attached` looks in each. If it is not
# attached, the kit's MNIST sample is written in the competition's format, so that the rest is the same.


# %%
def write_stand_in(folder):
    sample = kit.data.load("mnist", sample=True)
    train, test = (images.reshape(-1, 784) for images in (sample.x_train, sample.x_test))
    pixels = ",".join(f"pixel{number}" for number in range(784))
    folder.mkdir(parents=True, exist_ok=True)
    for name, header, columns in [
        ("train.csv", f"label,{pixels}", [sample.y_train, train]),
        ("test.csv", pixels, [test]),
        ("sample_submission.csv", "ImageId,Label", [np.arange(len(test)) + 1, np.zeros(len(test))]),
    ]:
        np.savetxt(folder / name, np.column_stack(columns), "%d", ",", header=header, comments="")
    return folder


competition = kit.data.find_attached("digit-recognizer")
is_real = competition is not None
if not is_real:
    print("The competition is not attached. Using a stand-in, whose submission Kaggle would reject.")
    competition = write_stand_in(Path("result/stand-in"))

# %%
data = kit.data.load(competition)
images, labels = data.x_train[:MAX_ROWS], data.y_train[:MAX_ROWS]
print(f"Training images {images.shape}, test images {data.x_test.shape}, values 0 to {images.max()}")
show_images(images, labels)

# %% [markdown]
# The test images come without labels, so every decision below rests on training images that were held out.
#
# ## Model
#
# A small network is enough, and it has to be trained once for each fold.


# %%
def block(inputs, outputs, stride):
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def make_model():
    features = [*block(1, 16, stride=2), *block(16, 32, stride=1), *block(32, 64, stride=2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.4), nn.Linear(64 * 7 * 7, 10))


print(f"{sum(weights.numel() for weights in make_model().parameters()):,} parameters")

# %% [markdown]
# ## Training
#
# An epoch is the usual loop. `acc.batches` turns the uint8 images into floats on the device, and the loss is
# summed there too, because reading it at every step would make a TPU wait.


# %%
def train_epoch(model, optimizer, batches, board, values):
    total = values["total"] = torch.zeros((), device=acc.device)
    for x, y in batches:
        optimizer.zero_grad()
        with acc.autocast():
            loss = F.cross_entropy(model(x), y)
        acc.backward(loss)
        total += loss.detach().float() * len(y)
        acc.step(optimizer)
        board.advance(len(y))
    return total.item()


# %% [markdown]
# A fold trains a fresh model, or goes on from its last checkpoint, and saves the model whenever the
# validation loss reaches a new low. The last epoch is rarely the best, so that file makes the predictions.


# %%
def train_fold(fold):
    acc.manual_seed(SEED + fold.number)  # the same result whether or not earlier folds were skipped
    model = make_model()
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE))
    run = acc.resume(fold.checkpoints, model=model, optimizer=optimizer)
    batches = run.batches((images[fold.train], labels[fold.train]), BATCH_SIZE, shuffle=True)
    x_val, y_val = images[fold.validation], torch.from_numpy(labels[fold.validation])
    val_losses = run.values.setdefault("val_losses", [])
    with Dashboard(MAX_EPOCHS * len(batches), f"Fold {fold.number}", initial_step=run.iteration) as board:
        for epoch in run.epochs(MAX_EPOCHS):
            loss = train_epoch(model, optimizer, batches, board, run.values) / len(fold.train)
            if not run.out_of_time:
                val_losses.append(F.cross_entropy(acc.predict(model, x_val), y_val).item())
                board.log(epoch=epoch + 1, loss=loss, val_loss=val_losses[-1])
                run.save_best(model.state_dict(), score=-val_losses[-1])
                if epoch - np.argmin(val_losses) >= PATIENCE:
                    run.stop()
    if val_losses:
        model.load_state_dict(torch.load(run.best_path))
    return acc.predict(model, x_val).softmax(1), acc.predict(model, data.x_test).softmax(1)


# %% [markdown]
# `cross_validate` makes stratified folds, each with the same share of every digit, and saves a fold's
# predictions as soon as it has them. Any scikit-learn splitter can take the place of `FOLDS`.

# %% tags=["nbval-ignore-output"]
folder = Path(CHECKPOINTS, "competition" if is_real else "stand-in", EXPERIMENT)
checkpoints = kit.Checkpoints(folder, every=(1, "minute"))
result = kit.data.cross_validate(train_fold, labels, FOLDS, folder=checkpoints)

# %% [markdown]
# The training loss keeps falling after the validation loss has levelled off: that is where a fold stops.
#
# ## Result
#
# Each training image was held out exactly once, so `out_of_fold` scores all of them, each by a model that did
# not train on it. The figure is slightly flattering, since the same images chose the checkpoints.

# %%
correct = result.out_of_fold.argmax(1) == labels
baseline = np.bincount(labels).max() / len(labels)
for fold in result.folds:
    print(f"Fold {fold.number}: {correct[fold.validation].mean():.2%}")
print(f"Out of fold: {correct.mean():.2%}, against {baseline:.2%} for always naming the commonest digit")

# %%
browse_mistakes(images, labels, result.out_of_fold)

# %% [markdown]
# The spread between the folds shows how large a difference chance alone makes. Distrust a change to the model
# that gains less.
#
# ## Submission
#
# `result.test` is the mean of the folds' probabilities, in the order of `test.csv`. `write_submission` takes
# the header and the ids from the sample, and refuses a wrong number of rows or a missing value. The file goes
# into the working folder, where Kaggle looks for it.

# %%
digits = result.test.argmax(1)
submission = Path("submission.csv" if is_real else "result/submission.csv")
kit.data.write_submission(submission, digits, sample=competition / "sample_submission.csv")
print(f"{submission}: {len(digits):,} rows under the header {submission.read_text().splitlines()[0]}")
show_images(data.x_test, digits, title="The first test images and their submitted labels")

# %% [markdown]
# ## Check
#
# A checkpoint must reproduce its fold's predictions (within the rounding of another device), and a second
# call must train nothing. The stand-in's test labels are known, so there the submission itself is scored.

# %%
if result.out_of_time:
    print("The time budget ended training, so the figures above are provisional. Run all again to go on.")
else:
    assert correct.mean() > 0.93 > baseline
    first, reloaded = result.folds[0], make_model()
    reloaded.load_state_dict(torch.load(first.folder / "best.pt"))
    scores = acc.predict(reloaded, images[first.validation]).softmax(1)
    np.testing.assert_allclose(scores, result.out_of_fold[first.validation], atol=0.02)
    again = kit.data.cross_validate(train_fold, labels, FOLDS, folder=checkpoints)
    assert np.array_equal(again.test, result.test)
    if not is_real:
        submitted = np.loadtxt(submission, int, delimiter=",", skiprows=1)[:, 1]
        score = (submitted == kit.data.load("mnist", sample=True).y_test).mean()
        print(f"The stand-in submission scores {score:.2%}")
        assert score > 0.93

# %% [markdown]
# ## Next
#
# - Shift each training batch by a pixel or two, and see whether the out-of-fold accuracy gains more than the
#   spread between the folds.
# - Swap in a pretrained model that reads image files: [the manual](../docs/competitions.md) uses timm.
#
# The notebooks [cnn_pytorch_xla](cnn_pytorch_xla.ipynb) and [cnn_keras_tpu](cnn_keras_tpu.ipynb) explain the
# training itself. `cross_validate` works with Keras just as well.
