"""What the GPU rules know: the Accelerator's name, and which values are models, loaders or devices."""

from __future__ import annotations

import re
from functools import cached_property

import libcst as cst

from kit.port.dataflow import Kind, Kinds, is_setting
from kit.port.libraries import DATA_LOADERS
from kit.port.names import Names, Variable
from kit.port.program import Program
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    is_name,
    is_under,
    label,
    method,
    name_matches,
    only_target,
    receiver,
    root,
    string,
    walk,
    words,
)

ACCELERATOR = "kit.pytorch.Accelerator"
OPTIMIZER_NAME = r"^(?!.*(sched|lr_))(.*optim|opt($|[_\dA-Z])|.*_opt$)"
# Methods that give the same rows in another shape or type, on whichever device they are.
RESHAPES = {
    *("view", "reshape", "squeeze", "unsqueeze", "permute", "transpose", "flatten", "contiguous"),
    *("float", "long", "int", "double", "half", "bool", "detach", "clone", "pin_memory", "requires_grad_"),
}
_GIVE_THE_MODEL = ("to", "cuda", "cpu", "train", "eval", "apply")
_RETURN_THEIR_ARGUMENT = ("torch.device", "torch.compile", "torch.autograd.Variable", "copy.deepcopy")
TRANSFORMERS_TRAINER = re.compile(r"transformers\.(\w+\.)*(Seq2Seq)?Trainer$")
_OWN_TRAINERS = re.compile(
    r"(pytorch_lightning|lightning|trl)\.(\w+\.)*(\w*Trainer|Fabric)$"
    r"|accelerate\.Accelerator$|(fastai|ultralytics|skorch|ignite\.engine|catalyst\.dl)\b"
)
AUTOCASTS = (
    "torch.autocast",
    "torch.amp.autocast",
    "torch.amp.autocast_mode.autocast",
    "torch.cuda.amp.autocast",
    "torch.cuda.amp.autocast_mode.autocast",
)
SCALERS = (
    "torch.GradScaler",
    "torch.amp.GradScaler",
    "torch.amp.grad_scaler.GradScaler",
    "torch.cuda.amp.GradScaler",
    "torch.cuda.amp.grad_scaler.GradScaler",
)
AVAILABLE = ("torch.cuda.is_available", "torch.accelerator.is_available")
DATA_PARALLEL = (
    "torch.nn.DataParallel",
    "torch.nn.parallel.DataParallel",
    "torch.nn.parallel.data_parallel.DataParallel",
)
CLIPS = tuple(
    f"torch.nn.utils.{module}clip_grad_{name}"
    for module in ("", "clip_grad.")
    for name in ("norm", "norm_", "value_")
)
CUDA_TENSOR = re.compile(r"torch\.cuda\.(\w+Tensor)")
DEVICE_NAME = r"(^|_)(device|dev)(_?(type|name|str|\d))?$"
WANTS_CPU = r"^(no|disable|without)_?(cuda|gpu)$|^(use_|force_)?cpu(_only)?$"
FLAG_NAME = (
    r"^_*((use|using|is|on|has|with|enable|train_on|run_on)_?|n_?|num_)?(cuda|gpu)s?"
    rf"(_?(is_)?(avail|available|enabled|flag|on|mode|id))?$|{WANTS_CPU}"
)


