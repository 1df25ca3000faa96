"""The base class of iterators."""

from __future__ import annotations

from typing import Any, TypeVar

Self = TypeVar("Self", bound="Iterator")


class Iterator:
    """Yields lists of examples. A subclass writes `__next__` and provides `epoch`, `epoch_detail`,
    `previous_epoch_detail` and `is_new_epoch`; to be resumed it also needs the two state methods.
    """

    def __iter__(self: Self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __next__.")

    def next(self) -> Any:
        return self.__next__()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finalize()

    def finalize(self) -> None:
        """Release threads, processes and files."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""
