"""`kit doctor --train`: train on every device that is here, and hold the result against the CPU."""

from __future__ import annotations

import copy
import platform
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import kit
from kit.pytorch import Accelerator, launch
from kit.runtime.packages import installed_version

# Prime sizes give uneven shares and a short last batch.
_ROWS, _BATCH, _EPOCHS, _LEARNING_RATE = 251, 61, 4, 0.1


def _problem() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Images in which one of four rows is brighter, and a small network to tell which."""
    torch.default_generator.manual_seed(0)
    labels = torch.randint(4, (_ROWS,))
    images = torch.randn(_ROWS, 1, 8, 8)
    images[torch.arange(_ROWS), 0, 2 * labels] += 2
    return (
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(256, 4)),
        images,
        labels,
    )


def _train(acc: Accelerator) -> tuple[str, float, nn.Module, torch.Tensor, dict[str, torch.Tensor]]:
    model, images, labels = _problem()
    model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), _LEARNING_RATE))
    for _ in range(_EPOCHS):
        for x, y in acc.batches((images, labels), _BATCH):
            optimizer.zero_grad()
            with acc.autocast():
                loss = F.cross_entropy(model(x), y)
            acc.backward(loss)
            acc.step(optimizer)
    scores = acc.predict(model, images, _BATCH)
    with tempfile.TemporaryDirectory() as folder:
        path = acc.broadcast(Path(folder) / "model.pth")
        acc.save(model.state_dict(), path)
        saved = torch.load(path) if acc.is_main else {}
    # An accelerator rounds the inputs of matrix products even in fp32.
    tolerance = 1e-4 if acc.precision == "fp32" and not acc.accelerated else 2e-2
    return repr(acc), tolerance, model, scores, saved


def _train_plainly() -> nn.Module:
    model, images, labels = _problem()
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)
    for _ in range(_EPOCHS):
        for x, y in zip(images.split(_BATCH), labels.split(_BATCH), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def _check(precision: str) -> bool:
    began = time.perf_counter()
    device, tolerance, model, scores, saved = launch(_train, precision=precision)
    print(f"{device} ({time.perf_counter() - began:.1f} s)")
    reference, (_, images, labels) = _train_plainly(), _problem()
    reloaded = copy.deepcopy(reference)
    reloaded.load_state_dict(saved)
    flatten = nn.utils.parameters_to_vector
    weights_differ = (flatten(model.parameters()) - flatten(reference.parameters())).abs().max().item()
    scores_differ = ((reloaded(images) - scores).abs().max() / scores.abs().max()).item()
    accuracy = (scores.argmax(1) == labels).float().mean().item()
    checks = {
        f"learns: accuracy {accuracy:.1%}, where chance is 25%": accuracy > 0.9,
        f"equals plain PyTorch on the CPU: weights differ by {weights_differ:.1e}": weights_differ
        < tolerance,
        f"saves, and reloads on the CPU: scores differ by {scores_differ:.1e}": scores_differ < tolerance,
    }
    for text, passed in checks.items():
        print(f"  {'ok    ' if passed else 'FAILED'} {text}", flush=True)
    return all(checks.values())


def main() -> int:
    installed = {name: installed_version(name) for name in ("torch", "torch_xla", "torch-tpu", "libtpu")}
    versions = {"kit": kit.__version__, "Python": platform.python_version(), **installed}
    print("Training check:", ", ".join(f"{name} {version}" for name, version in versions.items() if version))
    results = []
    for precision in ("fp32", "auto"):
        try:
            results.append(_check(precision))
        except Exception as error:
            print(f"  FAILED with precision {precision}\n{traceback.format_exc()}{kit.explain(error) or ''}")
            results.append(False)
    print(
        "All checks passed." if all(results) else "A check failed. Paste this whole report into a bug report."
    )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
