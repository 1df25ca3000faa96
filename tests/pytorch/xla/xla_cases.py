"""What only XLA does, on eight cores."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

from kit.errors import KitError
from kit.pytorch import Accelerator, launch, launch_per_core
from kit.pytorch.nested import to_cpu
from tests.pytorch.any_device_cases import found, profile
from tests.pytorch.problem import BATCH, difference, make_data, make_model, make_optimizer, take_step


def counters():
    from kit.pytorch.xla import backend as xla

    return xla.counters()


def case_every_tensor_is_split_over_eight_cores():
    import torch_xla

    acc = Accelerator()
    assert (acc.device_count, acc.precision, acc.accelerated) == (8, "fp32", False)
    assert str(acc) == "Device: xla (XLA on the CPU), 8 cores, fp32"
    for tensor in next(iter(acc.batches(make_data(), BATCH))):
        assert "devices=[8" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def case_a_run_compiles_three_times_and_a_step_is_one_execution():
    acc, (images, labels) = Accelerator(), make_data(3 * 17 + 5)
    images = (images * 50).to(torch.uint8)
    model = make_model(lambda _: torch.nn.Dropout(0.1))
    model, optimizer = acc.prepare(model, torch.optim.RMSprop(model.parameters()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    acc.wait()
    start = counters()
    for epoch in range(3):
        before = counters()
        for x, y in acc.batches((images, labels), 17, shuffle=True):
            take_step(acc, model, optimizer, x, y, clip_norm=1.0)
            schedule.step()
        acc.wait()
        after = counters()
        # The label check is read after the first step, and at the end of each epoch.
        assert (after.executions - before.executions, after.waits - before.waits) == (4, 1 if epoch else 2)
        acc.predict(model, images[: 30 + epoch], 17)
        assert epoch == 0 or counters().compiles == before.compiles
    assert counters().compiles - start.compiles <= 3


def case_a_running_total_compiles_nothing_after_the_first_epoch():
    acc, model = Accelerator(), make_model()
    model, optimizer = acc.prepare(model, make_optimizer(model))
    compiles = []
    for _ in range(3):
        total = torch.zeros((), device=acc.device)
        for x, y in acc.batches(make_data(), BATCH):
            total += take_step(acc, model, optimizer, x, y).detach()
        assert total.item() > 0
        compiles.append(counters().compiles)
    assert compiles[0] == compiles[2]


def case_reading_gathered_rows_compiles_once():
    acc, compiles = Accelerator(), []
    for x in acc.batches(torch.arange(48), 16):
        assert acc.gather(x > 20).cpu().tolist() == [n > 20 for n in acc.gather(x).cpu().tolist()]
        compiles.append(counters().compiles)
    assert compiles[0] == compiles[2]


def case_many_values_reach_the_cpu_in_one_wait():
    acc = Accelerator()
    values = [torch.tensor(float(n), device=acc.device) + 2 for n in range(5)]
    acc.wait()
    before = counters().waits
    assert [value.item() for value in to_cpu(values)] == [2, 3, 4, 5, 6]
    assert counters().waits == before + 1


def case_syncing_or_a_second_accelerator_does_not_change_dropout():
    def masks(between):
        acc = Accelerator()
        first = F.dropout(torch.ones(64, device=acc.device))
        between(acc)
        return to_cpu([first, F.dropout(torch.ones(64, device=acc.device))])

    expected = masks(lambda acc: None)
    assert not torch.equal(*expected)
    for between in (Accelerator.sync, Accelerator.state_dict, lambda acc: Accelerator(seed=None)):
        torch.testing.assert_close(masks(between), expected)


def case_reading_results_does_not_import_jax():
    Accelerator().predict(make_model(), make_data()[0], BATCH)
    assert "jax" not in sys.modules


def case_a_checkpoint_of_a_fused_optimizer_resumes_without_waits():
    data, on_cpu, acc = make_data(BATCH), make_model(), Accelerator()
    fused = torch.optim.Adam(on_cpu.parameters(), fused=True)
    take_step(Accelerator("cpu", "fp32"), on_cpu, fused, *data)
    model = acc.prepare(copy.deepcopy(on_cpu))
    optimizer = acc.prepare(torch.optim.Adam(model.parameters()))
    optimizer.load_state_dict(copy.deepcopy(fused.state_dict()))
    for _ in range(2):
        before = counters().waits
        take_step(acc, model, optimizer, *acc.shard(data))
        take_step(Accelerator("cpu", "fp32"), on_cpu, fused, *data)
    assert counters().waits == before
    assert difference(model, on_cpu) < 1e-5


def case_an_optimizer_that_cannot_be_mended_is_an_error():
    acc, model = Accelerator(), make_model()
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    acc.prepare(model.to(acc.device), optimizer)
    x, y = acc.shard(make_data(BATCH))
    acc.backward(F.cross_entropy(model(x), y))
    with pytest.raises(KitError, match="would never change"):
        acc.step(optimizer)


def case_profile_finds_a_fallback():
    def unique(loss):
        return torch.unique(loss.detach())

    report = profile(unique)
    assert found(report) == [("fallback", "return torch.unique(loss.detach())")]
    assert "aten::_unique2" in str(report)


def case_profile_lists_the_steps_that_compiled():
    assert profile(lengths=(30, 30, 30, 31, 30)).compiled_steps == [1, 2, 4]


def case_a_loop_that_keeps_compiling_gets_one_warning():
    acc = Accelerator()
    model = acc.prepare(torch.nn.Linear(1, 1))
    optimizer = make_optimizer(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(2, 14):
            acc.backward(model(acc.shard(torch.ones(8, length, 1))).mean())
            acc.step(optimizer)
    assert [(w.filename, "acc.profile()" in str(w.message)) for w in caught] == [(__file__, True)]


def case_scatters_take_rows_that_the_cores_do_not_divide():
    def gradient(table, tokens):
        rows = torch.nn.functional.embedding(tokens[:, 0], table) + table[tokens[:, 1]]
        rows = rows + table.index_select(0, tokens[:, 0])
        picked = rows.gather(1, tokens)[:, 0] + rows[torch.arange(13, device=table.device), tokens[:, 0]]
        marks = torch.nn.functional.one_hot(tokens[:, 0], 7) + torch.zeros_like(rows).scatter_(1, tokens, 0.5)
        (picked.square().sum() + (marks * rows).sum()).backward()
        return table.grad.cpu()

    acc, table, tokens = Accelerator(), torch.randn(7, 7), torch.randint(7, (13, 2))
    found = gradient(table.to(acc.device).requires_grad_(), acc.shard(tokens))
    torch.testing.assert_close(found, gradient(table.requires_grad_(), tokens))


def case_launch_uses_all_cores_in_this_process():
    assert launch(lambda acc: (acc.device_count, acc.process_count), processes=2) == (8, 1)


def case_launch_per_core_calls_directly_without_several_chips():
    calls = []
    launch_per_core(lambda *args: calls.append(args), ("flags",))
    assert calls == [(0, "flags")]


def case_a_host_that_runs_far_ahead_does_not_block_the_cpus_cores():
    acc = Accelerator()
    x, total = acc.shard(torch.ones(8, 300, 300)), torch.zeros((), device=acc.device)
    step = acc.compile(lambda x: total.add_((x @ x).mean() / 300))
    for _ in range(300):
        step(x)
    assert total.item() == pytest.approx(300)


def case_torch_compile_works_beside_the_label_check():
    acc, embedding = Accelerator(), torch.nn.Embedding(5, 5)
    tokens = torch.arange(8) % 5
    expected = torch.nn.functional.cross_entropy(embedding(tokens), tokens).item()
    acc.prepare(embedding)
    loss = torch.compile(lambda x: torch.nn.functional.cross_entropy(embedding(x), x), backend="openxla")
    assert loss(acc.shard(tokens)).item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(IndexError, match="received the index 5"):
        acc.predict(embedding, tokens + 1)


def case_no_python_runs_while_torch_xla_holds_the_lock_for_the_seed():
    programs, files = Accelerator()._strategy.programs, []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    try:
        programs.seed_tensor(5)
    finally:
        sys.setprofile(None)
    assert not [file for file in files if file.endswith("patches.py")]
