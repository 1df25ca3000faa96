"""The arguments of `compile`, and the names under which Keras then logs the metrics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from kit.port.keras.analysis import KerasProgram
from kit.port.libraries import REMOVED
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    elements,
    find_argument,
    is_name,
    label,
    receiver,
    string,
    subscript_key,
    walk,
)

# Old versions logged a metric under one of these names. Keras 3 logs it under the name given to `compile`.
_SYNONYMS = (
    {"acc", "accuracy"},
    {"auc", "AUC"},
    {"mae", "mean_absolute_error"},
    {"mse", "mean_squared_error"},
    {"mape", "mean_absolute_percentage_error"},
    {"msle", "mean_squared_logarithmic_error"},
)


@rule("compile gets its metrics as a list, and losses, metrics and history keys get their Keras 3 names")
def rewrite_compiling(program: KerasProgram) -> None:
    for call in program.compiles:
        # Keras 3 has `loss_weights` in the place where `metrics` was.
        third = find_argument(call, 2)
        if third and not find_argument(call, 3) and _names_metrics(program, third):
            program.edit.replace(third, "metrics=", third)
        for metrics in _metrics(call):
            origins = program.origins(metrics)
            if origins and all(_is_one_metric(program, origin) for origin in origins):
                program.edit.replace(metrics, "[", metrics, "]")
        for text in _strings(program, [argument(call, 1, "loss"), *_metrics(call)]):
            if (old := string(text)) in REMOVED.keras_metrics:
                program.edit.replace(text, text.value.replace(old, REMOVED.keras_metrics[old]))
    _rename_keys(program)


def check(program: KerasProgram) -> None:
    for call in program.compiles:
        if (third := find_argument(call, 2)) and _names_metrics(program, third):
            program.todo(call, "metrics", "Keras 3 reads this third argument as `loss_weights`. Name it.")
        outputs = program.output_counts(receiver(call)) - {1}
        for metrics in _metrics(call):
            origins = program.origins(metrics)
            if any(_is_one_metric(program, origin) for origin in origins):
                program.todo(metrics, "metrics", "Keras 3 needs a list here, even for one metric.")
            elif outputs and any(_is_flat_list(origin) for origin in origins):
                program.todo(
                    metrics,
                    "metrics",
                    "This model has several outputs, and Keras 3 no longer applies one list to all of them. "
                    'Give a list for each output, as in `metrics=[["mae"], ["mae"]]`.',
                )
        for text in _strings(program, _metrics(call)):
            if string(text) in ("crossentropy", "ce"):
                program.todo(text, "metrics", 'Name the kind, such as "categorical_crossentropy".')


def _metrics(call: cst.Call) -> list[Node]:
    return [given.value for given in call.args if is_name(given.keyword, "metrics", "weighted_metrics")]


def _names_metrics(program: KerasProgram, given: cst.Arg) -> bool:
    items = [item for origin in program.origins(given.value) for item in _items(origin)]
    return any(_is_one_metric(program, origin) for item in items for origin in program.origins(item))


def _items(node: Node) -> list[Node]:
    return [*elements(node)] if isinstance(node, cst.List | cst.Tuple) else [node]


def _is_flat_list(node: Node) -> bool:
    is_nested = any(isinstance(item, cst.List | cst.Tuple) or is_name(item, "None") for item in _items(node))
    return isinstance(node, cst.List) and bool(node.elements) and not is_nested


def _is_one_metric(program: KerasProgram, node: Node) -> bool:
    made_by = node.func if isinstance(node, cst.Call) else node
    return (
        isinstance(node, cst.SimpleString | cst.FunctionDef | cst.Lambda)
        or program.keras_name(made_by).startswith(("keras.metrics.", "keras.losses."))
        or (
            isinstance(own := program.kinds.definition(made_by), cst.ClassDef)
            and program.extends(own, "Metric")
        )
    )


def _strings(program: KerasProgram, values: Sequence[Node | None]) -> list[cst.SimpleString]:
    """The losses or metrics that these values give by name."""
    nodes = [node for value in values for origin in program.origins(value) for node in walk(origin)]
    inside = set(nodes)
    return [
        node
        for node in nodes
        if isinstance(node, cst.SimpleString)
        and program.passed_to(node) not in inside
        and getattr(program.parents[node], "key", None) is not node
    ]


def _rename_keys(program: KerasProgram) -> None:
    given = [metrics for call in program.compiles for metrics in _metrics(call)]
    origins = dict.fromkeys(origin for metrics in given for origin in program.origins(metrics))
    items = [origin for listed in origins for item in _items(listed) for origin in program.origins(item)]
    logged = {string(item) or _logged_name(program, item) for item in items}
    renamed = {
        old: next(iter(names & logged))
        for names in _SYNONYMS
        if len(names & logged) == 1
        for old in names - logged
    }
    renamed |= {old: new for old, new in REMOVED.keras_metrics.items() if new in logged}
    renamed |= {f"val_{old}": f"val_{new}" for old, new in renamed.items()} | {"lr": "learning_rate"}
    keys = list(_keys(program))
    written = {string(key) for key, is_written in keys if is_written}
    for key, _ in keys:
        if isinstance(key, cst.SimpleString) and (old := string(key)) in renamed and old not in written:
            program.edit.replace(key, key.value.replace(old, renamed[old]))


def _logged_name(program: KerasProgram, metric: Node) -> str:
    if isinstance(metric, cst.Call):
        return string(argument(metric, None, "name")) or ("auc" if label(metric.func) == "AUC" else "")
    return metric.name.value if isinstance(metric, cst.FunctionDef) else label(metric)


def _keys(program: KerasProgram) -> Iterator[tuple[Node | None, bool]]:
    """The keys that the program looks up in a history or in a callback's logs, and whether it sets them."""

    def is_log(node: Node) -> bool:
        sources = [s for origin in program.origins(node) for s in (origin, _frame_of(origin))]
        return is_name(node, "logs") or any(label(source) == "history" for source in (node, *sources))

    for node in program.every(cst.Subscript):
        if string(subscript_key(node)) and is_log(node.value):
            yield subscript_key(node), not program.is_read(node)
    for call in program.methods("get", "setdefault"):
        if is_log(receiver(call)):
            yield argument(call, 0), label(call.func) == "setdefault"
    for call in program.keras_calls(r"keras\.callbacks\.(EarlyStopping|ReduceLROnPlateau|ModelCheckpoint)"):
        yield argument(call, 1 if label(call.func) == "ModelCheckpoint" else 0, "monitor"), False


def _frame_of(node: Node) -> Node | None:
    return argument(node, 0) if isinstance(node, cst.Call) and label(node.func) == "DataFrame" else None
