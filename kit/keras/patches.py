"""Give an attribute of one of Keras's objects, modules or classes another value for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For an object or a module. Keras's tracking of attributes does not see it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def reroute(kind: type, name: str, through: Callable[..., Any]) -> ExitStack:
    """Calls of the method become `through(method, self, ...)`, until the result is closed or left."""
    method, undo = getattr(kind, name), ExitStack()
    if name in vars(kind):
        undo.callback(setattr, kind, name, method)
    else:
        undo.callback(delattr, kind, name)

    @wraps(method)
    def rerouted(*arguments: Any, **options: Any) -> Any:
        return through(method, *arguments, **options)

    setattr(kind, name, rerouted)
    return undo
