# ---
# jupyter:
#   kit: {accelerator: tpu}
# ---

# %% [markdown]
# # How do I fine-tune a pretrained transformer on my own texts?
#
# In this notebook you fine-tune a pretrained model to classify your texts, test it on texts that it has not
# seen, and save it in a form that plain `from_pretrained` can load. If the session ends early, run all cells
# again to resume.
#
# **Choose a runtime, then run all cells.** The code is the same for a TPU, one or two GPUs and a CPU. The
# stored outputs come from a quick run on two busy Intel Xeon cores, which takes about a minute.
#
# ## Set-up
#
# `kit.setup("pretrained")` installs whichever of transformers, timm and peft are missing. It does not replace
# the platform's torch.

# %%
import kit

kit.setup("torch")
kit.setup("pretrained")
choice = kit.display.settings_form(accelerator="auto", precision="auto", processes=["auto", 1, 2])

# %%
import csv
import importlib
import inspect
import os
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from kit.display import Dashboard, settings_form
from kit.pytorch import Accelerator, bucketed, check_fit, launch

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SEED = 0
acc = Accelerator(choice.accelerator, choice.precision, SEED)
print(acc)

# %% [markdown]
# ## Settings
#
# - Set `data` to a CSV or JSON Lines file that has a text and a class in each row.
# - Set `model` to a name on the Hugging Face Hub, or to a folder. A folder, such as an attached Kaggle model,
#   works without the internet.
# - With a `lora_rank` above 0, only small LoRA adapters and the new last layer are trained.
# - Turn on `shard_weights` to split a large model across the devices.
#
# After you change a field in a form, run the cells below it again.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle you attach the previous version's output. If you edit the data, the model or a setting, a new
# experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
checkpoints = kit.Checkpoints.named("finetune_text")
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run." if FULL else "No accelerator: a quick run.")
source = settings_form(data="example", text_column="auto", label_column="auto")
settings = settings_form(
    model="distilbert/distilbert-base-uncased",
    lora_rank=[8, 0, 4, 16, 64],
    shard_weights=False,
    max_tokens=[128, 32, 64, 256, 512] if FULL else [32, 64, 128, 256, 512],
    epochs=4 if FULL else 2,
    batch_size=16,
)

# %% [markdown]
# ## Data
#
# The example data needs no download. Its texts are docstrings from Python's standard library, and the task is
# to tell which module each one comes from.


# %% tags=["nbval-ignore-output"]
def write_example(path):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for name, module in {"arithmetic": "_pydecimal", "logging": "logging", "mail": "mailbox"}.items():
            classes = inspect.getmembers(importlib.import_module(module), inspect.isclass)
            own = (
                vars(kind).values() for _, kind in classes if kind.__module__.startswith(("decimal", module))
            )
            texts = {
                " ".join(f.__doc__.split())
                for each in own
                for f in each
                if inspect.isfunction(f) and f.__doc__
            }
            writer.writerows((text, name) for text in sorted(texts)[:80])
    return path


path = write_example(Path("result/docstrings.csv")) if source.data == "example" else source.data
columns = {name: getattr(source, name) for name in ("text_column", "label_column")}
data = kit.data.load_texts(path, **{name: title for name, title in columns.items() if title != "auto"})
rest, test = data.split(0.2)
training, validation = rest.split(0.1)
print(data)
for text, label in zip(training.texts[:3], training.labels, strict=False):
    print(f"{data.class_names[label]}: {text[:80]}")

# %% [markdown]
# XLA compiles a new program for each batch shape. `bucketed` pads every batch to one of at most four lengths
# (buckets), so a few programs are enough for texts of any length.

# %% tags=["nbval-ignore-output"]
tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model, model_max_length=settings.max_tokens)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
collate = bucketed(transformers.DataCollatorWithPadding(tokenizer))


def examples_of(part):
    tokens = tokenizer(part.texts, truncation=True)["input_ids"]
    return [{"input_ids": ids, "label": int(label)} for ids, label in zip(tokens, part.labels, strict=True)]


train_examples, validation_examples, test_examples = map(examples_of, (training, validation, test))

# %% [markdown]
# ## Model
#
# The model gets a new last layer with one output for each class. LoRA adapters start from zero, so they get a
# higher learning rate than we would use for the pretrained weights.


# %%
def make_model():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        settings.model,
        id2label=dict(enumerate(data.class_names)),
        label2id={name: number for number, name in enumerate(data.class_names)},
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
    )
    if rank := settings.lora_rank:
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    return model.train(), torch.optim.AdamW(trained, 5e-4 if settings.lora_rank else 5e-5)


