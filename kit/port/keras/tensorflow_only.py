"""Programs that only TensorFlow can run, so that JAX cannot take them to a TPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.common.shell import OLD_ADDRESS
from kit.port.keras.analysis import RESOLVER, activation
from kit.port.libraries import in_keras_3, is_keras_2_only
from kit.port.program import Program, rule
from kit.port.syntax import Node, argument, find, label, method, words

_OWN_TRAINING = re.compile(
    r"tensorflow\.(GradientTape|(compat\.v1\.)?(estimator|contrib\.tpu\.TPUEstimator|(contrib\.)?tpu\.rewrite))"
    r"|transformers\.TF[A-Z]|tensorflow_(hub|probability|addons\.(?!image))|tf_keras|efficientnet\.tfkeras"
)
_PIPELINE_OR_CONSTANT = re.compile(
    r"tensorflow\.(data|io|config|distribute|u?int\d+|b?float\d+|bool|string)\b"
)
_LOSS_ARGUMENTS = ("y_true", "y_pred")


def needs_tensorflow(program: Program) -> bool:
    uses_tensorflow = any(name.startswith(("tensorflow", "keras")) for name in program.references)
    return uses_tensorflow and not program.uses("kit.keras.setup") and any(_reasons(program))


def check(program: Program) -> None:
    for node, reason in list(_reasons(program))[:5]:
        program.todo(
            node,
            "needs-tensorflow",
            f"{reason}, so this needs TensorFlow's own TPU support (the tensorflow-tpu "
            "package), which neither Colab nor Kaggle has. "
            "Write it with Keras 3 layers, `keras.ops` and `fit`, and port again.",
        )
    for call in program.calls_like(RESOLVER):
        if program.enclosing(call, cst.Try):
            program.todo(
                call,
                "silent-fallback",
                "Without tensorflow-tpu this fails, and the `except` lets the program train on "
                "the CPU. Remove the `try`.",
            )


def _reasons(program: Program) -> Iterator[tuple[Node, str]]:
    for node, name in program.uses_under(*filter(_OWN_TRAINING.match, program.references)):
        yield node, f"{name} runs only on TensorFlow"
    for call in program.methods(
        "run", "experimental_run", "experimental_run_v2", "experimental_distribute_dataset"
    ):
        if "strategy" in words(call.func).lower():
            yield call, "The training loop is written for a tf.distribute strategy"
    if not (program.uses("tensorflow.keras") or any(in_keras_3(entry.full) for entry in program.imports)):
        for call in program.calls_like(RESOLVER):
            yield call, "The TPU is used without Keras"
    operations = {
        node: name
        for node, name in program.uses_under("tensorflow", "keras.backend")
        if (is_keras_2_only(name) and ".backend." in name)
        or not (in_keras_3(name) or _PIPELINE_OR_CONSTANT.match(name))
        if not activation(program, node)
        if not re.search(r"\.(train|contrib|tpu|random\.set_seed|set_random_seed|[gs]et_value)\b", name)
    }
    known: dict[Node, bool] = {}
    for node, name in operations.items():
        if _is_in_model(program, node, known):
            yield node, f"The model or its loss uses {name}"


def _is_in_model(program: Program, node: Node, known: dict[Node, bool], depth: int = 0) -> bool:
    for outer in program.ancestors(node):
        if isinstance(outer, cst.ClassDef | cst.FunctionDef | cst.Call | cst.Assign):
            if outer not in known:
                known[outer] = _is_part_of_model(program, outer)
                if isinstance(outer, cst.FunctionDef) and depth < 4 and not known[outer]:
                    # A function is part of the model if the model or its loss uses it.
                    reads = program.variable(outer.name).reads[:20]
                    known[outer] = any(_is_in_model(program, read, known, depth + 1) for read in reads)
            if known[outer]:
                return True
    return False


def _is_part_of_model(program: Program, node: Node) -> bool:
    if isinstance(node, cst.ClassDef):
        bases = [in_keras_3(program.qualified(base.value)) for base in node.bases]
        return any(
            re.search(r"Layer|Model$|Loss|Metric|Schedule$|Regularizer|Constraint", base) for base in bases
        )
    if isinstance(node, cst.FunctionDef):
        return any(p.name.value in _LOSS_ARGUMENTS for p in node.params.params)
    if isinstance(node, cst.Assign):
        # `x = tf.reduce_mean(x)` between two layers
        names = filter(program.is_read, find(node.value, cst.Name))
        values = [value for name in names for value in program.values_of(name)]
        return any(
            _is_layer(program, getattr(value, "func", value)) or _is_input(program, value) for value in values
        )
    is_compile = method(node) == "compile" and not program.callee(node)
    return is_compile or _is_layer(program, node) or label(getattr(node, "func", None)) == "Lambda"


def _is_layer(program: Program, node: Node) -> bool:
    return in_keras_3(program.callee(node)).startswith("keras.layers.")


def _is_input(program: Program, node: Node) -> bool:
    return in_keras_3(program.callee(node)) in ("keras.Input", "keras.layers.Input")


@rule("TensorFlow's TPU calls get their current names, and look for the TPU in this machine")
def rewrite_local_tpu(program: Program) -> None:
    for call in program.calls_like(RESOLVER):
        address = argument(call, 0, "tpu")
        if not call.args or (address and OLD_ADDRESS.search(words(address))):
            program.edit.set_argument(call, 0, "tpu", '"local"')
    for node in program.uses("tensorflow.distribute.experimental.TPUStrategy"):
        if isinstance(node, cst.Attribute) and isinstance(node.value, cst.Attribute):
            program.edit.replace(node.value, node.value.value)
    for node in program.every(cst.Attribute):
        if label(node) == "experimental_run_v2":
            program.edit.replace(node.attr, "run")
