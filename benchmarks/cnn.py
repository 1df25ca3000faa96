"""The classic CNN with the Accelerator's precision and channels-last, against plain float32 PyTorch."""

from __future__ import annotations

import torch

import kit
from benchmarks.timing import interleave, print_ratio
from benchmarks.torch_recipes import accuracy, classic_cnn, kit_epoch, plain_classic_cnn, plain_epoch, slices
from kit.pytorch import Accelerator

BATCH, ROUNDS = 128, 7


def main() -> None:
    data, plain = kit.data.load("mnist", sample=True), Accelerator(precision="fp32")
    floats = torch.tensor(data.x_train).reshape(-1, 1, 28, 28) / 255
    targets = torch.tensor(data.y_train).long()
    model, optimizer = plain_classic_cnn(plain.device)
    acc = Accelerator(channels_last=True)
    ours, our_optimizer = acc.prepare(*classic_cnn())
    batches = acc.batches((data.x_train, data.y_train), BATCH, shuffle=True)
    contenders = {
        "plain": lambda: plain_epoch(model, optimizer, slices(floats, targets, BATCH), plain),
        "kit": lambda: kit_epoch(acc, ours, our_optimizer, batches),
    }
    seconds = interleave(contenders, ROUNDS)
    # At the full learning rate the accuracy varies between epochs, so both runs end at a lower rate.
    for each, train in zip((optimizer, our_optimizer), contenders.values(), strict=True):
        each.param_groups[0]["lr"] /= 10
        train()
    scores = [accuracy(plain, trained, data.x_test, data.y_test) for trained in (ours, model)]
    detail = f"accuracy on the sample {scores[0]:.1%} against {scores[1]:.1%}"
    print_ratio(
        f"Examples per second against float32 PyTorch. {acc}", seconds["plain"], seconds["kit"], detail
    )


if __name__ == "__main__":
    main()
