"""Ordinary PyTorch and Hugging Face code against the plain CPU. Each case takes an Accelerator."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kit.errors import KitError
from kit.pytorch import bucketed
from kit.pytorch.nested import to_cpu
from kit.trainer import iterators, training
from tests.pytorch.pretrained.tiny import WORDS, bert, gpt, library, t5, tokenizer
from tests.pytorch.sharding_cases import shared_folder

ROWS = torch.randn(8, 3, 4, generator=torch.Generator().manual_seed(0))


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)


def assert_trains_as_on_the_cpu(acc, model, loss_of, batch, steps=1, replays=False, **options):
    plain = copy.deepcopy(model)
    optimizer = sgd(plain)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(plain, batch).backward()
        optimizer.step()
    model, optimizer = acc.prepare(model, sgd(model), **options)

    @acc.compile
    def step(batch):
        optimizer.zero_grad()
        acc.backward(loss_of(model, batch))
        acc.step(optimizer)

    for _ in range(steps):
        step(acc.shard(batch))
    assert not replays or acc.device.type != "xla" or step._replays, step.why_not
    torch.testing.assert_close(to_cpu(model.state_dict()), plain.state_dict(), atol=1e-5, rtol=0)
    return plain


def case_a_gru_and_a_frozen_batch_norm_train(acc):
    model = nn.ModuleList([nn.GRU(4, 3, batch_first=True), nn.BatchNorm1d(3).eval()])
    model[1].running_mean += 0.5
    assert_trains_as_on_the_cpu(acc, model, lambda m, x: m[1](m[0](x)[0]).square().mean(), ROWS)


def case_packing_on_the_device_works_or_names_the_way_round(acc):
    model = acc.prepare(nn.LSTM(4, 3, batch_first=True))
    packed = nn.utils.rnn.pack_padded_sequence(ROWS.to(acc.device), [3, 1] * 4, True, False)
    if acc.device.type == "xla":
        with pytest.raises(KitError, match="Give the layer the padded batch"):
            model(packed)
    else:
        assert len(model(packed)[0].data) == 16


def case_inference_mode_evaluates(acc):
    model = nn.Linear(4, 2)
    expected, model = model(ROWS)[0].detach(), acc.prepare(model)
    scores = torch.inference_mode()(lambda: model(ROWS.to(acc.device))[0])()
    assert torch.is_grad_enabled()
    assert not scores.requires_grad
    torch.testing.assert_close(scores.cpu(), expected)


def case_lbfgs_takes_its_closure_in_a_loop_and_in_the_trainer(acc):
    x, y = ROWS[:7, 0], ROWS[:7, 1, :1]
    models = [nn.Linear(4, 1, bias=False)] * 3
    plain, looped, trained = (copy.deepcopy(model) for model in models)
    optimizers = [torch.optim.LBFGS(each.parameters(), max_iter=2) for each in (plain, looped, trained)]

    def closure(model, batch, backward):
        model.zero_grad()
        backward(loss := F.mse_loss(model(batch[0]), batch[1]))
        return loss

    optimizers[0].step(lambda: closure(plain, (x, y), torch.Tensor.backward))
    acc.prepare(looped, optimizers[1])
    batch = acc.shard((x, y))
    closure(looped, batch, acc.backward)
    with pytest.raises(TypeError, match="closure="):
        acc.step(optimizers[1])
    acc.step(optimizers[1], closure=lambda: closure(looped, batch, acc.backward))
    source = iterators.SerialIterator(list(zip(x, y, strict=True)), 7)
    updater = training.StandardUpdater(
        source, optimizers[2], trained, device=acc, loss_func=lambda x, y: F.mse_loss(trained(x), y)
    )
    updater.update()
    for model in (looped, trained):
        torch.testing.assert_close(model.weight.cpu(), plain.weight, atol=1e-5, rtol=0)


def case_checkpointing_repeats_the_dropout_masks_also_in_a_replay(acc):
    def train(reentrant):
        acc.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh()) for _ in range(3))
        model = nn.ModuleList(blocks)
        model, optimizer = acc.prepare(model, sgd(model))

        @acc.compile
        def step(x):
            optimizer.zero_grad()
            x = model[0](x)
            for block in (model[1], model[2], model[1]):
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            acc.backward(x.square().mean())
            acc.step(optimizer)

        for _ in range(6):
            step(acc.shard(ROWS))
        assert acc.device.type != "xla" or step._replays > 1, step.why_not
        return to_cpu(model.state_dict())

    expected = train(None)
    for reentrant in (False, True):
        torch.testing.assert_close(train(reentrant), expected, atol=1e-6, rtol=0)


def case_half_precision_weights_learn_from_small_updates(acc):
    for dtype in (torch.float16, torch.bfloat16):
        model = nn.Linear(4, 1, bias=False).to(dtype)
        nn.init.ones_(model.weight)
        model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters(), 1e-4))
        acc.backward(model(acc.shard(torch.full((8, 4), 1e-4, dtype=dtype))).mean())
        acc.step(optimizer)
        torch.testing.assert_close(model.weight.cpu(), torch.full((1, 4), 1 - 1e-4), atol=1e-6, rtol=0)
    frozen = nn.Linear(4, 1).bfloat16().requires_grad_(False)
    assert acc.predict(acc.prepare(frozen), ROWS[:, 0], 8).shape == (8, 1)
    assert frozen.weight.dtype is torch.bfloat16


def case_a_sharded_language_model_replays_with_checkpointing_and_saves(acc):
    model, tokens = gpt(), torch.randint(1, WORDS, (8, 6))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": True})
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    options = {"steps": 5, "replays": True, "shard_weights": True}
    plain = assert_trains_as_on_the_cpu(acc, model, lambda m, batch: m(**batch).loss, batch, **options)
    safetensors = library("safetensors.torch")
    with shared_folder(acc) as folder:
        model.save_pretrained(folder)
        opened = type(model).from_pretrained(folder)
        assert "lm_head.weight" not in safetensors.load_file(folder / "model.safetensors")
        if acc.process_count == 1:
            safetensors.save_model(model, folder / "plain.safetensors")
            safetensors.load_model(opened, folder / "plain.safetensors")
    torch.testing.assert_close(opened.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


def case_lora_on_half_weights_trains_on_a_table_of_texts_in_the_trainer(acc):
    peft, words, draw = library("peft"), tokenizer(), random.Random(0)
    texts = [" ".join(f"w{draw.randrange(2, WORDS)}" for _ in range(draw.randint(1, 16))) for _ in range(40)]
    table = library("datasets").Dataset.from_dict({**words(texts), "label": [0, 1] * 20})
    with pytest.raises(ValueError, match="bucketed"):
        list(acc.batches(table, 8))
    collate = bucketed(library("transformers").DataCollatorWithPadding(words), (16,))
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"])
    with shared_folder(acc) as saved:
        acc.broadcast(bert().bfloat16().save_pretrained(saved))
        loaded = library("transformers").AutoModelForSequenceClassification.from_pretrained(saved)
    assert loaded.dtype is torch.bfloat16
    model = peft.get_peft_model(loaded, settings)
    source = iterators.SerialIterator(table, 8)
    updater = training.StandardUpdater(source, sgd(model), model, collate, acc, compile=True)
    with shared_folder(acc) as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        training.Trainer(updater, (7, "iteration"), folder).run()
        model.save_pretrained(folder / "adapter")
        opened = peft.PeftModel.from_pretrained(bert().bfloat16().float(), folder / "adapter").eval()
    assert all(each.any() for name, each in opened.named_parameters() if "lora_B" in name)
    scores = acc.predict(model, acc.batches(table, 8, collate_fn=collate)).logits
    unpadded = [opened(torch.tensor([row["input_ids"]])).logits for row in table]
    torch.testing.assert_close(scores, torch.cat(unpadded).detach(), atol=1e-5, rtol=0)


def case_an_epoch_of_texts_of_every_length_compiles_six_times_at_most(acc):
    model, draw = bert(), random.Random(1)
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    lengths = [length for longest in (20, 90, 50, 128, 400, 200, 70, 10) for length in (3, longest)] + [9]
    examples = [{"input_ids": draw.choices(range(1, WORDS), k=n), "label": n % 2} for n in lengths]
    collate = bucketed(library("transformers").DataCollatorWithPadding(tokenizer()))
    acc.wait()
    before = acc._strategy.backend.compiles()
    for batch in acc.batches(examples, 2, collate_fn=collate):
        acc.backward(model(**batch).loss)
        acc.step(optimizer)
        optimizer.zero_grad()
    assert acc._strategy.backend.compiles() - before <= 6


def case_a_timm_model_trains_with_checkpointing_and_frozen_statistics(acc):
    torch.manual_seed(0)
    model = library("timm").create_model("test_resnet", num_classes=3, channels=(8, 8, 8, 8))
    model.set_grad_checkpointing()
    batch = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 0])
    assert_trains_as_on_the_cpu(
        acc, model.eval(), lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]), batch
    )


def case_generation_equals_the_cpus_and_compiles_nothing_for_more_tokens(acc):
    prompts = {"input_ids": torch.tensor([[0, 0, 5, 9], [3, 4, 7, 8]])}
    prompts["attention_mask"] = (prompts["input_ids"] > 0).long()
    for model, options in ((gpt(), {"no_repeat_ngram_size": 2}), (t5(), {"no_repeat_ngram_size": 1})):
        plain, compiles = copy.deepcopy(model).eval(), []
        for count in (3, 12):
            tokens = acc.generate(model, prompts, count, **options)
            assert tokens.tolist() == plain.generate(**prompts, max_new_tokens=count, **options).tolist()
            compiles.append(acc._strategy.backend.compiles())
        assert len(set(tokens[0].tolist())) > 4
        assert compiles[0] == compiles[1], (type(model), compiles)
    one = {name: part[:1] for name, part in prompts.items()}
    expected = gpt().eval().generate(**one, max_new_tokens=8, num_beams=2)
    assert acc.generate(gpt(), one, 8, num_beams=2).tolist() == expected.tolist()
    if acc.device.type == "xla":
        model = t5()
        model.config.max_position_embeddings = 8
        with pytest.raises(ValueError, match="9 tokens, but the model takes at most 8"):
            acc.generate(model, torch.ones(1, 9, dtype=torch.long), 2)
