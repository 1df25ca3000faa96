"""Report what Keras 3 and TensorFlow 2 no longer have, and what still needs TensorFlow installed."""

from __future__ import annotations

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.keras.analysis import CONNECT, RESOLVER, STRATEGY, KerasProgram
from kit.port.libraries import in_keras_3, is_keras_2_only
from kit.port.program import Program
from kit.port.syntax import argument, dotted, is_name, is_print, label, method, only_target, receiver
from kit.runtime.removed import KERAS_GENERATOR_METHODS

_TESTS = (
    *(cst.If, cst.IfExp, cst.Assert, cst.BooleanOperation, cst.UnaryOperation, cst.Comparison),
    *(cst.Element, cst.Return),
)


def check_buckets(program: Program) -> None:
    for call in program.methods("get_gcs_path"):
        program.warn(
            call, "gcs-path", "A TPU no longer needs its data in a bucket. Read it from /kaggle/input."
        )


def check(program: KerasProgram) -> None:
    left = sorted(program.uses_under("tensorflow"), key=lambda use: program.order[use[0]])
    for node, _ in left[:1]:
        program.warn(
            node,
            "tensorflow",
            "JAX trains the model, but TensorFlow must still be installed for lines like this. "
            "Kaggle's TPU runtime has it; on Colab's, install tensorflow-cpu.",
        )
    for node, name in left:
        if RESOLVER.match(name) or STRATEGY.match(name) or CONNECT.match(name):
            program.todo(
                node,
                "strategy",
                f"Remove this, and use `{program.runtime}.scope()` and `{program.runtime}.device_count`.",
            )
    for node, name in program.uses_under("keras"):
        if is_keras_2_only(name) or in_keras_3(name) != name:
            program.todo(
                node,
                "removed",
                f"Keras 3 has no {name}. Operations are in `keras.ops`, and preprocessing in `keras.layers`.",
            )
    for node in program.every(cst.Attribute):
        is_strategy = program.kinds(node.value) is Kind.STRATEGY and not is_name(node.value, program.runtime)
        if is_strategy and label(node) not in dir(object):
            program.todo(node, "strategy", f"This is now the kit's runtime, which has no `{label(node)}`.")
    for test in program.every(cst.Comparison):
        flag = (
            only_target(program.statement(test)) if dotted(test.left) == f"{program.runtime}.device" else None
        )
        for read in program.variable(flag).reads if isinstance(flag, cst.Name) else ():
            if not isinstance(program.parents[read], _TESTS) and not is_print(program.statement(read)):
                program.todo(
                    read,
                    "resolver",
                    f"`{read.value}` now only says whether there is a TPU, which has no "
                    "resolver or address any more. Remove this use.",
                )
    _check_models(program)


def _check_models(program: KerasProgram) -> None:
    runtime = program.runtime
    for call in program.methods(*KERAS_GENERATOR_METHODS):
        program.todo(
            call,
            "removed",
            f"Use `{runtime}.{method(call).partition('_')[0]}(model, generator, ...)`, with named arguments.",
        )
    for call in program.methods("fit", "evaluate", "predict", "train_on_batch", "predict_on_batch"):
        if program.may_be_model(receiver(call)):
            program.warn(
                call,
                "uneven-batch",
                "On several cores, Keras fails on a batch that does not divide evenly among them. "
                f"`{runtime}.fit`, `.evaluate` (which gives a dict) and `.predict` take any size.",
            )
    for call in program.keras_calls(r"keras\.optimizers\.\w+"):
        if argument(call, None, "decay"):
            program.warn(
                call, "decay", "Keras 3 ignores `decay`. Use `keras.optimizers.schedules.InverseTimeDecay`."
            )
    for call in program.scope_closers:
        program.todo(
            call,
            "clear-session",
            "This makes Keras forget the devices. Remove it, or build each later model "
            f"inside `with {runtime}.scope():`.",
        )
