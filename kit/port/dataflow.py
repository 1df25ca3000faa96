"""Follow a value through assignments, containers, calls and returns, to tell its kind or its origin.

The order of statements is ignored, so a name has the kinds of all that it is ever given. Rules that must be
sure ask whether it has exactly one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Flag, auto
from functools import cached_property

import libcst as cst

from kit.port.names import ANY, EACH, AccessPath, Binding, Names, Variable
from kit.port.syntax import (
    Node,
    argument,
    elements,
    has_star,
    integer,
    is_name,
    label,
    method,
    root,
    string,
    subscript_key,
)

_MAX_DEPTH = 40
_SETTINGS = re.compile(r"(?i)^(self|opts?|options|flags|h?params|hp)$|args|cfg|conf|settings")
_PROGRESS_BARS = ("tqdm", "tqdm_notebook", "progress_bar", "track")
# These limits keep the time linear. A value that exceeds them is its own origin, which no rule recognises.
_MAX_ORIGINS, _MAX_STEPS = 12, 8


class Kind(Flag):
    NOTHING = 0
    UNKNOWN = auto()
    OTHER = auto()
    MODEL = auto()
    OPTIMIZER = auto()
    SCALER = auto()
    LOADER = auto()
    BATCH = auto()
    DEVICE = auto()
    CPU = auto()
    FILE = auto()
    STRATEGY = auto()


def wrapped_iterable(node: Node) -> cst.BaseExpression | None:
    """`items` in `tqdm(items)` and `iter(items)`."""
    if isinstance(node, cst.Call) and label(node.func) in (*_PROGRESS_BARS, "iter"):
        return argument(node, 0, "iterable")
    return None


def is_setting(node: Node) -> bool:
    """Whether this is a field of `self`, of parsed arguments or of a configuration."""
    return isinstance(node, cst.Attribute | cst.Subscript) and bool(_SETTINGS.search(label(root(node))))


class Kinds:
    def __init__(self, names: Names, recognise: Callable[[Node], Kind | Node | None]) -> None:
        """`recognise` knows the framework: it gives a node's kind, or another node that has the same."""
        self._names, self._recognise = names, recognise
        self._known: dict[tuple[Variable | Node, AccessPath], Kind] = {}
        self._depth = 0

    def __call__(self, node: Node | None, path: AccessPath = ()) -> Kind:
        if node is None or is_name(node, "None"):
            return Kind.NOTHING
        if self._depth > _MAX_DEPTH or len(path) > 4:
            return Kind.UNKNOWN
        self._depth += 1
        try:
            return self._follow(node, path)
        finally:
            self._depth -= 1

    def _follow(self, node: Node, path: AccessPath) -> Kind:
        found = self._recognise(node)
        if isinstance(found, Kind):
            if not path or found is Kind.BATCH:
                return found
            return Kind.BATCH if found is Kind.LOADER and path[0] == EACH else Kind.UNKNOWN
        if found is not None:
            return self(found, path)
        if isinstance(node, cst.Name):
            return self._of_variable(self._names.variable(node), path)
        if isinstance(node, cst.IfExp):
            return self(node.body, path) | self(node.orelse, path)
        if isinstance(node, cst.Attribute | cst.Subscript):
            return self._of_part(node, path)
        if isinstance(node, cst.Call):
            return self._of_call(node, path)
        if isinstance(node, cst.Param):
            return self._of_parameter(node, path)
        if path and (contents := _contents(node, path[0])):
            return self._union(Binding(inner, path[1:]) for inner in contents)
        return Kind.UNKNOWN if path else Kind.OTHER

    def _union(self, bindings: Iterable[Binding], path: AccessPath = ()) -> Kind:
        kinds = Kind.NOTHING
        for value, start in bindings:
            kinds |= self(value, start + path)
        return kinds

    def _once(self, key: Variable | Node, bindings: Iterable[Binding], path: AccessPath) -> Kind:
        if (key, path) not in self._known:
            self._known[key, path] = Kind.NOTHING  # `x = x.to(device)` adds nothing to x
            self._known[key, path] = self._union(bindings, path)
        return self._known[key, path]

    def _of_variable(self, variable: Variable, path: AccessPath) -> Kind:
        return self._once(variable, variable.bindings, path) if variable.bindings else Kind.UNKNOWN

    def _of_part(self, node: cst.Attribute | cst.Subscript, path: AccessPath) -> Kind:
        key: int | str = label(node) or ANY
        if isinstance(node, cst.Subscript) and (index := integer(subscript_key(node))) is not None:
            key = index
        is_field = is_setting(node) or isinstance(self.definition(node.value), cst.ClassDef)
        if is_field and label(node) and label(node) in self._names.fields:
            return self._of_variable(self._names.fields[label(node)], path)
        return self(node.value, (key, *path))

    def _of_call(self, call: cst.Call, path: AccessPath) -> Kind:
        first = argument(call, 0)
        if isinstance(function := self.definition(call.func), cst.FunctionDef):
            return self._once(function, self.returns[function], path)
        if is_name(call.func, "next") or method(call) == "next":
            return self(first or root(call), (EACH, *path))
        if path[:1] == (EACH,):
            if inner := wrapped_iterable(call):
                return self(inner, path)
            if is_name(call.func, "enumerate"):
                return self(first, (EACH, *path[2:])) if path[1:2] == (1,) else Kind.OTHER
            if is_name(call.func, "zip") and path[1:] and isinstance(path[1], int):
                return self(argument(call, path[1]), (EACH, *path[2:]))
        if path and isinstance(path[0], str) and (value := argument(call, None, path[0])):
            return self(value, path[1:])  # dict(device=...), Namespace(device=...)
        return Kind.UNKNOWN

    def _of_parameter(self, parameter: cst.Param, path: AccessPath) -> Kind:
        kinds = Kind.NOTHING
        for value in self.given_for(parameter):
            kinds |= self(value, path) if value else Kind.UNKNOWN
        return kinds

    def given_for(self, parameter: cst.Param, most: int | None = None) -> list[Node | None]:
        """The value that each call gives this parameter. None stands for a value that is not known."""
        function = self._names.parents[self._names.parents[parameter]]
        if not isinstance(function, cst.FunctionDef) or parameter.star:
            return [None]
        calls = self.callers[function]
        if not calls or (most and len(calls) > most):
            return [None]
        listed = [*function.params.posonly_params, *function.params.params]
        if listed and listed[0].name.value in ("self", "cls"):
            listed.pop(0)
        position = listed.index(parameter) if parameter in listed else None
        return [
            argument(call, position, parameter.name.value) or (None if has_star(call) else parameter.default)
            for call in calls
        ]

    def definition(self, node: Node) -> cst.FunctionDef | cst.ClassDef | None:
        """The program's own function, class or method of this name; the last, if there are several."""
        if isinstance(node, cst.Name):
            bindings = self._names.variable(node).bindings
        elif isinstance(node, cst.Attribute) and self._is_own_object(node.value):
            bindings = self._names.fields.get(node.attr.value, Variable()).bindings
        else:
            return None
        value = bindings[-1].value if bindings else None
        return value if isinstance(value, cst.FunctionDef | cst.ClassDef) else None

    def _is_own_object(self, node: Node) -> bool:
        if not isinstance(node, cst.Name):
            return False
        made = [value.func for value in self._names.variable(node).values(1) if type(value) is cst.Call]
        return node.value == "self" or any(type(f) is cst.Name and self.definition(f) for f in made)

    @cached_property
    def callers(self) -> dict[Node, list[cst.Call]]:
        """The calls of each function. A name that is defined again counts as called in every definition."""
        constructors = {
            self._names.enclosing(function, cst.ClassDef): function
            for function in self._names.every(cst.FunctionDef)
            if function.name.value == "__init__"
        }
        found: dict[Node, list[cst.Call]] = defaultdict(list)
        for call in self._names.every(cst.Call):
            for target in self._targets(call):
                function = constructors.get(target, target) if type(target) is cst.ClassDef else target
                found[function].append(call)
        return found

    def _targets(self, call: cst.Call) -> Iterator[Node]:
        if isinstance(call.func, cst.Name):
            yield from self._names.variable(call.func).values(5)
        elif definition := self.definition(call.func):
            yield definition

    @cached_property
    def returns(self) -> dict[Node | None, list[Binding]]:
        found: dict[Node | None, list[Binding]] = defaultdict(list)
        for statement in self._names.every_of(cst.Return, cst.Yield):
            value = statement if isinstance(statement, cst.Yield) else statement.value
            if value:
                found[self._names.enclosing(statement, cst.FunctionDef)].append(Binding(value))
        return found


