"""The lines of surface.txt, which holds only what the user docs show, and what each takes to stay true.

kit.runtime.doctor is kit.doctor                      one object under two names
kit.errors.KitError extends builtins.RuntimeError
kit.pytorch.Accelerator.wait(self)                    a signature
kit.pytorch.Accelerator.device                        an attribute or a property
kit.trainer.training.PRIORITY_READER = 100
kit run --full {"nargs": 0, ...}                      an argument of a command
"""

import argparse
import ast
import inspect
import json
import pkgutil
import textwrap
from inspect import Parameter
from unittest import mock

from kit.cli import main

# Users receive these classes but never import them, so their modules are free to move.
RECEIVED = {
    "kit.pytorch.Profile": "kit.pytorch.profiling:Profile",
    "kit.runtime.Explanation": "kit.runtime.explanation:Explanation",
    "kit.runtime.Report": "kit.runtime.report:Report",
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature(function):
    """Without annotations, and with a default that is no literal given by its name."""

    def plain(parameter):
        default = parameter.default
        if not isinstance(default, (str, int, float, tuple, type(None))) and default is not Parameter.empty:
            default = f"<{getattr(default, '__name__', type(default).__name__)}>"
        return parameter.replace(annotation=Parameter.empty, default=default)

    return inspect.Signature(map(plain, inspect.signature(function).parameters.values()))


def signature_faults(released, today):
    """Why a call that fitted `released` might fail, or mean something else, under `today`."""
    places, faults = list(today.parameters), []
    for place, old in enumerate(released.parameters.values()):
        new = today.parameters.get(old.name)
        if old.kind in _VARIADIC:
            kept = [at for at, each in enumerate(today.parameters.values()) if each.kind == old.kind]
            if not kept or (old.kind is Parameter.VAR_POSITIONAL and kept != [place]):
                faults.append(f"{old} is gone or has moved")
        elif new is None:
            faults.append(f"{old.name} is gone")
        elif new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            faults.append(f"{old.name} is now {new.kind.description}")
        elif old.kind in _POSITIONAL and places.index(old.name) != place:
            faults.append(f"{old.name} has moved")
        elif old.default is not Parameter.empty and repr(old.default) != repr(new.default):
            faults.append(f"{old} is now {new}")
    added = [new for new in today.parameters.values() if new.name not in released.parameters]
    required = [new for new in added if new.default is Parameter.empty and new.kind not in _VARIADIC]
    return faults + [f"{new.name} is new and required" for new in required]


def parse_signature(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"inf": float("inf")}))


def attributes(kind):
    """The fields of a class, and what its own methods store on `self`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stored = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return {n.attr for n in stored if ast.unparse(n.value) == "self"} | set(inspect.get_annotations(kind))


def own_classes(kind):
    return [each for each in kind.__mro__ if each.__module__.startswith("kit.")]


def arguments(command):
    """What a command's parser accepts. A positional argument goes by its place."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = [argparse.Namespace(command=command), KeyboardInterrupt]
        main([command])
    actions = parse.call_args.args[0]._actions
    named = {flag: each for each in actions for flag in each.option_strings if each.dest != "help"}
    named |= {f"#{at}": each for at, each in enumerate((a for a in actions if not a.option_strings), 1)}
    return {
        name: {
            "nargs": a.nargs,
            "default": a.default,
            "required": a.required,
            "choices": [*(a.choices or ())],
        }
        for name, a in named.items()
    }


def resolve(name):
    """Unlike `pkgutil.resolve_name`, it prefers an attribute to a module, as `from … import` does."""
    if name in RECEIVED:
        return pkgutil.resolve_name(RECEIVED[name])
    parent, _, last = name.rpartition(".")
    if parent and hasattr(owner := resolve(parent), last):
        return getattr(owner, last)
    return pkgutil.resolve_name(name)


def faults(line):
    """What today's kit breaks of one line."""
    try:
        return _command_faults(*line.split(" ", 3)[1:]) if line.startswith("kit ") else _name_faults(line)
    except (ImportError, AttributeError) as error:
        return [str(error)]


def _command_faults(command, name, text):
    old, new = json.loads(text), arguments(command).get(name)
    if new is None:
        return ["it is gone"]
    lost = set(old["choices"]) - set(new["choices"] or old["choices"])
    changed = [key for key in ("nargs", "default") if old[key] != new[key]]
    return [
        *(f"{each} has changed" for each in (*lost, *changed)),
        *["it is required"] * (new["required"] > old["required"]),
    ]


def _name_faults(line):
    name, bracket, rest = line.partition("(")
    if bracket and " " not in name:
        return signature_faults(parse_signature(bracket + rest), signature(resolve(name)))
    name, _, claim = line.partition(" ")
    relation, _, other = claim.partition(" ")
    parent, _, last = name.rpartition(".")
    if relation == "is":
        holds = resolve(name) is resolve(other)
    elif relation == "extends":
        holds = issubclass(resolve(name), resolve(other))
    elif relation == "=":
        holds = repr(resolve(name)) == other
    elif name in RECEIVED:
        holds = resolve(name)
    elif inspect.isclass(owner := resolve(parent)):
        holds = hasattr(owner, last) or any(last in attributes(kind) for kind in own_classes(owner))
    else:
        holds = hasattr(owner, last)
    return [] if holds else ["it is no longer so"]
