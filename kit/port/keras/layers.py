"""Layers whose arguments Keras 3 refuses, or that do not work on JAX."""

from __future__ import annotations

import libcst as cst

from kit.port.edits import Part
from kit.port.keras.analysis import KerasProgram
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    find_argument,
    is_name,
    label,
    method,
    only_target,
    receiver,
    string,
)

_LAYER = r"keras\.layers\.(?!Input)\w+"
_TEXT_LAYER = r"keras\.layers\.(TextVectorization|StringLookup)"


@rule("layers get their shapes, sizes and `training` in the form that Keras 3 needs")
def rewrite_layers(program: KerasProgram) -> None:
    for call in program.keras_calls(r"keras\.(layers\.)?Input"):
        origins = program.origins(shape := argument(call, 0, "shape"))
        if shape and origins and all(_is_number(program, origin) for origin in origins):
            program.edit.replace(shape, *((shape, ",") if shape.lpar else ("(", shape, ",)")))
    for call in program.keras_calls(r"keras\.layers\.(Dense|Conv\w+)"):
        size = argument(call, 0, "units", "filters")
        if size and program.may_be_fraction(size):
            program.edit.wrap(size, "int")
    for call in program.keras_calls(_LAYER):
        _add_input(program, call)
    for call in program.methods("add_weight"):
        positional = [given for given in call.args if not given.keyword and not given.star]
        if positional and isinstance(positional[0].value, cst.BaseString):
            for name, given in zip(("name", "shape", "dtype", "initializer"), positional, strict=False):
                program.edit.replace(given, f"{name}=", given)
    for call, given in _positional_training(program):
        if all(later.keyword for later in call.args[call.args.index(given) + 1 :]):
            program.edit.replace(given, "training=", given)


def check_layers(program: KerasProgram) -> None:
    for call in program.keras_calls(_LAYER):
        if given := find_argument(call, None, "batch_input_shape"):
            program.todo(given, "removed", "Begin the model with `keras.Input(batch_shape=...)` instead.")
        if (given := find_argument(call, None, "weights")) and label(call.func) != "Embedding":
            program.todo(given, "removed", "Call `set_weights` on the layer after it has been built.")
        if "/" in (string(argument(call, None, "name")) or ""):
            program.todo(call, "removed", "Keras 3 does not allow a slash in the name of a layer.")
    for call in program.keras_calls(r"keras\.layers"):  # `merge` was a module as well as a function.
        program.todo(call, "removed", "Use a merging layer, such as `Concatenate` or `Add`.")
    for _, given in _positional_training(program):
        program.todo(given, "removed", "Keras 3 takes only tensors by position. Pass the rest by name.")
    if text_layers := set(program.keras_calls(_TEXT_LAYER)):
        _check_text_layers(program, text_layers)


def _check_text_layers(program: KerasProgram, layers: set[cst.Call]) -> None:
    uses: list[Node | None] = [argument(call, 0) for call in program.methods("add")]
    for call in program.keras_calls(r"keras\.(models\.)?Sequential"):
        lists = program.origins(argument(call, 0, "layers"))
        uses += [element.value for listed in lists for element in getattr(listed, "elements", ())]
    inputs = set(program.keras_calls(r"keras\.(layers\.)?Input"))
    uses += [c.func for c in program.every(cst.Call) if inputs.intersection(program.origins(argument(c, 0)))]
    for use in uses:
        if use and layers.intersection(program.origins(use)):
            program.todo(
                use,
                "text-in-model",
                "JAX has no strings, so this layer cannot be part of the model. Apply it to the data "
                "first, for example in `dataset.map`, and give the model its integers.",
            )


def _is_number(program: KerasProgram, node: Node, depth: int = 0) -> bool:
    if isinstance(node, cst.BinaryOperation) and depth < 3:
        origins = [*program.origins(node.left), *program.origins(node.right)]
        return all(_is_number(program, origin, depth + 1) for origin in origins)
    if isinstance(node, cst.Subscript) and label(node.value) == "shape":
        return isinstance(node.slice[0].slice, cst.Index)
    return isinstance(node, cst.Integer) or (isinstance(node, cst.Call) and is_name(node.func, "len", "int"))


def _add_input(program: KerasProgram, layer: cst.Call) -> None:
    """The first layer of a Sequential used to declare the model's input. Without one it stays unbuilt."""
    given = find_argument(layer, None, "batch_input_shape") or find_argument(layer, None, "input_length")
    if not given or argument(layer, None, "input_shape"):
        return
    shape: list[Part] = ["batch_shape=", given.value]
    if is_name(given.keyword, "input_length"):
        shape = ["shape=(", given.value, ",)"]
    dtype = ', dtype="int32"' if program.keras_name(layer.func) == "keras.layers.Embedding" else ""
    declared = [f"{program.keras}.Input(", *shape, f"{dtype})"]
    parent, adding = program.parents[layer], program.passed_to(layer)
    listed = program.parents[parent]
    if isinstance(listed, cst.List) and listed.elements[0] is parent:
        if _is_sequential(program, program.passed_to(listed)):
            program.edit.replace(parent, *declared, ", ", parent)
            program.edit.drop(given, layer.args)
    elif adding and method(adding) == "add" and program.is_statement(adding):
        statement = program.parents[adding]
        before = next(program.siblings(statement, -1), None)
        made = getattr(before, "value", None)
        is_first = dotted(only_target(before)) == dotted(receiver(adding)) != ""
        is_empty = isinstance(made, cst.Call) and not argument(made, 0, "layers")
        if is_first and is_empty and _is_sequential(program, made):
            separator = program.edit.separator(statement)
            program.edit.replace(
                statement, f"{dotted(receiver(adding))}.add(", *declared, f"){separator}", statement
            )
            program.edit.drop(given, layer.args)


def _is_sequential(program: KerasProgram, call: Node | None) -> bool:
    return isinstance(call, cst.Call) and program.keras_name(call.func).endswith(".Sequential")


def _positional_training(program: KerasProgram) -> list[tuple[cst.Call, cst.Arg]]:
    """Calls such as `self.block(x, training)` in the `call` method of a layer or model."""
    found = []
    for function in program.every(cst.FunctionDef):
        flags = [p for p in function.params.params if p.name.value == "training"]
        for read in program.variable(flags[0].name).reads if flags and function.name.value == "call" else ():
            call, given = program.passed_to(read), program.parents[read]
            if call and isinstance(given, cst.Arg) and not given.keyword and call.args[0] is not given:
                is_layer = isinstance(call.func, cst.Call | cst.Subscript) or any(
                    isinstance(origin, cst.Call) for origin in program.origins(call.func)
                )
                if is_layer:
                    found.append((call, given))
    return found