# %% [markdown]
# `check_fit` estimates whether the model fits in memory. It runs a step for the longest texts, on tensors
# that have shapes but no values. Each row shows how much memory one device needs, and what to change if that
# is too much.

# %% tags=["nbval-ignore-output"]
longest = max(train_examples, key=lambda example: len(example["input_ids"]))
print(check_fit(*make_model(), collate([longest] * settings.batch_size), precision=choice.precision))

# %% [markdown]
# ## Training
#
# On XLA, `acc.compile` traces the step a few times for each bucket and then reuses the compiled program. The
# loss is added up on the device and read once per epoch, because reading a value makes Python wait for the
# device.


# %%
def make_step(acc, model, optimizer):
    @acc.compile
    def train_step(batch):
        with acc.autocast():
            loss = model(**batch).loss
        acc.backward(loss)
        acc.step(optimizer, clip_norm=1.0)
        optimizer.zero_grad()
        return loss.detach()

    return train_step


def guesses_for(acc, model, examples):
    batches = acc.batches(examples, settings.batch_size, collate_fn=collate)
    return acc.predict(model, batches).logits.argmax(1).numpy()


# %% [markdown]
# `acc.resume` loads the newest checkpoint, if there is one. `run.epochs` and `run.batches` then continue from
# that point and save new checkpoints.


# %%
def train(acc):
    acc.manual_seed(SEED)
    model, optimizer = acc.prepare(*make_model(), shard_weights=settings.shard_weights)
    steps = settings.epochs * -(-len(train_examples) // settings.batch_size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    train_step = make_step(acc, model, optimizer)
    run = acc.resume(checkpoints, model=model, optimizer=optimizer, schedule=schedule)
    batches = run.batches(train_examples, settings.batch_size, shuffle=True, collate_fn=collate)
    epochs, log = run.epochs(settings.epochs), run.values.setdefault("log", [])
    with Dashboard(steps, "Fine-tuning", initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in epochs:
            total = run.values["total"] = torch.zeros((), device=acc.device)
            for batch in batches:
                total += acc.mean(train_step(batch)) * acc.batch_rows
                schedule.step()
                board.advance(acc.batch_rows)
            if not run.out_of_time:
                right = float((guesses_for(acc, model, validation_examples) == validation.labels).mean())
                log.append(
                    {"epoch": epoch + 1, "loss": total.item() / len(train_examples), "val_accuracy": right}
                )
                board.log(**log[-1])
        board.close(finished=not run.out_of_time)
    return model.state_dict(), guesses_for(acc, model, test_examples)


# %% [markdown]
# `launch` runs the training function on all devices. With torch_xla it uses this process, and on Kaggle's two
# GPUs it starts one worker process for each. Sharding does not change the result, so you can turn it on or
# off and still resume the same run.

# %%
weights, guesses = launch(train, choice.processes, device=acc)

# %% [markdown]
# ## Result
#
# The test texts were not used in training. It is worth reading the mistakes, because in real data some of
# them turn out to be wrong labels.

# %%
accuracy, baseline = (guesses == test.labels).mean(), np.bincount(test.labels).max() / len(test.labels)
print(f"Test accuracy: {accuracy:.1%}. Always guessing the commonest class: {baseline:.1%}")

# %% tags=["nbval-ignore-output"]
for row in np.flatnonzero(guesses != test.labels)[:5]:
    truth, guess = data.class_names[test.labels[row]], data.class_names[guesses[row]]
    print(f"{truth}, taken for {guess}: {test.texts[row][:70]}")

# %% [markdown]
# ## Save
#
# We merge the adapters into the weights, so you can load the saved folder without the kit, peft or torch_xla.

# %%
model, _ = make_model()
model.load_state_dict(weights)
(model.merge_and_unload() if settings.lora_rank else model).save_pretrained("result/finetuned")
tokenizer.save_pretrained("result/finetuned")

reopened = transformers.AutoModelForSequenceClassification.from_pretrained("result/finetuned")
with torch.no_grad():
    again = reopened(**collate(test_examples[:32])).logits.argmax(1).numpy()
print(f"The reopened model agrees on {(again == guesses[:32]).mean():.1%} of the first test texts.")

# %% [markdown]
# ## Next
#
# - Set `lora_rank` to 0 to train all the weights, and see how the memory use and the accuracy change.
# - Choose a larger model, and follow the advice of `check_fit`.
# - Read the kit's `docs/pretrained.md` to learn about generating text and logging to TensorBoard.
#
# The notebook `finetune_images` fine-tunes a model on images.