class GpuProgram(Program):
    @cached_property
    def acc(self) -> str:
        # Many programs call their accuracy `acc`.
        return self.name_assigned_from(ACCELERATOR) or self.free_name("acc", "accelerator", "kit_accelerator")

    def set_up(self) -> list[str]:
        if self.name_assigned_from(ACCELERATOR):
            return []
        kit, lines = self.kit_lines("torch")
        precision = "" if self.uses(*AUTOCASTS) else 'precision="fp32", '
        return [*lines, f"{self.acc} = {kit}.pytorch.Accelerator({precision}seed=None)", f"print({self.acc})"]

    @cached_property
    def may_scale_loss(self) -> bool:
        """Whether gradients can carry the factor that fp16 needs on older GPUs."""
        return any(string(argument(call, 1, "precision")) != "fp32" for call in self.calls(ACCELERATOR))

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self, self._recognise)

    @cached_property
    def gpu_expressions(self) -> list[Node]:
        return gpu_expressions(self)

    def is_acc(self, node: Node | None, *methods: str) -> bool:
        """Whether this is a call of one of these methods of the Accelerator."""
        return isinstance(node, cst.Call) and method(node) in methods and is_name(receiver(node), self.acc)

    def prepare(self, node: Node, replacing: Node | None = None) -> None:
        """Write `acc.prepare(node)` in the place of the node, or of a node around it."""
        self.edit.replace(replacing or node, f"{self.acc}.prepare(", node, ")")

    def acc_calls(self, *methods: str) -> list[cst.Call]:
        return [call for call in self.methods(*methods) if self.is_acc(call, *methods)]

    @cached_property
    def compiled_steps(self) -> list[Node]:
        """Each use of `acc.compile`, as a decorator or as a call."""
        return [node for node in self.every(cst.Attribute) if dotted(node) == f"{self.acc}.compile"]

    @cached_property
    def updated(self) -> set[Variable]:
        """The variables that `+=` and its like change."""
        targets = (statement.target for statement in self.every(cst.AugAssign))
        return {self.variable(target) for target in targets if isinstance(target, cst.Name)}

    def _recognise(self, node: Node) -> Kind | Node | None:
        if dotted(node) in (f"{self.acc}.device", f"{self.acc}.device.type"):
            return Kind.DEVICE
        if device := named_device(self, node):
            return Kind.CPU if device == "cpu" else Kind.DEVICE
        if isinstance(node, cst.Attribute) and node.attr.value == "type":
            return node.value
        if is_name(node, "self") and method(self.method_on(node)) in ("to", "cuda"):
            return self._kind_of_class(own) if (own := self.enclosing(node, cst.ClassDef)) else None
        return self._recognise_call(node) if isinstance(node, cst.Call) else None

    def _recognise_call(self, call: cst.Call) -> Kind | Node | None:
        name, first = self.callee(call), argument(call, 0)
        if self.is_acc(call, "shard") or (self.is_acc(call, "prepare") and self.kinds(first) is Kind.LOADER):
            return Kind.OTHER
        if self.is_acc(call, "prepare"):
            kind = Kind.OPTIMIZER if self.kinds(first) is Kind.OPTIMIZER else Kind.MODEL
            return kind if len(call.args) == 1 else None
        if method(call) in ("items", "values") and self.kinds(receiver(call)) & Kind.BATCH:
            return Kind.BATCH
        if name in _RETURN_THEIR_ARGUMENT or name in DATA_PARALLEL or is_name(call.func, "str"):
            return first
        if not name and (method(call) in RESHAPES or method(call) in _GIVE_THE_MODEL):
            return receiver(call)
        if name in DATA_LOADERS:
            return Kind.LOADER
        if name in SCALERS:
            return Kind.SCALER
        if label(call.func) in ("open", "BytesIO", "TemporaryFile", "NamedTemporaryFile"):
            return Kind.FILE
        if isinstance(own := self.kinds.definition(call.func), cst.ClassDef):
            return self._kind_of_class(own)
        return None if own else self._kind_of_library_call(call, name)

    def _kind_of_class(self, definition: cst.ClassDef) -> Kind:
        bases = self.bases_of(definition)
        if any(is_under(base, "torch.optim") and "lr_scheduler" not in base for base in bases):
            return Kind.OPTIMIZER
        if any(is_under(base, "torch.nn") for base in bases):
            return Kind.OTHER if name_matches(definition.name, "loss|criterion") else Kind.MODEL
        return Kind.UNKNOWN if bases else Kind.OTHER

    def bases_of(self, definition: cst.ClassDef) -> list[str]:
        """The classes from elsewhere that this one derives from, also through the program's own."""
        classes, bases = [definition], []
        for base in (given.value for each in classes for given in each.bases):
            if isinstance(own := self.kinds.definition(base), cst.ClassDef) and own not in classes:
                classes.append(own)
            elif not is_name(base, "object"):
                bases.append(self.qualified(base))
        return bases

    def _kind_of_library_call(self, call: cst.Call, name: str) -> Kind | None:
        if re.fullmatch(r"torch\.optim\.(?!lr_scheduler|swa_utils)(\w+\.)?[A-Z]\w+", name):
            return Kind.OPTIMIZER
        if re.fullmatch(
            r"torch\.nn\.(?!Parameter$|\w*Loss$)[A-Z]\w+|torchvision\.models\..+|timm\.create_model", name
        ):
            return Kind.MODEL
        if method(call) == "from_pretrained" and re.search("Model|For[A-Z]", label(receiver(call))):
            return Kind.MODEL
        first = argument(call, 0, "optimizer")
        if not name and label(first) and label(first) == label(only_target(self.parents[call])):
            return None  # As in `optimizer = adjust(optimizer, lr)`, where `adjust` is a parameter.
        if "scheduler" in name.lower() or name_matches(first, r"^(\w+_)?optim(izer)?$"):
            return Kind.OTHER  # a scheduler, or a wrapper that may lack an optimizer's attributes
        takes_weights = method(argument(call, 0, "params")) == "parameters"
        return Kind.OPTIMIZER if takes_weights and name_matches(call.func, "adam|sgd|optim|rmsprop") else None

    def is_device(self, node: Node | None) -> bool:
        return self.kinds(node) is Kind.DEVICE

    def is_configured_device(self, node: Node) -> bool:
        """Whether the device comes from outside the file: the command line, YAML or another module."""
        if not name_matches(node, r"^device$") or self.kinds(node) is not Kind.UNKNOWN:
            return False
        if isinstance(node, cst.Name):
            return bool(self.variable(node).imports) and not is_under(self.qualified(node), "torch")
        return is_setting(node) and bool(
            re.search(r"(?i)arg|opt|cfg|conf|setting|flags|param|hp", words(node))
        )

    def may_be(self, node: Node | None, kind: Kind, name_pattern: str) -> bool:
        """Whether the value is of this kind, or has a matching name and no other known kind."""
        kinds = self.kinds(node)
        return kinds is kind or (kinds | kind == kind | Kind.UNKNOWN and name_matches(node, name_pattern))

    def is_optimizer(self, node: Node | None) -> bool:
        return self.may_be(node, Kind.OPTIMIZER, OPTIMIZER_NAME)

    def is_scaler(self, node: Node | None) -> bool:
        """Whether this is a GradScaler. scikit-learn's scalers have similar names but other methods."""
        field = self.fields.get(label(node)) if isinstance(node, cst.Attribute) else None
        values = [node, *field.values(5)] if field else [node]
        return any(self.kinds(value) & Kind.SCALER for value in values) or self.may_be(
            node, Kind.SCALER, "scaler$"
        )

    @cached_property
    def _used_as_models(self) -> set[Node | Variable | str]:
        """The names with a call such as `.parameters()`, and all that their values pass through."""
        calls = self.methods("parameters", "named_parameters", "eval", "train")
        pending: list[tuple[Node, bool]] = [(receiver(call), False) for call in calls if not call.args]
        found: set[Node | Variable | str] = {dotted(node) for node, _ in pending if dotted(node)}
        for node, is_returned in pending:
            variable = self.variable_or_field(node) if label(node) else None
            if (variable or node) in found:
                continue
            values: list[Node | None] = [v for v, path in variable.bindings if not path] if variable else []
            if is_returned and any(type(value) is cst.Param for value in values):
                continue  # A helper that returns its argument may be given batches too.
            found.add(variable or node)
            if isinstance(node, cst.Param):
                values = self.kinds.given_for(node)
            elif isinstance(node, cst.IfExp):
                values = [node.body, node.orelse]
            elif isinstance(inner := self._recognise(node), Node):
                values = [inner]
            elif isinstance(node, cst.Call) and (own := self.kinds.definition(node.func)):
                values, is_returned = [value for value, _ in self.kinds.returns[own]], True
            pending += [(value, is_returned) for value in values if value]
        return found

    def is_model(self, node: Node) -> bool:
        """Whether the value is a module, or is used like one, as in `model.parameters()`."""
        kinds, keys = self.kinds(node), {node, dotted(node), label(node) and self.variable_or_field(node)}
        return kinds is Kind.MODEL or (
            not kinds & ~(Kind.MODEL | Kind.UNKNOWN) and not keys.isdisjoint(self._used_as_models)
        )

    @cached_property
    def _given(self) -> dict[Variable, set[Node | None]]:
        return {}

    def given_for_flags(self, test: Node) -> set[Node | None]:
        """What callers pass, other than "yes", for the parameters that the test's flags come from."""
        found: set[Node | None] = set()
        for flag in (node for node in walk(test) if name_matches(node, FLAG_NAME) and self.is_read(node)):
            if (is_setting(flag) and not is_name(root(flag), "self")) or self.call_of(flag):
                continue
            if (variable := self.variable_or_field(flag) or Variable()) not in self._given:
                given = self._given[variable] = set()
                for value in variable.values(20):
                    yes = "False" if name_matches(flag, WANTS_CPU) else "True"
                    passed = self.kinds.given_for(value, 20) if isinstance(value, cst.Param) else []
                    given |= {each for each in passed if not is_name(each, yes)}
                    given.update(*map(self.given_for_flags, filter(None, passed or [value])))
            found |= self._given[variable]
        return found

    def is_callers_test(self, test: Node) -> bool:
        """Whether a caller makes its own choice of device, and does not just hand on the program's flag."""
        return any(not value or not self._is_switch(value) for value in self.given_for_flags(test))

    def _is_switch(self, value: Node) -> bool:
        return any(
            name_matches(node, FLAG_NAME) or is_name(node, self.acc) or self.callee(node) in AVAILABLE
            for node in walk(value)
        )

    def is_up_to_callers(self, node: Node) -> bool:
        return any(self.is_callers_test(test) for test, _ in self.conditions(node))

    def is_move(self, call: cst.Call | None) -> bool:
        """Whether this is `x.cuda()`, or `x.to(...)` with the training device."""
        if method(call) == "cuda":
            return call is not None and not self.callee(call)
        return call is not None and method(call) == "to" and self.is_device(argument(call, 0, "device"))

    @cached_property
    def moves(self) -> list[cst.Call]:
        return [call for call in self.methods("cuda", "to") if self.is_move(call)]

    def is_plain_move(self, move: cst.Call) -> bool:
        """Whether it changes nothing but the device."""
        return all(is_name(given.keyword, "non_blocking") for given in move.args[1:])

    def is_cuda_only_branch(self, node: Node) -> bool:
        """Whether the node is reached only when there really is a CUDA device."""
        return any(is_true and self._needs_cuda(test) for test, is_true in self.conditions(node))

    def _needs_cuda(self, test: Node) -> bool:
        if isinstance(test, cst.BooleanOperation) and isinstance(test.operator, cst.And):
            return self._needs_cuda(test.left) or self._needs_cuda(test.right)
        if isinstance(test, cst.Comparison) and isinstance(test.comparisons[0].operator, cst.Equal):
            return named_device(self, test.comparisons[0].comparator) == "cuda"
        return self.callee(test) == AVAILABLE[0]

    def mentions_cuda_api(self, node: Node) -> bool:
        """Whether it queries or tunes CUDA, other than by asking for its presence or making a tensor."""
        names = (self.qualified(inner) for inner in walk(node) if isinstance(inner, cst.Attribute | cst.Name))
        pattern = r"torch\.(cuda\.(?!is_available|amp|\w+Tensor)|backends\.cud\w+\.)"
        return any(re.match(pattern, name) for name in names)


