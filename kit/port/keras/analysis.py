"""What the Keras rules know about a program: its runtime, and which values are models or strategies."""

from __future__ import annotations

import re
from functools import cached_property

import libcst as cst

from kit.port.dataflow import Kind, Kinds, Origins
from kit.port.libraries import in_keras_3
from kit.port.names import Names
from kit.port.program import Program, aliased
from kit.port.syntax import Node, argument, dotted, elements, is_name, label, method, receiver, words

SET_UP = "kit.keras.setup"
_MODEL = re.compile(
    r"keras\.((models\.|saving\.)?(Model|Sequential|load_model|clone_model|model_from_json)|applications\.(\w+\.)?[A-Z]\w+)$"
)
RESOLVER = re.compile(r"tensorflow\..*\.TPUClusterResolver(\.connect)?$")
STRATEGY = re.compile(r"tensorflow\..*\.((TPU|TPUDistribution|Mirrored|OneDevice)Strategy|get_strategy)$")
CONNECT = re.compile(
    r"tensorflow\..*\.(experimental_connect_to_(cluster|host)|(initialize|shutdown)_tpu_system)$"
)
_ACTIVATION = re.compile(
    r"tensorflow\.(?:nn\.|math\.)?(relu6?|leaky_relu|s?elu|gelu|softmax|sigmoid|tanh|softplus|swish)$"
)
_ACTIVATION_POSITIONS = {"Activation": 0, "Dense": 1}


