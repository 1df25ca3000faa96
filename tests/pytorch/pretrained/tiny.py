"""Hugging Face models with random weights, small enough to compile in seconds."""

import importlib

import torch

WORDS = 41
library = importlib.import_module


def gpt():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": WORDS, "n_positions": 64}
    plain = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "initializer_range": 0.5}
    ids = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    hub = library("transformers")
    return hub.GPT2LMHeadModel(hub.GPT2Config(**sizes, **plain, **ids))


def bert():
    torch.manual_seed(0)
    sizes = {"n_layers": 1, "dim": 8, "hidden_dim": 8, "n_heads": 1, "vocab_size": WORDS}
    hub = library("transformers")
    return hub.DistilBertForSequenceClassification(hub.DistilBertConfig(**sizes, initializer_range=0.5))


def t5():
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "d_model": 8, "d_kv": 8, "d_ff": 8, "num_heads": 1, "vocab_size": WORDS}
    hub = library("transformers")
    return hub.T5ForConditionalGeneration(hub.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None))


def tokenizer(**options):
    parts = library("tokenizers")
    words = parts.Tokenizer(
        parts.models.WordLevel({"[PAD]": 0, **{f"w{n}": n for n in range(1, WORDS)}}, "w1")
    )
    words.pre_tokenizer = parts.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", model_input_names=names, **options
    )
