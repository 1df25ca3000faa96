"""No DataLoader, a device in a dict, a context kept in a variable, micro-batches, and accuracy called acc."""

from contextlib import nullcontext

import torch
from torch import cuda, nn

config = {"device": "cuda" if cuda.is_available() else "cpu", "micro_steps": 2}
device = config["device"]
context = torch.autocast(device_type="cuda") if "cuda" in device else nullcontext()
torch.manual_seed(4)
inputs = torch.randn(96, 4)
targets = (inputs.sum(1) > 0).long()


def get_batch(start):
    return inputs[start : start + 16].to(device), targets[start : start + 16].to(device)


def build():
    return nn.Linear(4, 2).to(device)


model = build()
if cuda.is_available():
    print(cuda.get_device_properties(0))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
for step in range(3):
    for micro_step in range(config["micro_steps"]):
        x, y = get_batch(32 * step + 16 * micro_step)
        with context:
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    acc = (model(x).argmax(1) == y).float().mean()

result = {**model.state_dict(), "accuracy": acc}