def own_trainer(program: Program) -> Node | None:
    """Return the first use of a library that chooses the device and runs the loop by itself."""
    uses = (nodes[0] for name, nodes in program.references.items() if _OWN_TRAINERS.match(name))
    stars = (node for node in program.every(cst.ImportFrom) if is_under(dotted(node.module), "fastai"))
    return next(uses, None) or next(stars, None)


def applies(program: Program) -> bool:
    if program.uses(ACCELERATOR, "kit.pytorch.launch"):
        return program.name_assigned_from(ACCELERATOR) is not None
    if own_trainer(program):
        return False
    is_old_trainer = any(is_under(name, "pytorch_trainer") for _, name in program.all_imports())
    if is_old_trainer or any(map(TRANSFORMERS_TRAINER.match, program.references)):
        return True
    if not (program.imported("torch", "torchvision") or program.uses("torch")):
        return False
    asks_for_cuda = any(program.uses_under("torch.cuda", "torch.accelerator")) or program.methods("cuda")
    devices = [argument(call, 0, "device") for call in program.methods("to")]
    is_configured = any(name_matches(node, DEVICE_NAME) and is_setting(node) for node in devices if node)
    has_choice = any(
        named_device(program, argument(call, 0)) is None for call in program.calls("torch.device")
    )
    return bool(asks_for_cuda or gpu_expressions(program) or is_configured or has_choice)


