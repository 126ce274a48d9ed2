"""Checks the answers to the exercises. It measures with netsim, and gives hints, not solutions."""

import copy
import inspect
import math
from functools import cache
from typing import Any

import torch
from answers import (
    NotYet,
    Unanswered,
    a,
    algorithm,
    attempt,
    call,
    given,
    near,
    number,
    numbers,
    require,
    shown,
    yes_or_no,
)
from figures import FIGURES, ideal, uneven
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import Subset

import netsim as ns
from netsim import algorithms

__all__ = ["NotYet", "check"]


def check(exercise: str, *answers: Any) -> None:
    """Says that the answers are correct, or still missing. Wrong ones raise `NotYet`."""
    name = str(exercise)
    checker = globals().get(f"check_{name}".replace(".", "_"))
    require(checker or name in FIGURES, f'Begin with the exercise, as in check("1.2", {name}).')
    try:
        for answer in answers or [None]:
            given(answer)
        if checker:
            checker(*counted(answers, len(inspect.signature(checker).parameters)))
        else:
            figures = FIGURES[name]()
            for answer, figure in zip(counted(answers, len(figures)), figures, strict=True):
                near(number(answer, figure.unit), figure.value, figure.hint, within=figure.within)
    except Unanswered:
        print(f"Exercise {name} is not answered yet.")
    else:
        print(f"Exercise {name} is correct.")


def counted(answers: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """So many answers, which may also come in one list."""
    if len(answers) == 1 < count and isinstance(answers[0], list | tuple):
        answers = tuple(answers[0])
    wanted = "one answer" if count == 1 else f"{count} answers"
    require(len(answers) == count, f"This exercise takes {wanted}, and got {len(answers)}.")
    return answers


def weights(model: nn.Module) -> torch.Tensor:
    flat = parameters_to_vector([torch.empty(0), *model.parameters()])
    return flat.detach().float().cpu()


def same_weights(first: nn.Module, second: nn.Module, *, within: float = 1e-4) -> bool:
    ours, theirs = weights(first), weights(second)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=within)


def same_numbers(got: list[float], wanted: list[float]) -> bool:
    close = (math.isclose(x, y, abs_tol=1e-4) for x, y in zip(got, wanted, strict=False))
    return len(got) == len(wanted) and all(close)


def small_network() -> nn.Module:
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 3))


def trained(scheme: Any, cluster: ns.Cluster | None = None, task: Any = None) -> ns.Run:
    task, cluster = task or ns.tasks.digits(width=8), cluster or ideal(4)
    run = attempt("Training", ns.simulate, scheme, task, cluster, steps=10, eval_every=10)
    require(run.status == "finished" and run.steps == 10, "It did not take all of its 10 steps.")
    return run


def check_1_3(fair_rates: Any) -> None:
    for capacity, limits, rates in (
        (10, [2, 100, 100], [2, 4, 4]),
        (10, [1, 2], [1, 2]),
        (20, [50, 6, 1, 50], [6.5, 6, 1, 6.5]),
        (9, [5, 4, 7], [3, 3, 3]),
    ):
        got = numbers(call(fair_rates, capacity, list(limits)))
        hint = f"fair_rates({capacity}, {limits}) should be {rates}, and is {got}."
        require(same_numbers(got, rates), hint)


def check_2_1(ring_seconds: Any) -> None:
    for case in ((2, 1e9, 1e9, 0), (8, 1e8, 2e7, 0.02), (256, 1e6, 1e10, 0.001)):
        answer = number(call(ring_seconds, *case), "s")
        workers, size, rate, latency = case
        cluster = ideal(workers, ns.Link(f"{rate} bit/s", latency=f"{latency / 2} s"))
        measured = ns.collective_time(cluster, "all_reduce", size)
        near(answer, measured, f"That is for {case}.", within=0.001)


