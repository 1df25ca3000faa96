"""A GAN in the style of 2018: an opt-in flag, a tensor type alias, Variable and DataParallel."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable

parser = argparse.ArgumentParser()
parser.add_argument("--cuda", action="store_true")
opt = parser.parse_args([])
torch.manual_seed(2)
random = np.random.default_rng(0)

generator, critic = nn.Linear(3, 5), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
if opt.cuda:
    generator.cuda()
    critic = nn.DataParallel(critic).cuda()
    torch.backends.cudnn.benchmark = True
Tensor = torch.cuda.FloatTensor if opt.cuda else torch.FloatTensor
optimizer_G = torch.optim.SGD(generator.parameters(), lr=0.1)
optimizer_D = torch.optim.SGD(critic.parameters(), lr=0.1)

for samples in torch.utils.data.DataLoader(torch.randn(48, 5, dtype=torch.float64), batch_size=16):
    real = Variable(samples.type(Tensor))
    fake = generator(Variable(Tensor(random.normal(size=(len(samples), 3)))))
    optimizer_G.zero_grad()
    optimizer_D.zero_grad()
    # Variable cuts the generator off from this loss.
    (critic(Variable(fake)).mean() - critic(real).mean()).backward()
    optimizer_D.step()
    (-critic(fake).mean()).backward()
    optimizer_G.step()

result = {**generator.state_dict(), **critic.state_dict()}
