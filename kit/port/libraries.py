"""Look a dotted name up in the tables of what libraries have moved or removed."""

from __future__ import annotations

import re
import sys
from functools import lru_cache

from kit.runtime.removed import load_arguments, load_removed

REMOVED, ARGUMENTS = load_removed(), load_arguments()
XLA_NAMES = REMOVED.xla_names
# torch_xla's names are left out, because they have rules of their own.
OLD_NAMES = {name: old for name, old in REMOVED.names.items() if name not in XLA_NAMES}

DATA_LOADERS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")

_PATTERNS = {
    re.compile(rf"{package}\.({'|'.join(old.names)})\b"): old.fix for package, old in REMOVED.patterns.items()
}
_KERAS_PACKAGES = re.compile(
    r"(tensorflow(\.python|\.compat\.v[12]|\.contrib)?\.)?keras\b|keras(?=_preprocessing\b)"
    r"|tensorflow(?=\.(losses|metrics|optimizers|initializers)\.([A-Z]|schedules\.))"
)
# What keras.backend still has. The rest were TensorFlow operations.
_BACKEND = (
    r"backend|clear_session|epsilon|floatx|image_data_format|is_keras_tensor|set_\w+(?<!value)(?<!session)$"
)
_KERAS_2_ONLY = re.compile(
    rf"keras\.(backend\.(?!{_BACKEND})|preprocessing\.(text\b|image\.(ImageDataGenerator|\w*Iterator)"
    r"|sequence\.(?!pad_sequences))|experimental|engine|estimator|wrappers\.scikit_learn"
    r"|layers\.LocallyConnected|utils\.multi_gpu_model)"
)


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def _listed_prefixes(name: str) -> list[str]:
    """Those of "a.b.c", "a.b" and "a" that are old names."""
    prefixes = (name.rsplit(".", count)[0] for count in range(name.count(".") + 1))
    return [prefix for prefix in prefixes if prefix in OLD_NAMES]


def moved(name: str) -> str:
    """Today's spelling of a dotted name that has moved; otherwise empty."""
    for prefix in _listed_prefixes(name):
        if new := OLD_NAMES[prefix].new:
            return new + name.removeprefix(prefix)
    return ""


def advice(name: str) -> str:
    """What to do about a dotted name that no longer exists; empty if it is not known to be gone."""
    if new := moved(name):
        return f"Use `{new.removeprefix('builtins.')}`."
    if prefixes := _listed_prefixes(name):
        return OLD_NAMES[prefixes[0]].fix
    return next((fix for pattern, fix in _PATTERNS.items() if pattern.match(name)), "")


@lru_cache(maxsize=4096)
def in_keras_3(name: str) -> str:
    """The Keras 3 spelling of a name from any Keras; empty for a name from elsewhere."""
    if not (package := _KERAS_PACKAGES.match(name)):
        return ""
    name = "keras" + name[package.end() :]
    for old, new in REMOVED.keras_moved.items():
        name = re.sub(old, new, name)
    return name


def is_keras_2_only(name: str) -> bool:
    """Whether only tf.keras still has this, if anything does."""
    return bool(_KERAS_2_ONLY.match(in_keras_3(name)))
