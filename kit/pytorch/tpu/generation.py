"""Implement `acc.generate` on a TPU. The model runs at fixed shapes, and tokens are chosen on the host."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from kit.pytorch.nested import to_cpu
from kit.pytorch.strategy import Strategy

_LEAST_LENGTH = 32


def _bucket(length: int) -> int:
    return max(_LEAST_LENGTH, 1 << (length - 1).bit_length())


def _last_scores(model: Any, inputs: dict[str, Any], last: torch.Tensor) -> torch.Tensor:
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return model(**inputs, logits_to_keep=last).logits
    return model(**inputs).logits.index_select(1, last)


def _static_cache(model: Any, length: int) -> Any:
    """Return a StaticCache for the model, or None if the model cannot use one on a TPU.

    The cache must keep its length in a tensor. With a Python number, every token would compile a new program.
    """
    import transformers

    if model.config.is_encoder_decoder or not getattr(model, "_can_compile_fullgraph", False):
        return None
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    counts = (
        None if layer.is_sliding else getattr(layer, "cumulative_length", None) for layer in cache.layers
    )
    return cache if all(map(torch.is_tensor, counts)) else None


class _Scorer:
    """Replaces the model's `forward` during generation. Each call receives all the tokens so far."""

    def __init__(self, strategy: Strategy, model: Any, new_tokens: int) -> None:
        self._backend, self._place = strategy.backend, strategy.dispatcher.place
        self._model, self._new_tokens = model, new_tokens
        self._score = strategy.replayed(self._scores)
        self._length = 0
        self._cache: Any = None
        self._seen: torch.Tensor | None = None
        self._encoded: dict[str, Any] = {}

    def _scores(self, model: Any, inputs: dict[str, Any], last: torch.Tensor) -> torch.Tensor:
        return self._backend.replicate(_last_scores(model, inputs, last))

    def _run(
        self, score: Callable[..., Any], inputs: dict[str, Any], last: int, **fixed: Any
    ) -> torch.Tensor:
        position = torch.tensor([last]).to(self._backend.device)
        scores = score(self._model, {**self._place(inputs), **fixed}, position)
        self._backend.sync_if_traced()
        return scores.cpu().float()

    def __call__(self, **given: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        if self._model.config.is_encoder_decoder:
            return CausalLMOutputWithPast(logits=self._decode(given))
        tokens, mask = given["input_ids"], given.get("attention_mask")
        mask = torch.ones_like(tokens) if mask is None else mask
        if not self._length:
            self._prompt_padding = _bucket(tokens.shape[1]) - tokens.shape[1]
            self._length = _bucket(tokens.shape[1]) + _bucket(self._new_tokens)
            self._cache = _static_cache(self._model, self._length)
        score = self._from_scratch if self._cache is None else self._from_cache
        return CausalLMOutputWithPast(logits=score(tokens, mask))

    def _with_positions(self, inputs: dict[str, Any], positions: torch.Tensor) -> dict[str, Any]:
        takes_them = "position_ids" in inspect.signature(self._model.forward).parameters
        return {**inputs, "position_ids": positions} if takes_them else inputs

    def _from_scratch(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        length = min(self._length, getattr(self._model.config, "max_position_embeddings", self._length))
        padding = (0, max(0, length - tokens.shape[1]))
        inputs = {"input_ids": F.pad(tokens, padding), "attention_mask": F.pad(mask, padding)}
        positions = F.pad((mask.cumsum(1) - 1).clamp(min=0), padding)
        return self._run(
            self._score, self._with_positions(inputs, positions), tokens.shape[1] - 1, use_cache=False
        )

    def _from_cache(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens, mask = (F.pad(each, (self._prompt_padding, 0)) for each in (tokens, mask))
        seen, self._seen = self._seen, tokens
        if seen is not None and not torch.equal(seen, tokens[:, :-1]):
            self._follow_beams((tokens[:, None, :-1] == seen).all(-1).int().argmax(1))
        new = slice(None) if seen is None else slice(-1, None)
        inputs = {
            "input_ids": tokens[:, new],
            "attention_mask": F.pad(mask, (0, self._length - mask.shape[1])),
        }
        inputs = self._with_positions(inputs, (mask.cumsum(1) - 1).clamp(min=0)[:, new])
        # The name of the cache argument differs between models and versions of transformers.
        name = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        # The forward pass over the prompt creates the cache's tensors, so it cannot be replayed.
        score, last = (self._scores, tokens.shape[1] - 1) if seen is None else (self._score, 0)
        return self._run(score, inputs, last, use_cache=True, **{name: self._cache})

    def _follow_beams(self, parents: torch.Tensor) -> None:
        parents = parents.to(self._backend.device)
        for layer in self._cache.layers:
            for entries in (layer.keys, layer.values):
                entries.copy_(entries.index_select(0, parents))

    def _decode(self, given: dict[str, Any]) -> torch.Tensor:
        if not self._encoded:
            encoded = {
                "encoder_outputs": (given["encoder_outputs"][0],),
                "attention_mask": given["attention_mask"],
            }
            self._encoded = self._place(encoded)
            self._length = _bucket(given["decoder_input_ids"].shape[1] + self._new_tokens - 1)
        tokens = given["decoder_input_ids"]
        inputs = {"decoder_input_ids": F.pad(tokens, (0, self._length - tokens.shape[1]))}
        return self._run(self._score, inputs, tokens.shape[1] - 1, use_cache=False, **self._encoded)


def _on_host(model: Any, scorer: _Scorer) -> Any:
    """Return a shallow copy of the model that calls `scorer`, and for which `generate` works on the CPU."""
    forward = functools.wraps(type(model).forward)(lambda self, **given: scorer(**given))
    members = {"device": torch.device("cpu"), "__call__": forward, "__module__": type(model).__module__}
    twin = copy.copy(model)
    twin.__class__ = type(type(model).__name__, (type(model),), members)
    return twin


def _encode(strategy: Strategy, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    from transformers.modeling_outputs import BaseModelOutput

    tokens = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(tokens))
    length = _bucket(tokens.shape[1])
    length = min(length, getattr(model.config, "max_position_embeddings", length))
    if tokens.shape[1] > length:
        raise ValueError(
            f"The input has {tokens.shape[1]:,} tokens, but the model takes at most {length:,}. Call the "
            f"tokenizer with `truncation=True, max_length={length}`."
        )
    padding = (0, length - tokens.shape[1])
    padded = {"input_ids": F.pad(tokens, padding), "attention_mask": F.pad(mask, padding)}
    hidden = strategy.backend.replicate(model.get_encoder()(**strategy.dispatcher.place(padded))[0])
    strategy.backend.sync()
    encoded = BaseModelOutput(last_hidden_state=hidden.cpu())
    return {**inputs, "attention_mask": padded["attention_mask"], "encoder_outputs": encoded}


def is_supported(model: Any, inputs: dict[str, Any]) -> bool:
    learns_prompts = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return not learns_prompts and inputs.keys() - {"attention_mask"} == {"input_ids"}


def generate(
    strategy: Strategy, model: Any, inputs: dict[str, Any], new_tokens: int, options: dict[str, Any]
) -> Any:
    model, inputs = model.get_base_model() if hasattr(model, "get_base_model") else model, to_cpu(inputs)
    strategy.backend.sync()
    with torch.no_grad():
        inputs = _encode(strategy, model, inputs) if model.config.is_encoder_decoder else inputs
        twin = _on_host(model, _Scorer(strategy, model, new_tokens))
        options = {**options, "use_cache": False, "cache_implementation": None}
        return twin.generate(**inputs, max_new_tokens=new_tokens, **options)
