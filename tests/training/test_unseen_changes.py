"""What a user changes behind torch's back reaches a recorded pass, and no copy on write."""

import numpy as np
import torch
import torch.nn.functional as F
from toys import star, toy_task

import netsim as ns
from netsim.algorithms import local_sgd


def losses_of(loss, callback):
    task = toy_task(loss=loss)
    run = ns.simulate(local_sgd(every=2), task, star(2), steps=8, eval_every=2, callback=callback)
    return run.train_losses["loss"].tolist()


def test_a_number_that_is_written_through_data():
    weight = torch.ones(())

    def loss(model, batch):
        return weight.item() * F.cross_entropy(model(batch[0]), batch[1])

    def anneal(point):
        weight.data.fill_(point["step"] < 4)

    losses = losses_of(loss, anneal)
    assert min(losses[:4]) > 0 and losses[4:] == [0, 0, 0, 0]


def test_a_draw_from_numpy_that_begins_late():
    state = {"draws": False}

    def loss(model, batch):
        drawn = np.random.rand() if state["draws"] else 0.0
        return 0 * model(batch[0]).sum() + drawn

    losses = losses_of(loss, lambda point: state.update(draws=point["step"] >= 2))
    assert len(set(losses[2:])) == 6


def test_a_large_tensor_that_is_changed_through_numpy_after_it_was_sent():
    @ns.algorithm
    async def edits(worker):
        tensor = torch.ones(300_000)
        view = tensor.numpy()
        mean = worker.all_reduce(tensor)
        view[:] = 5
        worker.record(mean=(await mean)[0], own=tensor[0])

    records = ns.simulate(edits(), toy_task(), star(2), steps=1).records
    assert records["mean"].tolist() == [1, 1] and records["own"].tolist() == [5, 5]
