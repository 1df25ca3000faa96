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
# quick run on part of the data. The stored outputs come from such a run on two busy CPU cores.

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", processes=["auto", 1, 2])

# %%
import math
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from kit.display import Dashboard, browse_mistakes, settings_form, show_images
from kit.pytorch import Accelerator, crop_and_flip, launch

acc = Accelerator(choice.accelerator, channels_last=True)
print(acc)

# %% [markdown]
# ## Settings
#
# Set `data` to the name of an attached competition or dataset, or to a path. The path can lead to a CSV file
# of pixels, to one folder per class, or to images with a CSV file of labels. `epochs` is an upper limit: a
# fold stops early when its validation loss has not improved for `patience` epochs. After you change a field
# in a form, run the cells below it again.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle you attach the previous version's output. If you edit the data, the model or a setting, a new
# experiment starts in its own folder. If you undo the edit, the earlier one comes back. A new test set gets
# new predictions without training again.

# %%
checkpoints = kit.Checkpoints.named("kaggle_digits", every=(1, "minute"))
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
SEED, MAX_ROWS = 0, None if FULL else 3000
print("Full run." if FULL else f"Quick run, on {MAX_ROWS:,} training images at most.")
source = settings_form(data="digit-recognizer", image_size=["auto", 32, 64, 96, 128])
settings = settings_form(
    folds=5 if FULL else 3,
    epochs=40 if FULL else 12,
    patience=4 if FULL else 2,
    batch_size=64,
    learning_rate=0.003,
    augment=["no", "crop", "crop and flip"],
)

# %% [markdown]
# ## Data
#
# Kaggle can mount a competition in several places, and `find_attached` looks in all of them. If Digit
# Recognizer is not attached, we write the kit's MNIST sample in the competition's format as a stand-in, so
# that the rest of the notebook works unchanged.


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


# %%
competition = kit.data.find_attached(source.data) or source.data
is_real = competition != "digit-recognizer"
if not is_real:
    print("The competition is not attached. Using a stand-in, whose submission Kaggle would reject.")
    competition = write_stand_in(Path("result/stand-in"))

data = kit.data.load(competition, image_size=source.image_size)
if not len(data.y_train) or not len(data.x_test):
    raise ValueError(f"{data}. A competition needs labelled training images, and test images to predict.")
images, labels, names = data.x_train[:MAX_ROWS], data.y_train[:MAX_ROWS], data.class_names
height, width, channels = images.shape[1:]
print(f"Training images {images.shape} of {len(names)} classes, test images {data.x_test.shape}")
show_images(images, labels, class_names=names)

# %% [markdown]
# A competition's test images have no labels, so we have to evaluate the model on training images that we hold
# out.
#
# ## Model
#
# We use a small network, because it has to be trained once for each fold.


# %%
def block(inputs, outputs, stride):
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def make_model():
    features = [*block(channels, 16, stride=2), *block(16, 32, stride=1), *block(32, 64, stride=2)]
    places = math.ceil(height / 4) * math.ceil(width / 4)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.4), nn.Linear(64 * places, len(names)))


print(f"{sum(weights.numel() for weights in make_model().parameters()):,} parameters")

# %% [markdown]
# ## Training
#
# `acc.batches` converts the uint8 images to floats on the device, and the crops and flips run there too. The
# loss is added up on the device and read once per epoch, because reading a value makes Python wait for the
# device. On XLA, `acc.compile` reuses the compiled step instead of tracing it every time.


# %%
def make_step(acc, model, optimizer):
    padding = 0 if settings.augment == "no" else min(height, width) // 8
    flip = settings.augment == "crop and flip"

    @acc.compile
    def train_step(x, y):
        optimizer.zero_grad()
        with acc.autocast():
            loss = F.cross_entropy(model(crop_and_flip(x, padding=padding, flip=flip)), y)
        acc.backward(loss)
        acc.step(optimizer)
        return loss.detach()

    return train_step


# %% [markdown]
# Each fold trains a new model, or resumes from its last checkpoint. It saves the model whenever the
# validation loss reaches a new minimum. The last epoch is rarely the best one, so we make the predictions
# with that saved model.


