"""Local SGD on the default task in Flower's simulation engine, tuned for speed.

Each core has one Ray actor of one thread, which builds its model and optimizer once. Weights and
optimizer state travel as flat arrays. Nothing is evaluated, no process imports netsim, and the
server imports no torch.
"""

import importlib.util
import os
from functools import cache, partial
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

GPT_FILE = Path(__file__).parents[1] / "netsim" / "tasks" / "gpt.py"


class Trainer:
    """An actor's model, which stands for one client after another."""

    def __init__(self, task_file: str) -> None:
        import torch

        specification = importlib.util.spec_from_file_location("gpt", GPT_FILE)
        gpt = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(gpt)
        shape, self.batch_size, self.inputs, self.targets = torch.load(task_file)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model = gpt.GPT(**shape)
        self.params = list(self.model.parameters())
        self.flat = torch.nn.utils.parameters_to_vector(self.params).detach()
        self.initial = self.flat.numpy().copy()
        torch.nn.utils.vector_to_parameters(self.flat, self.params)  # now they are views of it
        self.optimizer = torch.optim.AdamW([self.flat], lr=3e-3, fused=True)
        torch.seed()

    def train(self, weights: np.ndarray, state: list[np.ndarray], steps: int) -> list[np.ndarray]:
        """Leaves the new weights in `flat`, and gives the optimizer's new state."""
        import torch

        names = "step", "exp_avg", "exp_avg_sq"
        self.flat.numpy()[:] = weights
        own = self.optimizer.state[self.flat] = dict(
            zip(names, map(torch.tensor, state), strict=False)
        )
        for chosen in torch.randint(len(self.inputs), (steps, self.batch_size)):
            logits = self.model(self.inputs[chosen]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, self.targets[chosen].flatten())
            grads = torch.autograd.grad(loss, self.params)
            self.flat.grad = torch.nn.utils.parameters_to_vector(grads)
            self.optimizer.step()
        self.loss = loss.item()
        return [own[name].numpy() for name in names]


@cache
def trainer(task_file: str) -> Trainer:
    return Trainer(task_file)


def local_steps(task_file: str, steps: int, message: Message, context: Context) -> Message:
    own = trainer(task_file)
    weights = message.content["weights"].to_numpy_ndarrays() or [own.initial]
    state = context.state["adam"].to_numpy_ndarrays() if "adam" in context.state else []
    context.state["adam"] = ArrayRecord(own.train(weights[0], state, steps))
    reply = ArrayRecord([own.flat.numpy(), np.array([own.loss])])
    return Message(RecordDict({"weights": reply}), reply_to=message)


def rounds(clients: int, count: int, grid: Grid, context: Context) -> None:
    """Prints the clients' last training loss."""
    grid.pull_interval = 0.02
    while len(nodes := list(grid.get_node_ids())) < clients:
        pass
    mean = []
    for _ in range(count):
        content = RecordDict({"weights": ArrayRecord(mean)})
        replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
        weights, losses = zip(
            *(r.content["weights"].to_numpy_ndarrays() for r in replies), strict=True
        )
        mean = [np.mean(weights, axis=0)]
    print(np.mean(losses))


def main(task_file: str, clients: int, steps: int, every: int) -> None:
    """Import it and call it, so that the actors import this module too and keep their Trainer."""
    server, client = ServerApp(), ClientApp()
    server.main()(partial(rounds, clients, steps // every))
    client.train()(partial(local_steps, task_file, every))
    ray = {
        "address": "local",
        "num_cpus": min(clients, os.cpu_count() or 1),
        "num_gpus": 0,
        "include_dashboard": False,
        "log_to_driver": False,
        "object_store_memory": 200_000_000,
    }
    backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
    run_simulation(server, client, clients, backend_config=backend)
