# ---
# jupyter:
#   kit: {accelerator: gpu}
# ---

# %% [markdown]
# # How do I get from a Kaggle data set to a submission I can trust?
#
# This notebook makes a `submission.csv` for the Digit Recognizer competition, or for any other image
# classification competition. It also estimates your score by cross-validation, so you do not have to spend a
# submission to find it out. If the session ends early, run all cells again. The notebook then skips the
# finished folds and resumes the unfinished one.
#
# On Kaggle, attach the competition with Add Input, and select a GPU or TPU. You can leave the internet off if
# the kit is bundled into the notebook or attached as a wheel. Without an accelerator, the same code does a
# quick run on at most 3,000 training images. The stored outputs come from such a run on two CPU cores. After
# you change a field in a form, run the cells below it again.
#
# ## Set-up

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", processes=["auto", 1, 2])

# %%
import os

from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, channels_last=True)
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print(acc)
print("Full run." if FULL else "No accelerator: a quick run.")
source = kit.display.settings_form(data="digit-recognizer", image_size=["auto", 32, 64, 128], submit="auto")

# %% [markdown]
# ## Data
#
# Set `data` above to the name of an attached competition or dataset, or to a path. The path can lead to a CSV
# file of pixels, to one folder per class, or to images with a CSV file of labels. If Digit Recognizer is
# neither attached nor in the working folder, we write the kit's MNIST sample in its format as a stand-in.
#
# `check_submission` makes sure, before any training, that we can fill in the sample submission. If the sample
# does not show whether it wants classes or probabilities, the error says what to enter in `submit`.

# %%
competition = kit.data.find_attached(source.data) or source.data
is_real = competition != "digit-recognizer"
if not is_real:
    print("The competition is not attached. Using a stand-in, whose submission Kaggle would reject.")
    competition = kit.data.write_example_competition("result/stand-in")

data = kit.data.load(competition, image_size=source.image_size)
print(data)
print(kit.data.check_submission(data, submit=source.submit))
kit.display.show_images(data.x_train, data.y_train, class_names=data.class_names)

# %% [markdown]
# A competition's test images have no labels, so we have to evaluate the model on training images that we hold
# out.
#
# ## Model
#
# We use a small network, because it has to be trained once for each fold.

# %%
import math

import torch
from torch import nn

most = None if FULL else 3000
images, labels, names = data.x_train[:most], data.y_train[:most], data.class_names
height, width, channels = images.shape[1:]


def block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def make_model():
    return nn.Sequential(
        block(channels, 16, stride=2),
        block(16, 32, stride=1),
        block(32, 64, stride=2),
        nn.Flatten(),
        nn.Dropout(0.4),
        nn.Linear(64 * math.ceil(height / 4) * math.ceil(width / 4), len(names)),
    )


print(f"{sum(weights.numel() for weights in make_model().parameters()):,} parameters")

# %% [markdown]
# ## Training
#
# `epochs` is an upper limit: a fold stops early when its validation loss has not improved for `patience`
# epochs.

# %%
settings = kit.display.settings_form(
    folds=5 if FULL else 3,
    epochs=40 if FULL else 12,
    patience=4 if FULL else 2,
    batch_size=64,
    learning_rate=0.003,
    augment=["no", "crop", "crop and flip"],
    seed=0,
)

# %% [markdown]
# Each fold trains a new model on all cores or GPUs, or resumes from its last checkpoint. The last epoch is
# rarely the best one, so `fit` ends with the weights that had the lowest validation loss.

# %%
from functools import partial

from kit.pytorch import crop_and_flip


