"""Keep transformers from downloading kernels in the middle of a run."""

from __future__ import annotations

from typing import Any

from torch import nn


def drop_hub_kernels(model: nn.Module) -> None:
    """Turn off the Hub kernels that `from_pretrained` enables by default. Call this before the model moves.

    Every change between `train()` and `eval()` looks them up again for the model's device. On a GPU that
    needs the internet, and on a TPU it raises. See `PreTrainedModel.train` in
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        if vars(module).get("_use_kernels"):
            if module.device.type not in ("xla", "tpu"):
                module.set_use_kernels(False)
            module._use_kernels = False
