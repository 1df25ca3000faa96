"""A loader is prepared in the loop that moves its batches, and not where it is made.

Programs also draw from their loaders to plot a batch or to collect labels, and those need the host's tensors.
Where a loop does both, the move itself shards the batch.
"""

from __future__ import annotations

import re

import libcst as cst

from kit.port.cell import COMPREHENSIONS
from kit.port.dataflow import Kind, wrapped_iterable
from kit.port.gpu.analysis import RESHAPES, GpuProgram
from kit.port.names import Variable
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    branches,
    elements,
    find,
    is_name,
    label,
    method,
    name_matches,
    only_target,
    receiver,
    root,
    statements,
    walk,
    words,
)

_LOADER_NAME = r"loader|(^|_)dls?($|_)|iter(ator)?$|batches"
_SAME_ANYWHERE = ("size", "shape", "dim", "ndim", "dtype", "numel", "keys", "cpu", "tolist", "item")
_PARTS = ("items", "values", "data", "get", "pop")


@rule("batches are split over all cores, and the batch size remains the total over all cores")
def rewrite_batches(program: GpuProgram) -> None:
    if program.edit.is_busy:
        return  # This rule waits until the other rules have rewritten the devices and the moves.
    use = _BatchUse(program)
    prepared: set[Node] = set()
    guessed: set[cst.For] = set()
    for loop in program.every(cst.For):
        for source, target in loop_sources(program, loop.iter, loop.target):
            if program.is_acc(source, "prepare", "batches"):
                prepared.add(loop)
            elif program.kinds(source) is Kind.LOADER and use.is_only_moved(loop, target):
                program.prepare(source)
                prepared.add(loop)
            elif program.kinds(source) & Kind.LOADER or name_matches(source, _LOADER_NAME):
                guessed.add(loop)
    training = {program.enclosing(call, cst.For) for call in program.acc_calls("backward")}
    has_own_collate = any(is_name(given.keyword, "collate_fn") for given in program.every(cst.Arg))
    for move in program.moves:
        loops = [outer for outer in program.ancestors(move) if isinstance(outer, cst.For)]
        is_open = method(move) == "to" and not prepared.intersection(loops)
        is_hand_made = bool(loops) and loops[0] in training and _is_data(program, receiver(move))
        if is_open and (is_hand_made or _is_batch(program, move, guessed.intersection(loops))):
            _shard(program, move, has_own_collate)
    for loop in guessed:
        _end_graph(program, loop)


def _is_batch(program: GpuProgram, move: cst.Call, loops: set[cst.For]) -> bool:
    """Guess whether this moves a batch. A wrong guess is harmless, because sharding changes no value."""
    value = receiver(move)
    start = root(value)
    if not isinstance(start, cst.Name) or start.value == program.acc or program.is_model(value):
        return False
    if program.kinds(value) & Kind.BATCH:
        return True
    bound = {name.value for loop in loops for name in find(loop.target, cst.Name)}
    function = program.enclosing(move, cst.FunctionDef)
    makes_batches = function is not None and name_matches(function.name, r"^(get|next|sample|make)_?batch$")
    return start.value in bound or makes_batches


def _is_data(program: GpuProgram, node: Node, depth: int = 0) -> bool:
    """Whether these rows come from an array or a list, so that `shard` cannot lose their gradient."""
    if isinstance(node, cst.Name) and depth == 0:
        rows = [elements(value) if type(value) is cst.Tuple else [value] for value in program.values_of(node)]
        return any(all(_is_data(program, part, 1) for part in row) for row in rows)
    if isinstance(node, cst.Subscript):
        values = program.values_of(node.value) if isinstance(node.value, cst.Name) else []
        return bool(values) and not any(program.kinds(getattr(v, "func", v)) & Kind.MODEL for v in values)
    is_made = re.fullmatch(r"torch\.(from_numpy|tensor|as_tensor|\w*Tensor)", program.callee(node))
    return isinstance(node, cst.Call) and bool(is_made) and not argument(node, None, "requires_grad")


def _shard(program: GpuProgram, move: cst.Call, has_own_collate: bool) -> None:
    # `shard` does not move objects of unknown types, so the `.to` call stays unless this is a tensor.
    value = receiver(move)
    is_all = program.kinds(value) is Kind.BATCH and program.is_plain_move(move) and not has_own_collate
    program.edit.replace(move if is_all else value, f"{program.acc}.shard(", value, ")")


def _end_graph(program: GpuProgram, loop: cst.For) -> None:
    """Add `acc.sync()` to a loop with no step and no prepared loader, so that its graph does not grow."""
    calls = find(loop.body, cst.Call)
    # A generator that wraps a loader may move the batches in a helper function.
    is_wrapper = find(loop.body, cst.Yield) and "device" in words(loop.body)
    shards = is_wrapper or any(program.is_acc(call, "shard") for call in calls)
    ends = any(program.is_acc(call, "sync") for call in calls)
    steps = any(program.is_acc(getattr(inner, "value", None), "step") for inner in statements(loop.body))
    if shards and not (ends or steps):
        program.edit.insert(statements(loop.body)[0], f"{program.acc}.sync()")


