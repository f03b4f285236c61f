"""Fits a line with DistributedDataParallel. Only the backend's name differs from gloo.

torchrun --standalone --nproc-per-node=2 examples/torch_ddp/train.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("rdmacm")
torch.manual_seed(dist.get_rank())

line = torch.nn.Linear(1, 1)
model = DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(32, 1)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
    optimizer.step()

if dist.get_rank() == 0:
    learned = f"y = {line.weight.item():.2f} x + {line.bias.item():.2f}"
    print(f"{dist.get_world_size()} ranks over {dist.get_backend()} learned {learned}")
dist.destroy_process_group()
