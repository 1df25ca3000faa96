"""torch_xla as it was written in 2021. It fails as it stands."""

import os

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

assert os.environ["COLAB_TPU_ADDR"]
os.environ["XLA_USE_BF16"] = "1"
os.environ["XLA_TENSOR_ALLOCATOR_MAXSIZE"] = "100000000"


def train(index, path):
    torch.manual_seed(0)
    x = torch.randn(32, 3)
    data = TensorDataset(x, x @ torch.tensor([[1.0], [-2.0], [3.0]]))
    sampler = DistributedSampler(data, num_replicas=xm.xrt_world_size(), rank=xm.get_ordinal())
    loader = DataLoader(data, batch_size=8, shuffle=True, sampler=sampler)
    device = xm.xla_device()
    model = torch.nn.Linear(3, 1, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for inputs, targets in pl.ParallelLoader(loader, [device]).per_device_loader(device):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            xm.optimizer_step(optimizer)
        xm.mark_step()
    xm.save(model.state_dict(), path)


if __name__ == "__main__":
    xmp.spawn(train, args=(os.environ["WEIGHTS"],), nprocs=8, start_method="fork")