def check_2_3(for_one_worker: Any) -> None:
    task = ns.tasks.digits(width=8, batch_size=5)
    task = task.replace(train=Subset(task.train, range(20)))
    yours = a(ns.Task, call(for_one_worker, task), "a task, from `task.replace`")
    one, four = trained(algorithms.ddp(), ideal(1), yours), trained(algorithms.ddp(), task=task)
    require(one.tokens == four.tokens, f"One saw {one.tokens} samples, and four {four.tokens}.")
    require(same_weights(one.model, four.model), "The weights differ. DDP takes a mean, not a sum.")


def check_3_1(average: Any) -> None:
    models = [small_network() for _ in range(3)]
    before = copy.deepcopy(models)
    merged = a(nn.Module, call(average, list(models)), "a model")
    require(all(map(same_weights, models, before)), "A model that you were given has changed.")
    require(same_weights(merged, ns.merging.average(models)), "That is not the mean of all three.")


def check_3_2(reordered: Any) -> None:
    model, inputs = small_network(), torch.randn(64, 5)
    other = a(nn.Module, call(reordered, copy.deepcopy(model)), "a model")
    require(not same_weights(model, other), "The units stand where they stood.")
    same = attempt("Your model", lambda: torch.allclose(model(inputs), other(inputs), atol=1e-5))
    require(same, "The outputs differ. Which three tensors belong to a hidden unit?")


@cache
def linear_pair() -> tuple[float, float]:
    """The loss of the average of two linear networks, and that of the worse of them."""
    task, apart = ns.tasks.digits(activation="linear"), algorithms.train_apart(same_start=False)
    run = ns.simulate(apart, task, ideal(2), steps=400, eval_every=400)
    return run.final_loss, max(ns.merging.loss(task, model) for model in run.replicas.values())


def check_3_3(loss_of_average: Any, barrier: Any) -> None:
    loss, barrier = number(loss_of_average, "nats"), yes_or_no(barrier)
    average, worse = linear_pair()
    near(loss, average, "Use different starts, and seed 0.", within=0.15)
    require(barrier == (average > worse), "Compare the average with the two models themselves.")


def check_4_3(outer_lr: Any, momentum: Any) -> None:
    outer_lr, momentum = number(outer_lr), number(momentum)
    require(outer_lr > 0, "At an outer rate of 0 or less, the weights never move forward.")
    require(outer_lr <= 10, "At that outer rate, the weights overshoot the workers' mean by far.")
    require(0 <= momentum < 1, "A momentum is at least 0, and less than 1.")
    yours = algorithms.diloco(every=2, outer_lr=outer_lr, momentum=momentum)
    same = same_weights(trained(yours).model, trained(algorithms.local_sgd(every=2)).model)
    require(same, "The weights differ. When does the outer step leave just the workers' mean?")


def check_5_2(gossip_round: Any) -> None:
    values = [8.0, 0, 0, 0, 0, 0, 0, 0]
    for turn, reached in enumerate((2, 4, 8)):
        got = numbers(call(gossip_round, list(values), turn))
        wanted = [8 / reached] * reached + [0] * (8 - reached)
        require(same_numbers(got, wanted), f"Round {turn} on {values} gives {wanted}, not {got}.")
        values = wanted


def check_5_3(deadline: Any) -> None:
    deadline = number(deadline, "s")
    require(deadline > 10, "By then no client has taken its 10 steps and answered.")
    require(deadline < 80, "That is no sooner than the slowest client answers.")
    tiny = ns.tasks.transformer(layers=1, width=64, vocab=64)
    fedavg = algorithms.fedavg(every=10, deadline=f"{deadline} s")
    first = ns.simulate(fedavg, tiny, uneven(1, 1, 2, 8), steps=20).records.iloc[0]
    require(first["reported"] == 3, f"The server hears from {first['reported']:.0f} clients.")
    require(first["seconds"] < 40, f"The round takes {first['seconds']:.0f} s, against 80 s.")


def check_8_1(half_the_bytes: Any) -> None:
    yours = trained(algorithm(half_the_bytes, every=5))
    plain = trained(algorithms.local_sgd(every=5))
    near(yours.bytes_sent, plain.bytes_sent / 2, "That is the bytes sent, with 5 steps a round.")
    require(same_weights(yours.model, plain.model, within=1e-3), "The weights are not local SGD's.")