def _contents(node: Node, key: int | str) -> list[cst.BaseExpression]:
    if isinstance(node, cst.Tuple | cst.List):
        if isinstance(key, int):
            return elements(node)[key : key + 1]
        return elements(node) if key in (EACH, ANY) else []
    if isinstance(node, cst.ListComp | cst.GeneratorExp):
        return [node.elt]
    if isinstance(node, cst.DictComp) and key != EACH:
        return [node.value]
    if isinstance(node, cst.Dict):
        entries = [entry for entry in node.elements if isinstance(entry, cst.DictElement)]
        return [entry.value for entry in entries if key in (ANY, string(entry.key))]
    return []


class Origins:
    """Find the expressions that a value may come from. None is left out of the result."""

    def __init__(self, names: Names, kinds: Kinds) -> None:
        self._names, self._kinds = names, kinds
        self._known: dict[Node, list[Node]] = {}

    def __call__(self, node: Node | None, depth: int = 0) -> list[Node]:
        if node is None or is_name(node, "None"):
            return []
        if node not in self._known:
            self._known[node] = [node]  # A value may depend on itself.
            sources = self._sources(node) if depth < _MAX_STEPS else ()
            found = dict.fromkeys(origin for source in sources for origin in self(source, depth + 1))
            if sources and len(found) <= _MAX_ORIGINS:
                self._known[node] = list(found)
        return self._known[node]

    def _sources(self, node: Node) -> Sequence[Node | None]:
        if isinstance(node, cst.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, cst.Name):
            return _values(self._names.variable(node))
        if is_setting(node) and label(node) in self._names.fields:
            return _values(self._names.fields[label(node)])
        if isinstance(node, cst.Param):
            given = self._kinds.given_for(node, _MAX_ORIGINS)
            return [value or node for value in given]
        if isinstance(node, cst.Call) and type(own := self._kinds.definition(node.func)) is cst.FunctionDef:
            return [value for value, _ in self._kinds.returns[own][:_MAX_ORIGINS]]
        return ()


def _values(variable: Variable) -> list[Node]:
    bindings = variable.bindings
    if len(bindings) > _MAX_ORIGINS or any(path for _, path in bindings):
        return []
    return variable.values()
