"""What each name stands for: scopes, imports and aliases, across cells.

libcst's own scope analysis sees one module at a time, and would take most of the time allowed.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple

import libcst as cst

from kit.port.cell import Cell
from kit.port.libraries import in_keras_3
from kit.port.syntax import Node, Tree, dotted, is_name, is_under, label, root

# The way from a container to a value in it: positions, keys, EACH for iteration and ANY for an unknown key.
AccessPath = tuple[int | str, ...]
EACH, ANY = "<each>", "<any>"
# Looking at every assignment of a name at each of its uses would take quadratic time.
_RECENT_VALUES = 10

# For names that come from a star import, or from a cell that does not parse.
_CUSTOMARY = {
    "torch": "torch",
    "nn": "torch.nn",
    "optim": "torch.optim",
    "DataLoader": "torch.utils.data.DataLoader",
    "Variable": "torch.autograd.Variable",
    "autocast": "torch.cuda.amp.autocast",
    "GradScaler": "torch.cuda.amp.GradScaler",
    "Sequential": "keras.Sequential",
    "tf": "tensorflow",
    "os": "os",
}
# The names that matter to the rules among those that `from keras.MODULE import *` gives.
_KERAS_STARS = {
    "layers": r"Input|Dense|Activation|Dropout|Embedding|(CuDNN)?(LSTM|GRU)|SimpleRNN|BatchNormalization"
    r"|LeakyReLU|(Conv|Convolution|MaxPooling|AveragePooling)[123]D|Flatten|Lambda|Layer|TextVectorization",
    "models": r"Model|Sequential|load_model|save_model",
    "optimizers": r"Adadelta|Adagrad|Adam|AdamW|Adamax|Ftrl|Nadam|RMSprop|SGD",
    "callbacks": r"Callback|EarlyStopping|LearningRateScheduler|ModelCheckpoint|ReduceLROnPlateau",
}


class Binding(NamedTuple):
    value: Node  # an expression, or the Param, FunctionDef or ClassDef itself
    path: AccessPath = ()


class Import(NamedTuple):
    node: cst.ImportAlias
    name: str  # the name that it binds
    meaning: str  # what that name stands for
    full: str  # what is imported: more than `meaning` for `import a.b`


@dataclass(eq=False)
class Variable:
    bindings: list[Binding] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)
    reads: list[cst.Name] = field(default_factory=list)
    # Where it is bound, in order, and what it then stands for: "" unless imported.
    meanings: list[tuple[int, str]] = field(default_factory=list)

    def values(self, last: int | None = None) -> list[Node]:
        """All the values that it is assigned, or only the last few."""
        return [value for value, _ in (self.bindings[-last:] if last else self.bindings)]


class Names(Tree):
    def __init__(self, cells: Sequence[Cell]) -> None:
        super().__init__(cells)
        self.imports: list[Import] = []
        # Values kept as `self.name`, `config.name`, `config["name"]` or in a class body, by that name.
        self.fields: dict[str, Variable] = defaultdict(Variable)
        self._variables: dict[tuple[Node | None, str], Variable] = defaultdict(Variable)
        self._written: set[Node] = set()
        self._qualified: dict[Node, str] = {}
        self._scopes = {node: scope for cell in cells for node, scope in cell.scopes.items()}
        self._shared = {
            (self._scopes[statement], item.name.value)
            for statement in self.every_of(cst.Global, cst.Nonlocal)
            for item in statement.names
        }
        self._bind_imports()
        self._bind_values()
        for variable in self._variables.values():
            variable.meanings.sort()
        for name in filter(self.is_read, self.every(cst.Name)):
            self.variable(name).reads.append(name)

    def _declare(self, name: str, scope: Node | None) -> Variable:
        while scope and (scope, name) in self._shared:
            scope = self._scopes[scope]
        return self._variables[scope, name]

    def variable(self, name: cst.Name) -> Variable:
        parent = self.parents[name]
        is_parameter = type(parent) is cst.Param and parent.name is name
        scope = self.parents[self.parents[parent]] if is_parameter else self._scopes[name]
        return self._variables[self._owner(name.value, scope), name.value]

    def variable_at(self, name: str, node: Node) -> Variable:
        """The variable that `name` would refer to if it were written in the node's place."""
        return self._variables.get((self._owner(name, self._scopes[node]), name)) or Variable()

    def _owner(self, name: str, scope: Node | None) -> Node | None:
        while scope and (scope, name) not in self._variables:
            scope = self._scopes[scope]
            while isinstance(scope, cst.ClassDef):
                scope = self._scopes[scope]
        return scope

    def global_names(self) -> list[str]:
        """Every global name, including those that are read but never bound."""
        return [name for scope, name in self._variables if scope is None]

    def is_global_code(self, node: Node) -> bool:
        """Whether the node lies outside every function, class and comprehension."""
        return self._scopes[node] is None

    def values_of(self, node: Node) -> list[Node]:
        """The last few values that a name is assigned. Any other expression is its own value."""
        if not isinstance(node, cst.Name):
            return [node]
        return self.variable(node).values(_RECENT_VALUES)

    def _bind_imports(self) -> None:
        for alias in self.every(cst.ImportAlias):
            statement, full = self.parents[alias], dotted(alias.name)
            name = meaning = full.split(".")[0]
            if isinstance(statement, cst.ImportFrom):
                meaning = full = f"{'.' * len(statement.relative)}{dotted(statement.module)}.{full}"
            if alias.asname:
                name, meaning = dotted(alias.asname.name), full
            self.imports.append(imported := Import(alias, name, meaning, full))
            variable = self._declare(name, self._scopes[alias])
            variable.imports.append(imported)
            variable.meanings.append((self.order[alias], meaning))

    def _bind_values(self) -> None:
        for assign in self.every(cst.Assign):
            for target in assign.targets:
                self._bind(target.target, assign.value)
        for annotated in self.every_of(cst.AnnAssign, cst.NamedExpr):
            if annotated.value:
                self._bind(annotated.target, annotated.value)
        for loop in self.every_of(cst.For, cst.CompFor):
            self._bind(loop.target, loop.iter, (EACH,))
        for item in self.every(cst.WithItem):
            if item.asname:
                self._bind(item.asname.name, item.item)
        for definition in self.every_of(cst.FunctionDef, cst.ClassDef):
            self._bind(definition.name, definition)
        for parameter in self.every(cst.Param):
            self._written.add(parameter.name)
            function = self.parents[self.parents[parameter]]
            self._declare(parameter.name.value, function).bindings.append(Binding(parameter))

    def _bind(self, target: Node, value: Node, path: AccessPath = ()) -> None:
        self._written.add(target)
        if isinstance(target, cst.Tuple | cst.List):
            for index, element in enumerate(target.elements):
                self._bind(element.value, value, (*path, index))
            return
        scope = self._scopes[value if isinstance(value, cst.FunctionDef | cst.ClassDef) else target]
        if isinstance(target, cst.Name):
            variable = self._declare(target.value, scope)
            variable.bindings.append(Binding(value, path))
            if not is_name(value, "None"):  # `except ImportError: amp = None` does not hide the import
                variable.meanings.append((self.order[target], ""))
        if isinstance(scope, cst.ClassDef) or not isinstance(target, cst.Name):
            self.fields[label(target)].bindings.append(Binding(value, path))

    def is_read(self, node: Node) -> bool:
        parent = self.parents[node]
        # `type(...) is`, here and below, because isinstance on libcst's abstract classes is slow.
        if type(parent) is cst.Attribute and parent.attr is node:
            return False
        if node in self._written or (type(parent) is cst.Arg and parent.keyword is node):
            return False
        while type(parent) in (cst.Attribute, cst.AsName):
            parent = self.parents[parent]
        return type(parent) not in (cst.ImportAlias, cst.ImportFrom)

    def qualified(self, node: Node | None) -> str:
        """ "torch.cuda.amp" for `amp` after `from torch.cuda import amp`; empty if not imported."""
        if not isinstance(node, cst.Attribute | cst.Name):
            return ""
        if node not in self._qualified:
            self._qualified[node] = ""  # in case an alias refers to itself
            if isinstance(node, cst.Attribute):
                self._qualified[node] = (base := self.qualified(node.value)) and f"{base}.{node.attr.value}"
            elif self.is_read(node):
                self._qualified[node] = self._meaning(node)
        return self._qualified[node]

    def _meaning(self, name: cst.Name) -> str:
        variable = self.variable(name)
        if variable.imports:
            meanings = variable.meanings
            latest = 0 if self.enclosing(name, cst.FunctionDef) else bisect(meanings, (self.order[name], ""))
            return meanings[latest - 1][1]
        if not variable.bindings:
            return self._customary.get(name.value, "")
        value, path = variable.bindings[0]
        if len(variable.bindings) > 1 or path or not self.attribute_of(name):
            return ""
        # An alias such as `layers = tf.keras.layers`. Names are resolved in order, so its value is known.
        return self._qualified.get(value, "")

    @cached_property
    def _customary(self) -> dict[str, str]:
        found = dict(_CUSTOMARY)
        for module in {in_keras_3(module) for _, module in self.star_imports}:
            if pattern := _KERAS_STARS.get(module.removeprefix("keras.")):
                names = (name for name in self.global_names() if re.fullmatch(pattern, name))
                found |= {name: f"{module}.{name}" for name in names}
        return found

    @cached_property
    def references(self) -> dict[str, list[cst.BaseExpression]]:
        """Every name and attribute chain that stands for something imported, and each chain's beginnings."""
        found: dict[str, list[cst.BaseExpression]] = defaultdict(list)
        starts = {entry.name for entry in self.imports} | set(self._customary)
        for name in self.every(cst.Name):
            if name.value not in starts and not self.attribute_of(name):
                continue
            node: cst.BaseExpression | None = name
            while node and (meaning := self.qualified(node)):
                found[meaning].append(node)
                node = self.attribute_of(node)
        return dict(found)

    def uses(self, *names: str) -> list[cst.BaseExpression]:
        return [node for name in names for node in self.references.get(name, ())]

    def uses_under(self, *packages: str) -> Iterator[tuple[cst.BaseExpression, str]]:
        """Whole chains that lead into these packages, with their meaning."""
        for name, nodes in self.references.items():
            if is_under(name, *packages):
                yield from ((node, name) for node in nodes if not self.attribute_of(node))

    def calls(self, *names: str) -> list[cst.Call]:
        return [call for node in self.uses(*names) if (call := self.call_of(node))]

    def calls_like(self, pattern: re.Pattern[str]) -> list[cst.Call]:
        return self.calls(*filter(pattern.match, self.references))

    def callee(self, node: Node | None) -> str:
        return self.qualified(node.func) if isinstance(node, cst.Call) else ""

    def imported(self, *packages: str) -> list[Import]:
        return [entry for entry in self.imports if is_under(entry.full, *packages)]

    @cached_property
    def star_imports(self) -> list[tuple[Node, str]]:
        """Each `from module import *`, with its module."""
        return [
            (statement, "." * len(statement.relative) + dotted(statement.module))
            for statement in self.every(cst.ImportFrom)
            if isinstance(statement.names, cst.ImportStar)
        ]

    def all_imports(self) -> list[tuple[Node, str]]:
        """Each imported dotted name, and the module of each star import, with its node."""
        return [*((entry.node, entry.full) for entry in self.imports), *self.star_imports]

    def imports_behind(self, node: Node) -> list[Import]:
        """The imports that bind the name at the start of this chain."""
        start = root(node)
        return self.variable(start).imports if isinstance(start, cst.Name) else []

    def variable_or_field(self, node: Node) -> Variable | None:
        return self.variable(node) if isinstance(node, cst.Name) else self.fields.get(label(node))

    @cached_property
    def unparsed_words(self) -> set[str]:
        """Words in magics and unparsed cells, any of which may be a use of a name."""
        texts = [cell.text for cell in self.cells if cell.error]
        texts += [text for _, text in self.magics() if text.startswith("%") or re.search(r"[{$]", text)]
        return set(re.findall(r"\w+", " ".join(texts)))

    def is_used(self, name: str, variable: Variable) -> bool:
        return bool(variable.reads) or name in self.unparsed_words

    def variable_of(self, imported: Import) -> Variable:
        return self._declare(imported.name, self._scopes[imported.node])

    @cached_property
    def _taken(self) -> set[str]:
        return {name for _, name in self._variables} | self.unparsed_words

    def free_name(self, *wishes: str) -> str:
        names = chain(wishes, (f"{wishes[-1]}_{number}" for number in count(2)))
        return next(name for name in names if name not in self._taken)

    def global_named(self, name: str) -> Variable:
        return self._variables.get((None, name)) or Variable()
