"""What the Keras rules know about a program: its runtime, and which values are models or strategies."""

from __future__ import annotations

import re
from functools import cached_property

import libcst as cst

from kit.port.keras.spellings import RESOLVER, STRATEGY
from kit.port.kinds import Kind, Kinds
from kit.port.program import Program
from kit.port.syntax import Node, argument, dotted, is_name, method, receiver, words
from kit.runtime.removed import in_keras_3

SET_UP = "kit.keras.setup"
_MODEL = re.compile(
    r"keras\.((models\.|saving\.)?(Model|Sequential|load_model|clone_model|model_from_json)|applications\.(\w+\.)?[A-Z]\w+)$"
)


class KerasProgram(Program):
    @cached_property
    def runtime(self) -> str:
        return self.holder_of(SET_UP) or self.free_name("runtime", "kit_runtime")

    @cached_property
    def keras(self) -> str:
        """`from tensorflow import keras` gives the name to the same package in the end."""
        imports = self.global_named("keras").imports
        return "keras" if imports else self.module_name("keras") or self.free_name("keras", "keras3")

    def set_up(self) -> list[str]:
        if self.holder_of(SET_UP):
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
        return [*lines, "import keras" + f" as {self.keras}" * (self.keras != "keras")]

    def keras_calls(self, pattern: str) -> list[cst.Call]:
        """Calls whose Keras 3 name matches, from whichever Keras they come."""
        return self.calls(*(name for name in self.references if re.fullmatch(pattern, in_keras_3(name))))

    def calls_like(self, pattern: re.Pattern[str]) -> list[cst.Call]:
        return self.calls(*filter(pattern.match, self.references))

    @cached_property
    def mixed_precision_calls(self) -> list[cst.Call]:
        calls = self.keras_calls(r"keras\.mixed_precision\.(Policy|set_policy|set_global_policy)")
        return calls if any("mixed" in words(given) for call in calls for given in call.args) else []

    @cached_property
    def building(self) -> list[cst.Call]:
        compiles = [call for call in self.methods("compile") if not self.called(call)]
        return [*self.keras_calls(_MODEL.pattern), *compiles]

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
        if is_name(node, self.runtime) or STRATEGY.match(self.called(node)):
            return Kind.STRATEGY
        if not isinstance(node, cst.Call):
            return None
        if _MODEL.match(in_keras_3(self.called(node))) or is_name(
            node.func, "Sequential", "Model", "load_model"
        ):
            return Kind.MODEL
        if self.called(node).endswith(".keras_to_tpu_model"):
            return argument(node, 0, "model")
        if isinstance(own := self.kinds.definition(node.func), cst.ClassDef):
            is_model = any(_MODEL.match(in_keras_3(self.qualified(base.value))) for base in own.bases)
            return Kind.MODEL if is_model else Kind.OTHER
        if method(node) == "sync_to_cpu":
            return receiver(node)
        return Kind.OTHER if self.called(node).startswith(("sklearn", "xgboost", "lightgbm")) else None

    @cached_property
    def _compiled(self) -> set[str]:
        return {dotted(receiver(call)) for call in self.methods("compile") if not self.called(call)} - {""}

    def is_model(self, node: Node) -> bool:
        kinds = self.kinds(node)
        return kinds is Kind.MODEL or (not kinds & Kind.OTHER and dotted(node) in self._compiled)


def applies(program: Program) -> bool:
    makes_models = any(_MODEL.match(in_keras_3(name)) or RESOLVER.match(name) for name in program.references)
    return makes_models or program.holder_of(SET_UP) is not None
