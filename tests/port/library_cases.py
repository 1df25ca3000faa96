"""Compare the porter's tables and its reading of installed packages with the libraries themselves.

These run in a process of their own, because they import every framework.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys

from kit.port.installed import Installed
from kit.port.libraries import ARGUMENTS, OLD_NAMES, REMOVED, advice
from kit.runtime.packages import release

# Older versions still have some of the names in the tables.
CHECKED_WITH = {
    "numpy": (2, 4),
    "pandas": (3,),
    "scikit-learn": (1, 7),
    "matplotlib": (3, 11),
    "transformers": (5,),
    "ipython": (9,),
    "scipy": (1, 14),
}
# These import, but then fail or have gone from a later Python than the one that runs this.
STILL_IMPORTABLE = {"imp", "imghdr", "distutils"}
MISSING = object()
INSTALLED = Installed()  # The cases share it, so that each source file is read once.


@functools.cache
def is_current(package):
    if package in sys.stdlib_module_names:
        return True
    if not importlib.util.find_spec(package):
        return False
    name = {"sklearn": "scikit-learn", "IPython": "ipython"}.get(package, package)
    return name not in CHECKED_WITH or release(importlib.metadata.version(name)) >= CHECKED_WITH[name]


def current(names):
    return [name for name in names if name[0] != "." and is_current(name.partition(".")[0])]


def real(name):
    first, *rest = name.split(".")
    value = importlib.import_module(first)
    for count, part in enumerate(rest, 1):
        try:
            value = getattr(value, part)
        except (AttributeError, ImportError):
            try:
                value = importlib.import_module(".".join([first, *rest[:count]]))
            except ImportError:
                return MISSING
    return value


def case_old_names_are_gone():
    samples = [
        "transformers.TFBertModel",
        "tensorflow.Session",
        "tensorflow.contrib",
        "albumentations.IAASharpen",
    ]
    assert all(map(advice, samples))
    names = current({*OLD_NAMES, *samples} - STILL_IMPORTABLE)
    assert len(names) > 40
    assert sorted(name for name in names if real(name) is not MISSING) == []


def case_new_names_exist():
    names = current(old.new for old in OLD_NAMES.values() if old.new)
    assert [name for name in names if real(name) is MISSING] == []


def case_old_arguments_are_gone_and_new_ones_exist():
    wrong = []
    for (callee, name), old in ARGUMENTS.calls.items():
        if current([callee]):
            signature = inspect.signature(real(callee)).parameters
            is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
            absent = {text.partition("=")[0] for text in (old.new, *old.values.values()) if text} - set(
                signature
            )
            if name in signature or (absent and not is_open):
                wrong.append((callee, name))
    assert wrong == []


def case_old_methods_are_gone_and_new_ones_exist():
    methods = REMOVED.methods
    owners = {name: real(old.owner) for name, old in methods.items() if is_current(old.package)}
    assert [name for name, owner in owners.items() if owner is MISSING or hasattr(owner, name)] == []
    assert all(hasattr(owner, methods[name].new) for name, owner in owners.items() if methods[name].new)


MODULES = (
    "torch torch.nn torch.nn.functional torch.nn.init torch.nn.utils torch.optim torch.optim.lr_scheduler "
    "torch.utils.data torch.cuda torch.cuda.amp torch.backends.cudnn torch.distributed torch.linalg "
    "torch.multiprocessing torch.autograd torchvision torchvision.transforms torchvision.transforms.v2 "
    "torchvision.models torchvision.datasets torch_xla torch_xla.core.xla_model numpy numpy.random "
    "numpy.linalg pandas sklearn.metrics sklearn.model_selection sklearn.preprocessing "
    "scipy.stats scipy.ndimage "
    "matplotlib matplotlib.pyplot matplotlib.cm PIL.Image tqdm tqdm.auto timm IPython.display "
    "keras keras.layers "
    "keras.ops tensorflow tensorflow.data tensorflow.distribute tensorflow.image tensorflow.keras.backend "
    "tensorflow.compat.v1 tensorflow.optimizers albumentations kit kit.keras"
)


def case_reading_never_misses_a_name_that_exists():
    names = [f"{m}.{name}" for m in current(MODULES.split()) for name in dir(real(m)) if name[0] != "_"]
    # PyTorch's C++ extension also exports a few dozen internal names that no source file mentions.
    internal = {f"torch.{name}" for name in dir(real("torch._C")) if name[0].isupper() or "vital" in name}
    names = [name for name in names if name not in internal] + [
        "torch.Tensor",
        "torch.LongTensor",
        "torch.Size",
    ]
    missed = [name for name in names if INSTALLED.look_up(name).missing]
    # Modules that another module has imported into this one are not its names.
    assert [name for name in missed if not inspect.ismodule(real(name)) and real(name) is not MISSING] == []


def case_reading_never_misses_an_argument_that_exists():
    checked = 0
    for module in current(MODULES.split()):
        for name in dir(real(module)):
            if (keywords := INSTALLED.look_up(f"{module}.{name}").keywords) is not None:
                parameters = inspect.signature(real(f"{module}.{name}")).parameters.values()
                named = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
                assert named <= keywords, (module, name)
                checked += 1
    assert checked > 100


def case_reading_finds_names_that_do_not_exist():
    modules = "torch torch.nn torch.nn.functional torch.optim numpy pandas sklearn.metrics keras.layers "
    modules += (
        "tensorflow tensorflow.keras.layers tensorflow.image torchvision.transforms torch_xla.core.xla_model"
    )
    names = [f"{module}.not_there" for module in current(modules.split())]
    assert [INSTALLED.look_up(f"{name}.deeper").missing for name in names] == names
