# ---
# jupyter:
#   kit: {accelerator: tpu}
# ---

# %% [markdown]
# # How do I fine-tune a pretrained transformer on my own texts?
#
# In this notebook you fine-tune a pretrained model to classify your texts, test it on texts that it has not
# seen, and save it in a form that plain transformers can load.
#
# **Choose a runtime, then run all cells.** The code is the same for a TPU, one or two GPUs and a CPU. The
# stored outputs come from a quick run on two CPU cores, which takes about a minute. After you change a field
# in a form, run the cells below it again.

# %% [markdown]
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
import os

from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, choice.precision)
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print(acc)
print("Full run." if FULL else "No accelerator: a quick run.")
source = kit.display.settings_form(data="example", text_column="", label_column="", encoding="utf-8")

# %% [markdown]
# ## Data
#
# Set `data` above to a CSV or JSON Lines file that has a text and a class in each row. Name the columns if
# their titles do not show which is which. If the file is not UTF-8, give its encoding, such as `cp1252` or
# `cp932`.
#
# The example data needs no download. Its texts are docstrings from Python's standard library, and the task is
# to tell which module each one comes from.

# %% tags=["nbval-ignore-output"]
path = kit.data.write_example_texts("result/docstrings.csv") if source.data == "example" else source.data
columns = {"text_column": source.text_column or None, "label_column": source.label_column or None}
data = kit.data.load_texts(path, **columns, encoding=source.encoding)
rest, test = data.split(0.2)
training, validation = rest.split(0.1)
print(data)
for text, label in zip(training.texts[:3], training.labels, strict=False):
    print(f"{data.class_names[label]}: {text[:80]}")

# %% [markdown]
# ## Model
#
# - Set `model` to a name on the Hugging Face Hub, or to a folder. A folder, such as an attached Kaggle model,
#   works without the internet.
# - With a `lora_rank` above 0, only small LoRA adapters and the new last layer are trained.
# - Turn on `shard_weights` to split a large model across the devices.

# %%
settings = kit.display.settings_form(
    model="distilbert/distilbert-base-uncased",
    lora_rank=[8, 0, 4, 16, 64],
    shard_weights=False,
    max_tokens=[128, 32, 64, 256, 512] if FULL else [32, 64, 128, 256, 512],
    epochs=4 if FULL else 2,
    batch_size=16,
    seed=0,
)

# %% [markdown]
# The model gets a new last layer with one output for each class. LoRA adapters start from zero, so they get a
# higher learning rate than we would use for the pretrained weights.

# %% tags=["nbval-ignore-output"]
import peft
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_tokenizer(**options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def make_model():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        settings.model,
        id2label=dict(enumerate(data.class_names)),
        label2id={name: number for number, name in enumerate(data.class_names)},
        pad_token_id=make_tokenizer().pad_token_id,
        ignore_mismatched_sizes=True,
    )
    if rank := settings.lora_rank:
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    return model, torch.optim.AdamW(trained, 5e-4 if settings.lora_rank else 5e-5)


# %% [markdown]
# XLA compiles a new program for each batch shape. `bucketed` pads every batch to one of at most four lengths
# (buckets), so a few programs are enough for texts of any length.

# %% tags=["nbval-ignore-output"]
from kit.pytorch import bucketed

tokenizer = make_tokenizer(model_max_length=settings.max_tokens)
collate = bucketed(transformers.DataCollatorWithPadding(tokenizer))


def examples_of(part):
    tokens = tokenizer(part.texts, truncation=True)["input_ids"]
    return [{"input_ids": ids, "label": int(label)} for ids, label in zip(tokens, part.labels, strict=True)]


train_examples, validation_examples, test_examples = map(examples_of, (training, validation, test))

# %% [markdown]
# `check_fit` estimates whether the model fits in memory. It runs a step for the longest texts, on tensors
# that have shapes but no values. Each row shows how much memory one device needs, and what to change if that
# is too much.

# %% tags=["nbval-ignore-output"]
from kit.pytorch import check_fit

longest = max(train_examples, key=lambda example: len(example["input_ids"]))
print(check_fit(*make_model(), collate([longest] * settings.batch_size), precision=choice.precision))

# %% [markdown]
# ## Training
#
# A transformers model computes its own loss, so `fit` needs none. It trains on all cores or GPUs, and ends
# with the weights of the best epoch. If the session ends, run all cells again to resume. Sharding does not
# change the result, so you can turn it on or off and still resume the same run.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.


# %%
def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean().item()


acc.manual_seed(settings.seed)
model, optimizer = make_model()
history = acc.fit(
    model,
    train_examples,
    collate_fn=collate,
    optimizer=optimizer,
    scheduler="one-cycle",
    clip_norm=1.0,
    epochs=settings.epochs,
    batch_size=settings.batch_size,
    validation=validation_examples,
    metrics={"accuracy": accuracy},
    minimize="val_loss",
    checkpoints=kit.Checkpoints.named("finetune_text"),
    processes=choice.processes,
    shard_weights=settings.shard_weights,
)

# %% [markdown]
# ## Result
#
# The test texts were not used in training. It is worth reading the mistakes, because in real data some of
# them turn out to be wrong labels.

# %%
import numpy as np

batches = acc.batches(test_examples, settings.batch_size, collate_fn=collate)
guesses = acc.predict(model, batches).logits.argmax(1).numpy()
test_accuracy, baseline = (guesses == test.labels).mean(), np.bincount(test.labels).max() / len(test.labels)
print(f"Test accuracy: {test_accuracy:.1%}. Always guessing the commonest class: {baseline:.1%}")

# %% tags=["nbval-ignore-output"]
for row in np.flatnonzero(guesses != test.labels)[:5]:
    truth, guess = data.class_names[test.labels[row]], data.class_names[guesses[row]]
    print(f"{truth}, taken for {guess}: {test.texts[row][:70]}")

# %% [markdown]
# ## Use the model
#
# We merge the adapters into a copy of the model, and save it with its class names and a tokenizer for its
# full length. The last two lines need only transformers, on any machine.

# %%
merged, _ = make_model()
merged.load_state_dict(model.state_dict())
(merged.merge_and_unload() if settings.lora_rank else merged).save_pretrained("result/finetuned")
make_tokenizer().save_pretrained("result/finetuned")

classify = transformers.pipeline("text-classification", "result/finetuned", device="cpu")
print(classify("Remove the keyed message from the mailbox.", truncation=True))

# %% [markdown]
# ## Next
#
# - Set `lora_rank` to 0 to train all the weights, and see how the memory use and the accuracy change.
# - Choose a larger model, and follow the advice of `check_fit`.
# - Read the kit's `docs/pretrained.md` to learn about generating text and logging to TensorBoard.
#
# The notebook `finetune_images` fine-tunes a model on images.