def loop_sources(program: GpuProgram, iterable: Node | None, target: Node) -> list[tuple[Node, Node]]:
    """What a loop really iterates over, each with the part of its target that receives the items."""
    parts = elements(target)
    if iterable is None:
        return []
    if inner := wrapped_iterable(iterable) or _progress_bar(program, iterable):
        return loop_sources(program, inner, target)
    if isinstance(iterable, cst.Call) and is_name(iterable.func, "enumerate") and len(parts) == 2:
        return loop_sources(program, argument(iterable, 0), parts[1])
    if isinstance(iterable, cst.Call) and is_name(iterable.func, "zip") and len(parts) == len(iterable.args):
        pairs = zip(iterable.args, parts, strict=True)
        return [found for given, part in pairs for found in loop_sources(program, given.value, part)]
    return [(iterable, target)]


def _progress_bar(program: GpuProgram, name: Node) -> Node | None:
    """Return the call in `bar = tqdm(loader)` or `with tqdm(loader) as bar`, before `for batch in bar`."""
    statement = program.statement(name)
    if not isinstance(name, cst.Name) or not isinstance(statement, cst.For):
        return None
    made = [
        getattr(earlier, "value", None)
        for earlier in program.siblings(statement, -1)
        if is_name(only_target(earlier), name.value)
    ]
    for outer in program.ancestors(statement):
        items = outer.items if isinstance(outer, cst.With) else ()
        made += [item.item for item in items if item.asname and is_name(item.asname.name, name.value)]
    call = made[0] if made else None
    is_bar = isinstance(call, cst.Call) and (wrapped_iterable(call) or label(call.func) == "enumerate")
    return call if is_bar else None


def _names(target: Node) -> list[cst.Name] | None:
    """The names that a target binds; None if it stores into something else."""
    plain = (cst.Name, cst.Tuple, cst.List, cst.Element, cst.StarredElement)
    return find(target, cst.Name) if all(isinstance(node, plain) for node in walk(target)) else None


def _is_gpu_branch(choice: cst.If) -> bool:
    """Whether this is like `if use_gpu: x = x.to(device)`, whose `else` runs only on the CPU."""
    return not isinstance(choice.orelse, cst.If) and bool(
        re.search("(?i)cuda|gpu|device", words(choice.test))
    )


class _BatchUse:
    """Follows a loop's batch through its body, until each part of it has been moved."""

    def __init__(self, program: GpuProgram) -> None:
        self._program = program
        self._leaks: dict[Variable, bool] = {}

    def is_only_moved(self, loop: cst.For, target: Node) -> bool:
        """Whether the batch could arrive on the device already without changing what the loop does."""
        program = self._program
        self._on_host = {program.variable(name) for name in _names(target) or ()}
        self._is_moved = False
        if not self._on_host or not self._check(loop.body):
            return False
        return self._is_moved and not any(map(self._is_read_after_loops, self._on_host))

    def _check(self, block: Node) -> bool:
        program = self._program
        for statement in statements(block):
            self._derived: set[Variable] = set()
            if isinstance(statement, cst.With) or (
                isinstance(statement, cst.If) and _is_gpu_branch(statement)
            ):
                inner = branches(statement) if isinstance(statement, cst.If) else [statement.body]
                before, first = set(self._on_host), self._check(inner[0])
                after, self._on_host = self._on_host, before
                if not (first and all(map(self._check, inner[1:]))):
                    return False
                self._on_host = after
                continue
            # The names are visited twice, because a comprehension uses its variable before it binds it.
            for name in find(statement, cst.Name) * 2:
                is_batch = program.is_read(name) and program.variable(name) in self._on_host
                if is_batch and not self._is_harmless(name):
                    return False
            rebound = {program.variable(name) for name in _names(only_target(statement) or statement) or ()}
            self._on_host -= rebound - self._derived
        return True

    def _is_harmless(self, node: Node) -> bool:
        program = self._program
        parent, call = program.parents[node], program.method_on(node)
        if program.is_move(call):
            self._is_moved = True
            return not program.is_up_to_callers(node)
        if call and (method(call) in RESHAPES or method(call) in _PARTS):
            return self._is_harmless(call)
        if attribute := program.attribute_of(node):
            return label(attribute) in _SAME_ANYWHERE or (
                label(attribute) in _PARTS and self._is_harmless(attribute)
            )
        if isinstance(parent, cst.Subscript):
            return not program.is_read(parent) or self._is_harmless(parent)
        if isinstance(parent, cst.Element):
            return self._is_harmless(program.parents[parent])
        if taker := program.passed_to(node):
            if label(taker.func) in ("Variable", "tuple", "list"):
                return self._is_harmless(taker)
            return is_name(taker.func, "len", "isinstance") or program.kinds(taker.func) is Kind.MODEL
        target = parent.target if isinstance(parent, cst.For | cst.CompFor) else only_target(parent)
        names = _names(target) if target else None
        self._derived |= {program.variable(name) for name in names or ()}
        self._on_host |= self._derived
        return names is not None or isinstance(program.statement(node), cst.Del)

    def _is_read_after_loops(self, variable: Variable) -> bool:
        if variable not in self._leaks:
            program = self._program
            self._leaks[variable] = any(
                not program.enclosing(read, cst.For, *COMPREHENSIONS) for read in variable.reads
            )
        return self._leaks[variable]
