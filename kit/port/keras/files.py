"""Keras 3 chooses a file's format by the end of its name, and refuses other endings.

See `save_model` and `save_weights` in
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/saving/saving_api.py.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from kit.port.keras.analysis import KerasProgram
from kit.port.program import rule
from kit.port.syntax import Node, argument, is_name, label, method, receiver, words

_WEIGHTS, _CHECKPOINT, _MODEL = (".weights.h5",), (".keras", ".h5"), (".keras", ".h5", ".hdf5")
_NATIVE = (".keras",)
_LOAD_MODEL = r"keras\.(models|saving)\.load_model"
_OLD_ENDING = re.compile(r"\.(h5|hdf5)\b")
_Text = cst.SimpleString | cst.FormattedStringText


@rule("file names get the endings that Keras 3 needs, where they are saved and where they are loaded")
def rewrite_files(program: KerasProgram) -> None:
    """Rename only if each other mention of an HDF5 file is known to mean the same file, or another one."""
    wanted: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    saved: dict[_Text, cst.Call] = {}
    for call, path, allowed in _saves(program):
        for text in filter(None, _endings(program, path)):
            wanted[_content(text)].add(allowed)
            saved.setdefault(text, call)
    wrong = {name for name, kinds in wanted.items() if not all(map(name.endswith, kinds))}
    if not wrong or any(len(wanted[name]) > 1 or not name.endswith((".h5", ".hdf5")) for name in wrong):
        return
    first_saves: dict[str, int] = {}
    for text, call in saved.items():
        first_saves[_content(text)] = min(
            program.order[call], first_saves.get(_content(text), len(program.order))
        )
    loads = [*program.methods("load_weights"), *program.keras_calls(_LOAD_MODEL)]
    known = set(saved)
    for call in loads:
        for text in filter(None, _endings(program, argument(call, 0, "filepath"))):
            # A file that is loaded before it is saved comes from an earlier run, under its old name.
            if program.order[call] > first_saves.get(_content(text), len(program.order)):
                known.add(text)
            elif text in known:
                return
    mentions = [t for t in program.every_of(cst.SimpleString, cst.FormattedStringText) if t not in known]
    others = [_content(text) for text in mentions] + [text for _, text in program.magics()]
    if any(_OLD_ENDING.search(text) and not re.match(r"(\.\.|/kaggle)/input/", text) for text in others):
        return
    for text in sorted(known, key=program.order.__getitem__):
        if (name := _content(text)) in wrong:
            new = f"{name.rpartition('.')[0]}{next(iter(wanted[name]))[0]}".replace(
                ".weights.weights", ".weights"
            )
            program.edit.replace(text, text.value.replace(name, new))


def check(program: KerasProgram) -> None:
    for call, path, allowed in _saves(program):
        texts = _endings(program, path)
        advice = f"Keras 3 needs this file's name to end in {allowed[0]}."
        if any(text and not _content(text).endswith(allowed) for text in texts):
            program.todo(call, "file-name", f"{advice} Change it here and wherever the file is used.")
        elif not all(texts):
            program.warn(call, "file-name", f"{advice} The name is computed, so it was not checked.")
    for call in program.methods("load_weights"):
        names = [_content(text) for text in _endings(program, argument(call, 0, "filepath")) if text]
        by_name = is_name(argument(call, None, "by_name"), "True")
        if by_name and any(name.endswith((".weights.h5", ".keras")) for name in names):
            program.todo(call, "file-name", "`by_name` works only for Keras 2's HDF5 files. Remove it.")
        elif not all(name.endswith(_MODEL) for name in names):
            program.todo(
                call, "file-name", "Keras 3 loads weights only from .weights.h5, .keras and .h5 files."
            )
    for call in program.keras_calls(_LOAD_MODEL):
        texts = _endings(program, argument(call, 0, "filepath"))
        if any(text and not _content(text).endswith(_MODEL) for text in texts):
            program.todo(
                call,
                "file-name",
                "Keras 3 cannot load a TensorFlow SavedModel. Save the model as a .keras file instead.",
            )


def _saves(program: KerasProgram) -> Iterator[tuple[cst.Call, Node | None, tuple[str, ...]]]:
    """Each call that saves a file, with its path and the endings that it allows, the best one first."""
    model, checkpoint = (_NATIVE, _NATIVE) if _reloads_short_names(program) else (_MODEL, _CHECKPOINT)
    for call in program.methods("save_weights"):
        yield call, argument(call, 0, "filepath"), _WEIGHTS
    for call in program.methods("save"):
        if program.may_be_model(receiver(call)):
            yield call, argument(call, 0, "filepath"), model
    for call in program.keras_calls(r"keras\.(models|saving)\.save_model"):
        yield call, argument(call, 1, "filepath"), model
    for call in program.keras_calls(r"keras\.callbacks\.ModelCheckpoint"):
        flags = program.origins(argument(call, 4, "save_weights_only"))
        only_weights = any(is_name(flag, "True") for flag in flags)
        yield call, argument(call, 0, "filepath"), _WEIGHTS if only_weights else checkpoint


def _reloads_short_names(program: KerasProgram) -> bool:
    """Keras 3.13 cannot compile a model from an HDF5 file if its loss or a metric has a name such as "mse".

    See `compile_args_from_training_config` in
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/legacy/saving/saving_utils.py.
    """
    loads = program.keras_calls(_LOAD_MODEL)
    return any(not is_name(argument(call, 2, "compile"), "False") for call in loads) and any(
        re.search(r"""["'](mse|mae|mape|msle|kld)["']""", words(call), re.IGNORECASE)
        for call in program.compiles
    )


def _content(text: _Text) -> str:
    return text.raw_value if isinstance(text, cst.SimpleString) else text.value


def _endings(program: KerasProgram, path: Node | None, depth: int = 0) -> list[_Text | None]:
    """The pieces of text with which the path may end. None stands for an ending that is computed."""
    found: list[_Text | None] = []
    for origin in program.origins(path):
        if isinstance(origin, _Text):
            found.append(None if re.search(r"(%s|\})$", _content(origin)) else origin)
        elif depth < 3 and (last := _last_part(origin)):
            found += _endings(program, last, depth + 1)
        else:
            found.append(None)
    return found


def _last_part(path: Node) -> Node | None:
    if isinstance(path, cst.FormattedString) and path.parts:
        return path.parts[-1]
    if isinstance(path, cst.FormattedStringExpression):
        return path.expression
    if isinstance(path, cst.BinaryOperation):
        return path.left if isinstance(path.operator, cst.Modulo) else path.right
    if isinstance(path, cst.Call) and method(path) == "format":
        return receiver(path)
    if isinstance(path, cst.Call) and path.args and label(path.func) in ("join", "str", "Path"):
        return path.args[-1].value
    return None
