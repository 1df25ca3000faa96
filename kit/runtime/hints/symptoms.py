"""Faults that raise nothing, as a user would describe them."""

from kit.runtime.hints.hint import Hint


def _all(*words: str) -> str:
    """Match a short description that has all of these, in any order."""
    return "^(?=.{0,400}$)" + "".join(rf"(?=.*\b(?:{word}))" for word in words)


SYMPTOMS = (
    Hint(
        "kaggle-pinned-image",
        _all("TPU", "CPU image|docker_?image"),
        "A pinned CPU or GPU image overrides the TPU setting of a pushed Kaggle notebook.",
        "Remove `docker_image` from kernel-metadata.json, and `dockerImageVersionId` and `accelerator` "
        "from the notebook's `metadata.kaggle`.",
    ),
    Hint(
        "recompiling",
        _all("slow|recompil", "variable.length|shapes?|lengths?"),
        "XLA compiles the step again for each new input shape.",
        "Pad batches to a few fixed lengths. `with acc.profile():` shows which shape changed.",
    ),
    Hint(
        "device-waits",
        _all(r"slow|s per step", r"item\(\)|Adafactor|sqrt"),
        "`.item()`, `math.sqrt(tensor)` and the like make XLA stop and run the graph mid-step.",
        "Use tensor operations and log less often. `with acc.profile():` names the lines.",
    ),
    Hint(
        "ranks-disagree",
        _all("hang", r"save|checkpoint"),
        "Each process has its own score, so only some enter the branch that saves, and they wait for the "
        "rest.",
        "Decide on a score over all processes, from `acc.mean` or `acc.gather`.",
    ),
    Hint(
        "sampler-padding",
        _all("validation|evaluat|distributed", "twice|duplicate"),
        "DistributedSampler repeats examples to give each process the same number.",
        "Evaluate with `acc.predict` or `acc.gather`, which count every example once.",
    ),
    Hint(
        "metric-of-one-shard",
        _all("accuracy|metric", "chang|differ", "restor|reload|loading"),
        "The score printed in training probably covered one process's share of the data.",
        "Sum totals and counts over all processes, as `acc.mean` and `acc.predict` do.",
    ),
    Hint(
        "stale-optimizer",
        _all(r"\w*n[o']t learn|trains nothing", "optimizer|TPU|XLA"),
        "An optimizer built before the model moved to XLA still updates the old CPU parameters.",
        "Move the model first, or call `model, optimizer = acc.prepare(model, optimizer)`.",
    ),
    Hint(
        "untied-weights",
        _all("tied|shared", "weights", "apart|untie|TPU|XLA"),
        "Moving a model to XLA copies a shared weight once for each use.",
        "Tie the weights again after the move, or move the model with `acc.prepare`.",
    ),
    Hint(
        "bf16-nan",
        _all(r"nan\b", r"\w*bf16|bfloat16"),
        "float32's lowest value, often used as a mask, becomes -inf in bfloat16, and 0 times -inf is NaN.",
        "Mask with `torch.finfo(torch.bfloat16).min`, and use autocast instead of XLA_USE_BF16.",
    ),
    Hint(
        "bf16-running-sum",
        _all("loss|sum", "zero|stops", "bf16|bfloat16"),
        "A running sum in bfloat16 stops growing: 4096 + 1 is 4096.",
        "Add up in float32: `total += loss.detach().float()`.",
    ),
    Hint(
        "nan-in-training",
        _all(r"loss\W+(is |becomes )?nan\b|nan loss"),
        "A NaN loss has no single cause. One that starts mid-epoch under TensorFlow 2.18's strategies is "
        "reported and unexplained.",
        "Lower the learning rate, check the inputs for NaN, and compare with one device in float32. "
        'For Keras on a TPU, use JAX: `kit.setup("keras")`.',
    ),
    Hint(
        "progress-display",
        _all("progress bars?|log tables?", "wrong|broken|garbled", "Jupyter|notebook|Colab|Kaggle"),
        "Terminal progress bars move the cursor, which a notebook's output cannot do.",
        "Use `tqdm.auto` or `kit.display.Dashboard`, which draw for where they run.",
    ),
    Hint(
        "schedule-after-resume",
        _all("ExponentialShift|schedul|learning rate", "resum"),
        "The snapshot lacks the schedule's state, so it starts over.",
        "Save and restore the scheduler's and triggers' state with the optimizer's, as `kit.trainer` does.",
    ),
    Hint(
        "shared-trigger",
        _all("shar", "trigger"),
        "In Chainer-style trainers a trigger holds state, and fires only for the first extension that asks.",
        "Give each extension its own trigger.",
    ),
)
