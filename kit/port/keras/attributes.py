"""Methods and attributes that the models, layers, optimizers and tensors of Keras 3 no longer have."""

from __future__ import annotations

import libcst as cst

from kit.port.keras.analysis import KerasProgram
from kit.port.libraries import REMOVED
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    find,
    is_name,
    label,
    method,
    name_matches,
    receiver,
    words,
)

_GONE = REMOVED.keras_methods | REMOVED.keras_attributes
_TENSORFLOW_SAVERS = {
    "tensorflow.saved_model.save": 'Use `model.export("FOLDER")`.',
    "tensorflow.train.Checkpoint": "Pass `checkpoints=kit.Checkpoints(...)` to `fit`, or use `save_weights`.",
}


@rule("attributes that Keras 3 no longer has, such as optimizer.lr and reset_states, are replaced")
def rewrite_attributes(program: KerasProgram) -> None:
    for node in program.every(cst.Attribute):
        name, owner = node.attr.value, node.value
        if name == "lr" and _is_optimizer(program, owner):
            program.edit.replace(node.attr, "learning_rate")
        elif name in ("input_shape", "output_shape") and _is_layer(program, owner):
            program.edit.replace(node.attr, name.replace("_", "."))
        elif name in ("input", "output") and _is_made_by(
            program, owner, "keras.Sequential", "keras.models.Seq"
        ):
            program.edit.replace(node.attr, f"{name}s[0]")
        elif name == "predict_proba" and program.is_model(owner):
            program.edit.replace(node.attr, "predict")
    for call in program.methods("get_shape"):
        if not call.args and "get_shape" not in program.fields:
            program.edit.replace(call, receiver(call), ".shape")
    for call in program.methods("as_list"):
        if label(receiver(call)) == "shape":
            program.edit.replace(call, "list(", receiver(call), ")")
    for call in program.methods("numpy"):
        results = program.origins(receiver(call))
        if any(isinstance(r, cst.Call) and _gives_jax_array(program, r.func) for r in results):
            program.edit.replace(call, f"{program.keras}.ops.convert_to_numpy(", receiver(call), ")")
    for call in program.methods("next"):
        if any(method(origin).startswith("flow") for origin in program.origins(receiver(call))):
            program.edit.replace(call, "next(", receiver(call), ")")
    for call in program.methods("reset_states"):
        _rewrite_reset(program, call)
    for call in program.keras_calls(r"keras\.backend\.(get_value|eval)"):
        program.edit.replace(call.func, f"{program.keras}.ops.convert_to_numpy")
    for call in program.keras_calls(r"keras\.backend\.set_value"):
        if (variable := argument(call, 0, "x")) and (value := argument(call, 1, "value")):
            program.edit.replace(call, *program.edit.operand(variable), ".assign(", value, ")")


def _rewrite_reset(program: KerasProgram, call: cst.Call) -> None:
    owner, statement = receiver(call), program.parents[call]
    if _is_layer(program, owner) or _is_made_by(program, owner, "keras.metrics."):
        program.edit.replace(call.func, owner, ".reset_state")
    elif program.may_be_model(owner) and program.is_statement(call) and program.edit.has_own_line(statement):
        layer = program.free_name("layer", "stateful_layer")
        loop = [
            f"for {layer} in {program.text(owner)}.layers:",
            f'    if getattr({layer}, "stateful", False):',
        ]
        program.edit.replace_lines(statement, [*loop, f"        {layer}.reset_state()"])


def check(program: KerasProgram) -> None:
    for node in program.every(cst.Attribute):
        name = node.attr.value
        # scikit-learn's models also have `predict_proba`.
        is_old = program.may_be_model(node.value) or not (name in program.fields or name == "predict_proba")
        if name in _GONE and is_old:
            program.todo(node, "removed", f"Keras 3 has no `{name}`. {_GONE[name]}")
        elif is_name(node.value, "self") and program.is_in_callback(node):
            _check_callback(program, node)
    for call in program.methods("add_loss"):
        if not is_name(receiver(call), "self") and program.may_be_model(receiver(call)):
            program.todo(call, "removed", "In Keras 3, only the `call` method of a layer can add a loss.")
    for name, fix in _TENSORFLOW_SAVERS.items():
        for call in program.calls(name):
            program.todo(call, "removed", f"TensorFlow cannot save a model that runs on JAX. {fix}")
    for use in program.uses("tensorflow.function"):
        calls = find(program.statement(use), cst.Call)
        if any(program.may_be_model(call.func) for call in calls):
            program.todo(use, "removed", "TensorFlow cannot trace a model that runs on JAX. Remove this.")
    for call in program.keras_calls(r"keras\.utils\.plot_model"):
        program.warn(call, "unchecked-import", "This fails unless pydot and Graphviz are installed.")


def _check_callback(program: KerasProgram, node: cst.Attribute) -> None:
    if label(node) == "model" and not program.is_read(node):
        program.todo(node, "removed", "A callback's `model` is read-only in Keras 3, and `fit` sets it.")
    elif label(node) == "validation_data" and "validation_data" not in program.fields:
        program.todo(node, "removed", "Keras no longer sets this. Give the data to the callback yourself.")


def _is_made_by(program: KerasProgram, node: Node, *prefixes: str) -> bool:
    makers = [program.keras_name(getattr(origin, "func", None)) for origin in program.origins(node)]
    return bool(makers) and all(maker.startswith(prefixes) for maker in makers)


def _is_optimizer(program: KerasProgram, node: Node) -> bool:
    is_of_model = isinstance(node, cst.Attribute) and label(node) == "optimizer"
    is_setting = is_of_model and name_matches(getattr(node, "value", None), "cfg|conf|args")
    return (is_of_model and not is_setting) or _is_made_by(program, node, "keras.optimizers.")


def _is_layer(program: KerasProgram, node: Node) -> bool:
    """Whether this is a new layer, `model.layers[i]`, `model.get_layer(name)` or a loop's layer."""
    if isinstance(node, cst.Name) and (bindings := program.variable(node).bindings[-1:]) and bindings[0].path:
        return "layers" in words(bindings[0].value).split()
    origins = program.origins(node)
    is_picked = [method(o) == "get_layer" or label(getattr(o, "value", None)) == "layers" for o in origins]
    return (bool(origins) and all(is_picked)) or _is_made_by(program, node, "keras.layers.")


def _gives_jax_array(program: KerasProgram, function: Node) -> bool:
    """`convert_to_numpy` also takes TensorFlow's tensors, so a wrong guess does no harm."""
    owner = (
        function.value if isinstance(function, cst.Attribute) and label(function) == "result" else function
    )
    makers = ("keras.layers.", "keras.metrics.", "keras.losses.")
    return bool(dotted(owner) and program.is_model(owner)) or _is_made_by(program, owner, *makers)
