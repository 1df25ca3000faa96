"""How `acc.fit` gets from a batch to the model's outputs, the targets and the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from kit.pytorch.batching.calling import Caller, label_name, labels_of, loss_of
from kit.pytorch.nested import fields_of, map_tensors


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _as_classes(target: torch.Tensor) -> torch.Tensor:
    """Masks are stored as uint8, but `cross_entropy` needs int64."""
    return target.long() if target.dtype is torch.uint8 else target


def _as_tuple(value: Any) -> Any:
    """A DataLoader collates a tuple into a list."""
    return tuple(value) if type(value) is list else value


def require_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"The loss must return a scalar tensor, such as a mean, but it returned {found}.")
    return loss


class Task(NamedTuple):
    """A tuple, so that `acc.compile` watches the model and the functions in it for changes."""

    model: nn.Module
    loss: Callable[..., Any] | None
    augment: Callable[..., Any] | None
    call_model: Caller
    call_augment: Caller | None

    @classmethod
    def of(
        cls, model: nn.Module, loss: Callable[..., Any] | None, augment: Callable[..., Any] | None
    ) -> Task:
        return cls(model, loss, augment, Caller(model), None if augment is None else Caller(augment))

    def augmented(self, batch: Any) -> Any:
        if self.call_augment is None:
            return batch
        result = self.call_augment(batch := _as_tuple(batch))
        if result is None or (isinstance(result, torch.Tensor) and not isinstance(batch, torch.Tensor)):
            raise TypeError(
                "`augment` must return the whole batch, with its targets, as in "
                "`lambda x, y: (x.flip(-1), y)`."
            )
        return result

    def outputs_and_targets(self, batch: Any) -> tuple[Any, Any]:
        """Call the model without the targets. Outputs in half precision become float32."""
        if isinstance(batch, torch.Tensor):
            outputs, targets = self.model(batch), batch
        elif isinstance(batch, tuple | list):
            inputs = _as_tuple(batch[0]) if len(batch) < 3 else tuple(batch[:-1])
            outputs, targets = self.call_model(inputs), batch[-1]
        else:
            fields = dict(fields_of(batch) or {})
            if (name := label_name(fields)) is None:
                raise TypeError(
                    f'The batch has the fields {list(fields)}, and none of them is called "labels". Give the '
                    "targets that name, or pass pairs of inputs and targets."
                )
            targets = fields.pop(name)
            args, keywords = self.call_model.inputs(fields, False)
            outputs = self.model(*args, **keywords)
        if type(outputs).__module__.startswith("transformers."):
            outputs = getattr(outputs, "logits", outputs)
        return map_tensors(_widened, outputs), map_tensors(_as_classes, targets)

    def own_loss(self, batch: Any) -> tuple[torch.Tensor, Any]:
        """Call the model with the whole batch, and return its loss and its whole output."""
        advice = "Pass a loss function, such as `loss=F.cross_entropy`, or make the model return its loss."
        try:
            output = self.call_model(batch := _as_tuple(batch))
        except (TypeError, AttributeError) as error:
            if not isinstance(batch, tuple):
                raise
            raise TypeError(f"The model failed on a batch with its targets ({error}). {advice}") from error
        if not isinstance(loss := loss_of(output), torch.Tensor) or loss.ndim:
            raise TypeError(f"The model returned neither a scalar nor a scalar field `loss`. {advice}")
        return _widened(loss), output

    def outputs_beside(self, output: Any, batch: Any) -> tuple[Any, Any]:
        """Return the outputs and the targets for the metrics, after `own_loss` has returned `output`."""
        logits = (fields_of(output) or {}).get("logits")
        if logits is None or (targets := labels_of(batch)) is None:
            return self.outputs_and_targets(batch)
        return _widened(logits), targets
