"""The classic CNN on XLA, against a loop written by hand for torch_xla."""

from __future__ import annotations

import statistics

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.distributed.spmd as spmd

import kit
from benchmarks.timing import interleave, print_ratio
from benchmarks.torch_recipes import classic_cnn, kit_epoch, plain_classic_cnn, slices
from kit.pytorch import Accelerator
from kit.pytorch.xla.backend import counters

ROUNDS = 9


def main() -> None:
    acc, data = Accelerator("xla"), kit.data.load("mnist", sample=True)
    batch_size, steps = (1024, 4) if acc.accelerated else (128, 3)
    passes = 20 if acc.accelerated else 1
    images, labels = data.x_train[: steps * batch_size], data.y_train[: steps * batch_size]
    floats, targets = torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels).long()
    mesh = spmd.get_1d_mesh() if acc.device_count > 1 else None
    ours, our_optimizer = acc.prepare(*classic_cnn())
    model, optimizer = plain_classic_cnn(acc.device)

    def by_hand() -> None:
        for x, y in (batch for _ in range(passes) for batch in slices(floats, targets, batch_size)):
            x, y = x.to(acc.device), y.to(acc.device)
            if mesh:
                spmd.mark_sharding(x, mesh, (0, None, None, None))
                spmd.mark_sharding(y, mesh, (0,))
            optimizer.zero_grad()
            with torch.autocast("xla", torch.bfloat16, enabled=acc.precision == "bf16"):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            torch_xla.sync()
        acc.wait()

    def with_kit() -> None:
        batches = acc.batches((images, labels), batch_size, shuffle=True)
        kit_epoch(acc, ours, our_optimizer, (batch for _ in range(passes) for batch in batches))

    with_kit()
    warm = counters()
    with_kit()
    executions, waits = (
        (now - then) / (steps * passes) for now, then in zip(counters()[1:], warm[1:], strict=True)
    )
    acc.predict(ours, data.x_test[:200], batch_size)
    compiles = counters().compiles
    seconds = interleave({"hand": by_hand, "kit": with_kit}, ROUNDS)
    rate = len(images) * passes / statistics.median(seconds["kit"])
    detail = f"{rate:,.0f} examples/s; a step: {executions:g} execution, {waits:g} waits; {compiles} compiles"
    print_ratio(
        f"Examples per second against torch_xla by hand. {acc}", seconds["hand"], seconds["kit"], detail
    )


if __name__ == "__main__":
    main()