def check_8_2(in_pairs: Any) -> None:
    yours = algorithm(in_pairs, every=5)
    two, plain = trained(yours, ideal(2)), trained(algorithms.local_sgd(every=5), ideal(2))
    require(same_weights(two.model, plain.model), "On two workers it should equal local SGD.")
    four = trained(yours).replicas
    paired = same_weights(four[2], four[3]) and not same_weights(four[1], four[2])
    require(paired, "Workers 2 and 3 should agree with each other, and not with 0 and 1.")


def check_9_2(with_feedback: Any) -> None:
    for gradient, error, sent, left in (
        ([3.0, -1, 2], [0.0, 0, 0], [3.0, 0, 0], [0.0, -1, 2]),
        ([3.0, -1, 2], [0.0, -1, 2], [0.0, 0, 4], [3.0, -2, 0]),
        ([1.0, -4, 2], [3.0, -2, 0], [0.0, -6, 0], [4.0, 0, 2]),
    ):
        pair = call(with_feedback, torch.tensor(gradient), torch.tensor(error))
        two = isinstance(pair, tuple | list) and len(pair) == 2
        require(two, f"Return what is sent and the new error, and not {shown(pair)}.")
        case = f"With the gradient {gradient} and the error {error},"
        require(same_numbers(numbers(pair[0]), sent), f"{case} it should send {sent}.")
        require(same_numbers(numbers(pair[1]), left), f"{case} the new error is {left}.")


def check_9_3(eight_bits: Any) -> None:
    methods = hasattr(eight_bits, "encode") and hasattr(eight_bits, "decode")
    require(methods, f"Give a compressor with `encode` and `decode`, and not {shown(eight_bits)}.")
    compressor = call(eight_bits) if inspect.isclass(eight_bits) else eight_bits
    for scale in (1e-3, 1e3):
        tensor = scale * torch.linspace(-2, 1, 300)
        payload = call(compressor.encode, tensor.clone())
        back = a(
            torch.Tensor, call(compressor.decode, payload, tensor.shape, tensor.dtype), "a tensor"
        )
        require(back.shape == tensor.shape, f"It comes back in the shape {tuple(back.shape)}.")
        error = float((back - tensor).abs().max() / tensor.abs().max())
        require(error < 0.01, f"A number is off by {error:.1%} of the largest. Scale them first.")
    yours = trained(algorithms.local_sgd(every=5, compress=compressor), ideal(2))
    share = yours.bytes_sent / trained(algorithms.local_sgd(every=5), ideal(2)).bytes_sent
    require(share < 0.27, f"That sends {share:.0%} of the bytes. What type has your payload?")


def check_10_3(scheme: Any) -> None:
    site = ns.Node(ns.Device(step_time="1 s"), "home-fibre", gpus=2, interconnect="pcie-4")
    sites = ns.Cluster(2 * [site])
    yours = trained(algorithm(scheme), sites)
    plain = trained(algorithms.nest(algorithms.local_sgd(every=5), algorithms.ddp()), sites)
    hint = "The weights differ. Which algorithm belongs between the sites, and which inside?"
    require(same_weights(yours.model, plain.model), hint)
    held, whole = (run.workers["memory_optimizer"].max() for run in (yours, plain))
    require(held < 0.55 * whole, "The steps are right, but the optimizer's state is not divided.")


def check_11_3(run: Any) -> None:
    run = a(ns.Run, run, "the Run that `ns.capture` gives")
    homes = len(run.workers)
    require(homes > 1 and len(run.losses) > 2, "Capture at least 2 homes and 3 steps.")
    step = run.losses[["tokens", "bytes"]].diff().dropna().median()
    require(step["tokens"] == homes * 4 * 64, "A step must still have 4 micro-batches of 64.")
    syncs = step["bytes"] / (2 * (homes - 1) * run.workload.parameter_bytes)
    hint = f"A step sends the bytes of {syncs:.2g} all-reduces in 32 bits, and should send one."
    require(math.isclose(syncs, 1, rel_tol=0.05), hint)
