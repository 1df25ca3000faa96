"""A configuration class, AMP with accumulation and clipping, tied weights, and a loop inside a class."""

import torch
from torch import nn
from torch.cuda import amp
from torch.utils.data import DataLoader


class CFG:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    apex = True
    accumulation = 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 4)
        self.output = nn.Linear(4, 11, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens):
        return self.output(self.embedding(tokens).mean(1))


class Fitter:
    def __init__(self, model, device):
        self.device = device
        self.model = model.to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        self.scaler = amp.GradScaler(enabled=CFG.apex)

    def fit(self, loader):
        for step, batch in enumerate(loader):
            batch = {name: value.to(self.device) for name, value in batch.items()}
            with amp.autocast(enabled=CFG.apex):
                loss = nn.functional.cross_entropy(self.model(batch["tokens"]), batch["next"])
            self.scaler.scale(loss / CFG.accumulation).backward()
            if (step + 1) % CFG.accumulation == 0:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()


torch.manual_seed(1)
torch.cuda.manual_seed_all(1)
rows = [{"tokens": torch.randint(11, (5,)), "next": torch.randint(11, ())} for _ in range(64)]
fitter = Fitter(Tied(), CFG.device)
fitter.fit(DataLoader(rows, batch_size=16, pin_memory=True))
torch.cuda.empty_cache()
result = {**fitter.model.state_dict(), "tensors": torch.tensor(len(list(fitter.model.parameters())))}
