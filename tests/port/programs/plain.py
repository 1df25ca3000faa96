"""A device in a variable, an optimizer built before the move, a preview on the host, and a checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(3)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
data = TensorDataset(torch.randn(37, 6), torch.randint(3, (37,)))
loader = DataLoader(data, batch_size=16, shuffle=True)
preview = next(iter(loader))[0].numpy()

model = nn.Sequential(
    nn.Linear(6, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Tanh(), nn.Linear(8, 3)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
model.to(device)
for _ in range(2):
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    scheduler.step()

torch.save(model.state_dict(), "model.pt")
model.load_state_dict(torch.load("model.pt", map_location=device))
model.eval()
labels, guesses = [], []
with torch.inference_mode():
    for x, y in loader:
        labels.extend(y.numpy())
        guesses.append(model(x.to(device)).cpu())
result = {**torch.load("model.pt"), "guesses": torch.cat(guesses), "labels": torch.tensor(labels)}