def train_fold(fold):
    acc.manual_seed(settings.seed + fold.number)  # the same result whether or not earlier folds were skipped
    model = make_model()
    crop = partial(crop_and_flip, padding=min(height, width) // 8, flip="flip" in settings.augment)
    acc.fit(
        model,
        (images[fold.train], labels[fold.train]),
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.AdamW(model.parameters(), settings.learning_rate),
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        augment=None if settings.augment == "no" else crop,
        validation=(images[fold.validation], labels[fold.validation]),
        minimize="val_loss",
        patience=settings.patience,
        checkpoints=fold.checkpoints,
        processes=choice.processes,
        title=f"Fold {fold.number}",
    )
    acc.save({"weights": model.state_dict(), "classes": names}, fold.folder / "model.pt")
    return acc.predict(model, images[fold.validation]).softmax(1), acc.predict(model, data.x_test).softmax(1)


# %% [markdown]
# `cross_validate` makes stratified folds, in which every class has the same proportion, and it saves each
# fold's predictions as soon as the fold ends. You can pass any scikit-learn splitter instead of the number of
# folds.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back. A
# new test set gets new predictions without training again.

# %% tags=["nbval-ignore-output"]
result = None  # so that an interrupt does not leave an earlier result to be submitted
checkpoints = kit.Checkpoints.named("kaggle_digits", every=(1, "minute"))
result = kit.data.cross_validate(train_fold, labels, settings.folds, folder=checkpoints)
if result.out_of_time:
    print("The time budget ended training, so the figures below are provisional. Run all again to go on.")

# %% [markdown]
# The training loss keeps falling after the validation loss has levelled off. At that point, early stopping
# ends the fold.
#
# ## Result
#
# Each training image was held out in exactly one fold, so `out_of_fold` has a prediction for every image from
# a model that was not trained on it. The accuracy is slightly optimistic, because we used the same images to
# choose each fold's best epoch.

# %%
import numpy as np

correct = result.out_of_fold.argmax(1) == labels
baseline = np.bincount(labels).max() / len(labels)
for fold in result.folds:
    print(f"Fold {fold.number}: {correct[fold.validation].mean():.2%}")
print(f"Out of fold: {correct.mean():.2%}, against {baseline:.2%} for always naming the commonest class")
scored = ~np.isnan(result.out_of_fold[:, 0])  # all, unless the time budget ended training
kit.display.browse_mistakes(images[scored], labels[scored], result.out_of_fold[scored], class_names=names)

# %% [markdown]
# The differences between the folds show how much the accuracy varies by chance. If a change to the model
# gains less than that, it may not be a real improvement.
#
# ## Submission
#
# `result.test` is the mean of the probabilities that the folds predicted. `write_submission` turns it into
# what the sample asks for, which is a class, a probability, or one column per class. It keeps the sample's
# header and row order. A real submission is written to the working folder, where Kaggle looks for it.

# %%
from pathlib import Path

submission = Path("submission.csv" if is_real else "result/submission.csv")
kit.data.write_submission(submission, result.test, data=data, submit=source.submit)
print(*submission.read_text("utf-8").splitlines()[:3], sep="\n")
guesses = result.test.argmax(1)
kit.display.show_images(data.x_test, guesses, class_names=names, title="Predicted classes")

# %% [markdown]
# If the test labels are known, as they are for the stand-in data, we can also score the predictions.

# %%
truth = data.y_test if is_real else kit.data.load("mnist", sample=True).y_test
print(f"Test accuracy: {(guesses == truth).mean():.2%}" if len(truth) else "Only Kaggle can score them.")

# %% [markdown]
# ## Use a model
#
# Each fold has saved its model. This cell needs only torch and `make_model`.

# %%
saved, reloaded = torch.load(result.folds[0].folder / "model.pt"), make_model().eval()
reloaded.load_state_dict(saved["weights"])
image = torch.tensor(data.x_test[0]).permute(2, 0, 1) / 255
print("First test image:", saved["classes"][reloaded(image[None]).argmax()])

# %% [markdown]
# ## Next
#
# - Set `augment` to `crop`, and see whether the out-of-fold accuracy improves by more than the differences
#   between the folds. Use flips for photographs, but not for digits.
# - Try a pretrained model. The kit's `docs/competitions.md` has an example with timm.
#
# The notebooks `cnn_pytorch_xla` and `cnn_keras_tpu` explain training in more detail. You can use
# `cross_validate` with Keras too.