class KerasProgram(Program):
    @cached_property
    def runtime(self) -> str:
        return self.name_assigned_from(SET_UP) or self.free_name("runtime", "kit_runtime")

    @cached_property
    def keras(self) -> str:
        """`from tensorflow import keras` gives the name to the same package in the end."""
        imports = self.global_named("keras").imports
        return "keras" if imports else self.module_name("keras") or self.free_name("keras", "keras3")

    def set_up(self) -> list[str]:
        if self.name_assigned_from(SET_UP):
            return []
        kit, lines = self.kit_lines("keras")
        precision = "" if self.mixed_precision_calls else 'precision="fp32", '
        lines += [f"{self.runtime} = {kit}.keras.setup({precision}seed=None)", f"print({self.runtime})"]
        if not all(map(self.is_in_scope, self.building)):
            scope = self.free_name("keras_scope")
            lines += [
                "# Models belong inside this scope. It stays open, since they are built all over the program."
            ]
            lines += [f"{scope} = {self.runtime}.scope()", f"{scope}.__enter__()"]
        return [*lines, f"import {aliased('keras', self.keras)}"]

    def keras_name(self, node: Node | None) -> str:
        return in_keras_3(self.qualified(node))

    def keras_uses(self, pattern: str) -> list[cst.BaseExpression]:
        """Uses of names whose Keras 3 spelling matches, from whichever Keras they come."""
        return self.uses(*(name for name in self.references if re.fullmatch(pattern, in_keras_3(name))))

    def keras_calls(self, pattern: str) -> list[cst.Call]:
        return [call for node in self.keras_uses(pattern) if (call := self.call_of(node))]

    def runtime_calls(self, *names: str) -> list[cst.Call]:
        return [call for call in self.methods(*names) if is_name(receiver(call), self.runtime)]

    @cached_property
    def mixed_precision_calls(self) -> list[cst.Call]:
        calls = self.keras_calls(r"keras\.mixed_precision\.(Policy|set_policy|set_global_policy)")
        return calls if any("mixed" in words(given) for call in calls for given in call.args) else []

    @cached_property
    def compiles(self) -> list[cst.Call]:
        return [call for call in self.methods("compile") if not self.callee(call)]

    @cached_property
    def building(self) -> list[cst.Call]:
        return [*self.keras_calls(_MODEL.pattern), *self.compiles]

    @cached_property
    def open_scope(self) -> str:
        """The name of the runtime's scope, if the set-up leaves it open."""
        scopes = [receiver(call) for call in self.methods("__enter__")]
        return next((dotted(s) for s in scopes if any(method(v) == "scope" for v in self.values_of(s))), "")

    @cached_property
    def scope_closers(self) -> list[cst.Call]:
        """Calls of `clear_session`, which ends the open scope, that are not followed by a new start of it."""
        calls = self.keras_calls(r"keras\.(backend|utils)\.clear_session") if self.open_scope else []
        nexts = [next(self.siblings(self.statement(call), 1), None) for call in calls]
        return [
            c for c, n in zip(calls, nexts, strict=True) if method(getattr(n, "value", None)) != "__enter__"
        ]

    def is_in_scope(self, node: Node, depth: int = 0) -> bool:
        for outer in self.ancestors(node):
            if isinstance(outer, cst.With) and any(method(item.item) == "scope" for item in outer.items):
                return True
            if isinstance(outer, cst.FunctionDef):
                callers = self.kinds.callers[outer][:8]
                return (
                    depth < 3 and bool(callers) and all(self.is_in_scope(call, depth + 1) for call in callers)
                )
        return False

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self, self._recognise)

    def _recognise(self, node: Node) -> Kind | Node | None:
        if is_name(node, self.runtime) or STRATEGY.match(self.callee(node)):
            return Kind.STRATEGY
        if not isinstance(node, cst.Call):
            return None
        if _MODEL.match(in_keras_3(self.callee(node))) or is_name(
            node.func, "Sequential", "Model", "load_model"
        ):
            return Kind.MODEL
        if self.callee(node).endswith(".keras_to_tpu_model"):
            return argument(node, 0, "model")
        if isinstance(own := self.kinds.definition(node.func), cst.ClassDef):
            is_model = any(_MODEL.match(in_keras_3(self.qualified(base.value))) for base in own.bases)
            return Kind.MODEL if is_model else Kind.OTHER
        if method(node) == "sync_to_cpu":
            return receiver(node)
        return Kind.OTHER if self.callee(node).startswith(("sklearn", "xgboost", "lightgbm")) else None

    @cached_property
    def _compiled(self) -> set[str]:
        return {dotted(receiver(call)) for call in self.compiles} - {""}

    def is_model(self, node: Node) -> bool:
        kinds = self.kinds(node)
        return kinds is Kind.MODEL or (not kinds & Kind.OTHER and dotted(node) in self._compiled)

    def may_be_model(self, node: Node) -> bool:
        is_of_callback = dotted(node) == "self.model" and self.is_in_callback(node)
        return is_of_callback or self.is_model(node) or bool(self.kinds(node) & Kind.MODEL)

    def extends(self, own: cst.ClassDef, kind: str) -> bool:
        return any(kind.lower() in self.keras_name(base.value).lower() for base in own.bases)

    def is_in_callback(self, node: Node) -> bool:
        own = self.enclosing(node, cst.ClassDef)
        return own is not None and self.extends(own, "Callback")

    @cached_property
    def origins(self) -> Origins:
        return Origins(self, self.kinds)

    def output_counts(self, model: Node) -> set[int]:
        """The numbers of outputs that the model is built with, where a list spells them out."""
        calls = [origin for origin in self.origins(model) if isinstance(origin, cst.Call)]
        made = [call for call in calls if _MODEL.match(self.keras_name(call.func))]
        outputs = [origin for call in made for origin in self.origins(argument(call, 1, "outputs"))]
        return {len(elements(node)) for node in outputs} - {0}

    def may_be_fraction(self, node: Node) -> bool:
        """Whether this is a quotient, or a NumPy function's rounding of one, which is still a float."""
        return any(
            isinstance(getattr(origin, "operator", None), cst.Divide)
            or self.callee(origin) in ("numpy.ceil", "numpy.floor", "numpy.round")
            for origin in self.origins(node)
        )


def applies(program: Program) -> bool:
    makes_models = any(_MODEL.match(in_keras_3(name)) or RESOLVER.match(name) for name in program.references)
    return makes_models or program.name_assigned_from(SET_UP) is not None


def activation(names: Names, node: Node) -> str:
    """Keras's name for a TensorFlow function that is given as a layer's activation; otherwise empty."""
    match, call = _ACTIVATION.match(names.qualified(node)), names.passed_to(node)
    is_given = call and argument(call, _ACTIVATION_POSITIONS.get(label(call.func)), "activation") is node
    return match[1] if match and is_given else ""