def named_device(names: Names, node: Node | None) -> str | None:
    """ "cuda", "mps" or "cpu" for an expression that spells a device out. A choice counts as its GPU."""
    if isinstance(node, cst.IfExp):
        sides = {named_device(names, node.body), named_device(names, node.orelse)}
        return None if None in sides else next(kind for kind in ("cuda", "mps", "cpu") if kind in sides)
    if isinstance(node, cst.Call) and names.callee(node) == "torch.device":
        return named_device(names, argument(node, 0, "type", "device"))
    if isinstance(node, cst.Attribute) and node.attr.value == "type":
        return named_device(names, node.value)
    if names.callee(node) == "torch.accelerator.current_accelerator":
        return "cuda"
    if match := re.fullmatch(r"(cuda|mps|cpu)(:\d+)?", string(node) or ""):
        return match[1]
    return "cuda" if re.fullmatch(r"cuda:(%[ds]|\{\w*\})?", _template(node)) else None


def _template(node: Node | None) -> str:
    """The text that a device's number is added to."""
    if isinstance(node, cst.FormattedString) and len(node.parts) == 2:
        return getattr(node.parts[0], "value", "")
    if isinstance(node, cst.BinaryOperation):
        return string(node.left) or ""
    if isinstance(node, cst.Call) and method(node) == "format":
        return string(receiver(node)) or ""
    return ""


def gpu_expressions(names: Names) -> list[Node]:
    """The widest expressions that name a GPU."""
    texts = names.every_of(cst.SimpleString, cst.FormattedStringText)
    literals = [
        *(text for text in texts if "cuda" in text.value),
        *names.calls("torch.accelerator.current_accelerator"),
    ]
    found = []
    for literal in literals:
        around = [literal, *names.ancestors(literal)]
        spelled = [node for node in around if named_device(names, node) == "cuda"]
        if spelled and _is_part_of_name(names, literal, spelled[0]):
            found.append(spelled[-1])
    return list(dict.fromkeys(found))


def _is_part_of_name(names: Names, literal: Node, spelling: Node) -> bool:
    return not (isinstance(spelling, cst.IfExp) and names.is_inside(literal, spelling.test))
