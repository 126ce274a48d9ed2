"""What netsim is measured beside: the default task in plain torch, alone or on gloo.

`python -m benchmarks.plain_torch RANK WORKERS STEPS EVERY STORE` is one of the gloo processes.
With EVERY = 1 it uses DistributedDataParallel. It prints its share of the memory, in bytes.
"""

import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import netsim as ns


class Encoder(torch.nn.Module):
    """A language model of torch's own layers, as many write it."""

    def __init__(self, vocab: int, width: int, layers: int, heads: int, context: int, tied: bool):
        super().__init__()
        self.tokens = torch.nn.Embedding(vocab, width)
        self.positions = torch.nn.Parameter(torch.zeros(context, width))
        layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
        self.body = torch.nn.TransformerEncoder(layer, layers)
        self.head = torch.nn.Linear(width, vocab)
        self.register_buffer("future", torch.full((context, context), -torch.inf).triu(1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.tokens(ids) + self.positions, self.future, is_causal=True))


def train(task: ns.Task, model, batch_size: int, steps: int, after_step=None) -> None:
    """A bare loop with a fused AdamW, and no schedule or bookkeeping."""
    device = next(model.parameters()).device
    inputs, targets = (tensor.to(device) for tensor in task.train.tensors)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for step in range(1, steps + 1):
        chosen = torch.randint(len(inputs), (batch_size,), device=device)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[chosen]).flatten(0, 1), targets[chosen].flatten()).backward()
        optimizer.step()
        if after_step:
            after_step(step)
    if device.type == "cuda":
        torch.cuda.synchronize()


def gloo_worker(rank: int, workers: int, steps: int, every: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=workers)
    task = ns.tasks.char_gpt()
    torch.manual_seed(0)
    model = task.model()
    torch.manual_seed(rank)

    @torch.no_grad()
    def average(step: int) -> None:
        if step % every == 0:
            flat = parameters_to_vector(model.parameters())
            dist.all_reduce(flat)
            vector_to_parameters(flat / workers, model.parameters())

    if every == 1:
        train(task, torch.nn.parallel.DistributedDataParallel(model), task.batch_size, steps)
    else:
        train(task, model, task.batch_size, steps, average)
    # The proportional set size counts a library that all processes map only once.
    print(int(re.search(r"Pss:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) * 1024)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    gloo_worker(*map(int, sys.argv[1:5]), sys.argv[5])
