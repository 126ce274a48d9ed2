"""An ordinary DDP script, which knows nothing of netsim: `torchrun --nproc-per-node 2 train.py`."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

parser = argparse.ArgumentParser()
parser.add_argument("--half", action="store_true", help="send the gradients in 16 bits")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
network = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
model = nn.parallel.DistributedDataParallel(network)
if options.half:
    model.register_comm_hook(None, fp16_compress_hook)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _step in range(10_000):
    for _micro_batch in range(4):
        x = torch.randn(64, 256)
        loss = nn.functional.mse_loss(model(x), x.sin()) / 4
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