# %%
def train(acc, fold):
    acc.manual_seed(SEED + fold.number)  # the same result whether or not earlier folds were skipped
    model = make_model()
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters(), settings.learning_rate))
    train_step = make_step(acc, model, optimizer)
    run = acc.resume(fold.checkpoints, model=model, optimizer=optimizer)
    batches = run.batches((images[fold.train], labels[fold.train]), settings.batch_size, shuffle=True)
    x_val, y_val = images[fold.validation], torch.from_numpy(labels[fold.validation])
    log, title = run.values.setdefault("log", []), f"Fold {fold.number}"
    with Dashboard(settings.epochs * len(batches), title, initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in run.epochs(settings.epochs):
            total = run.values["total"] = torch.zeros((), device=acc.device)
            for x, y in batches:
                total += acc.mean(train_step(x, y)) * acc.batch_rows
                board.advance(acc.batch_rows)
            if not run.out_of_time:
                val_loss = F.cross_entropy(acc.predict(model, x_val), y_val).item()
                log.append({"epoch": epoch + 1, "loss": total.item() / len(fold.train), "val_loss": val_loss})
                board.log(**log[-1])
                run.save_best(model.state_dict(), score=-val_loss)
                if epoch - np.argmin([row["val_loss"] for row in log]) >= settings.patience:
                    run.stop()
        board.close(finished=not run.out_of_time)
    if log:
        model.load_state_dict(torch.load(run.best_path))
    return acc.predict(model, x_val).softmax(1), acc.predict(model, data.x_test).softmax(1)


# %% [markdown]
# `launch` runs the training of a fold on all devices. With torch_xla it uses this process, and on Kaggle's
# two GPUs it starts one worker process for each. `cross_validate` makes stratified folds, in which every
# class has the same proportion, and it saves each fold's predictions as soon as the fold ends. You can pass
# any scikit-learn splitter instead of the number of folds.


# %% tags=["nbval-ignore-output"]
def train_fold(fold):
    return launch(lambda acc: train(acc, fold), choice.processes, device=acc)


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
correct = result.out_of_fold.argmax(1) == labels
baseline = np.bincount(labels).max() / len(labels)
for fold in result.folds:
    print(f"Fold {fold.number}: {correct[fold.validation].mean():.2%}")
print(f"Out of fold: {correct.mean():.2%}, against {baseline:.2%} for always naming the commonest class")

# %%
scored = ~np.isnan(result.out_of_fold[:, 0])  # all, unless the time budget ended training
browse_mistakes(images[scored], labels[scored], result.out_of_fold[scored], class_names=names)

# %% [markdown]
# The differences between the folds show how much the accuracy varies by chance. If a change to the model
# gains less than that, it may not be a real improvement.
#
# ## Submission
#
# `result.test` is the mean of the probabilities that the folds predicted. `write_submission` copies the
# header and the row order from the sample submission, if there is one, and raises an error if the number of
# rows is wrong or a value is missing. A real submission is written to the working folder, where Kaggle looks
# for it.

# %%
guesses = result.test.argmax(1)
submission = Path("submission.csv" if is_real else "result/submission.csv")
answers = np.array(names)[guesses]
kit.data.write_submission(submission, answers, sample=data.sample_submission, ids=data.test_ids)
print(f"{submission}: {len(guesses):,} rows under the header {submission.read_text('utf-8').splitlines()[0]}")
show_images(data.x_test, guesses, class_names=names, title="The first test images and their submitted labels")

# %% [markdown]
# If the test labels are known, as they are for the stand-in data, we can also score the submission itself.

# %%
truth = data.y_test if is_real else kit.data.load("mnist", sample=True).y_test
print(f"The submission scores {(guesses == truth).mean():.2%}" if len(truth) else "Only Kaggle can score it.")

# %% [markdown]
# ## Next
#
# - Set `augment` to `crop`, and see whether the out-of-fold accuracy improves by more than the differences
#   between the folds. Use flips for photographs, but not for digits.
# - Try a pretrained model. The kit's `docs/competitions.md` has an example with timm.
#
# The notebooks `cnn_pytorch_xla` and `cnn_keras_tpu` explain training in more detail. You can use
# `cross_validate` with Keras too.
