"""Skipped cycles and twins, against the plain simulation and against hand arithmetic."""

import itertools
import random
import signal
import types

import pytest
import torch
from scenes import assert_same, both_ways, counting_events, draw
from toys import MLP_PARAMETERS, star, toy_task

import netsim as ns
from netsim.algorithms import ddp, diloco, fsdp, local_sgd, nest, pipeline
from netsim.network import Trace
from netsim.runtime.shortcuts import cycles

SHAPES = toy_task().workload
SYNC = 4 * MLP_PARAMETERS * 1e-6  # between two workers of `star`, each sends the weights once
LLAMA = ns.tasks.llama("1B", batch_size=4)
SERVER = ns.Node("H100", "infiniband-ndr", gpus=8, nics=8, interconnect="nvlink-4")


@pytest.fixture
def eagerly(monkeypatch):
    monkeypatch.setattr(cycles, "FEWEST_SPANS", 0)
    monkeypatch.setattr(cycles, "PROOF", 0)


def counted(*scene, **settings):
    with counting_events() as events:
        return ns.simulate(*scene, **settings), len(events)


@pytest.mark.parametrize("seed", range(40))
def test_the_shortcuts_give_what_the_plain_simulation_does(seed):
    run, plain, _ = both_ways(**draw(seed, most_steps=40))
    assert_same(run, plain)


def test_a_billion_steps_have_exact_totals_and_evaluations():
    run, events = counted(local_sgd(every=10), SHAPES, star(2), steps=10**9)
    assert events < 500
    assert run.seconds == pytest.approx(10**8 * (0.1 + SYNC), rel=1e-9)
    assert run.bytes_sent == 10**8 * 2 * 4 * MLP_PARAMETERS
    assert run.workers["steps"].tolist() == [10**9, 10**9]
    assert run.losses["step"].tolist() == list(range(0, 10**9 + 1, 10**9 // 20))
    assert run.losses["seconds"][7] == pytest.approx(0.35 * 10**8 * (0.1 + SYNC), rel=1e-9)
    assert len(run.timeline) <= 100_000 and run.timeline["end"].max() > 0.99 * run.seconds


def test_a_skip_ends_where_a_rate_changes():
    round_ = 0.01 + SYNC
    link = ns.Link(Trace([0, 50_000 * round_ + 0.005], [8e6, 4e6], repeat=False))
    run, events = counted(local_sgd(every=1), SHAPES, star(2, link.up_trace), steps=80_000)
    assert events < 2000
    assert run.seconds == pytest.approx(80_000 * round_ + 30_000 * SYNC, rel=1e-9)


def test_a_link_that_goes_down_for_good_stops_the_run_then():
    trace = Trace([0, 1000], [8e6, 0], repeat=False)
    run = ns.simulate(local_sgd(every=1), SHAPES, star(2, trace), steps=10**6)
    assert run.status == "stopped" and 1000 <= run.seconds <= 1000.01


def test_a_crash_goes_back_to_a_checkpoint_that_lay_in_a_skip():
    step = ns.simulate(ddp(), SHAPES, star(2), steps=1).seconds
    crash = ns.Crash(1, at=f"{54_321.5 * step} s", back=f"{54_321.5 * step + 7} s")
    run, events = counted(ddp(checkpoint_every=1000), SHAPES, star(2), steps=10**5, faults=[crash])
    assert events < 5000
    assert run.seconds == pytest.approx((10**5 + 321.5) * step + 7, rel=1e-9)


def test_steps_that_add_up_to_the_seconds_are_all_that_fit():
    run = ns.simulate(local_sgd(every=1), SHAPES, star(1, step_time="100 ms"), seconds=1e5)
    assert run.steps == 10**6


class Counter:
    shared = 0

    def __init__(self):
        self.own = 0


CALLS, SETTINGS = [0], types.SimpleNamespace(rounds=0)


def _in_a_global():
    CALLS[0] += 1
    return CALLS[0]


def _in_a_namespace():
    SETTINGS.rounds += 1
    return SETTINGS.rounds


def _in_a_class():
    Counter.shared += 1
    return Counter.shared


def _in_an_object(counter):
    counter.own += 1
    return counter.own


def _in_a_default(seen=[]):  # noqa: B006
    seen.append(None)
    return len(seen)


def _in_a_generator():
    yield from range(1, 10**6)


def _in_seconds(total):
    total[0] += 0.01  # just as the clock goes on
    return round(total[0] * 100)


ROUND_NUMBERS = {
    "steps": lambda worker: lambda: worker.steps,
    "progress": lambda worker: lambda: round(worker.progress * 200) + 1,
    "spent": lambda worker: lambda: round(worker.spent * 200),
    "the clock": lambda worker: lambda: round(worker.now * 100),
    "a phase": lambda worker: lambda: worker.phase(151),
    "a global": lambda worker: _in_a_global,
    "a namespace": lambda worker: _in_a_namespace,
    "a class": lambda worker: _in_a_class,
    "an object": lambda worker: lambda counter=Counter(): _in_an_object(counter),  # noqa: B008
    "a default": lambda worker: _in_a_default,
    "a generator": lambda worker: _in_a_generator().__next__,
    "a count": lambda worker: itertools.count(1).__next__,
    "an iterator": lambda worker: iter([0] * 149 + [150] + [0] * 50).__next__,
    "a tensor": lambda worker: lambda count=torch.zeros(()): int(count.add_(1)),  # noqa: B008
    "a float": lambda worker: lambda total=[0.0]: _in_seconds(total),
}


@pytest.mark.parametrize("where", ROUND_NUMBERS)
def test_an_algorithm_that_counts_its_rounds_is_not_cut_short(where, eagerly):
    make = ROUND_NUMBERS[where]

    @ns.algorithm
    async def naps_once(worker, *, made):
        number = made.pop()(worker)
        while worker.training:
            await worker.train(1)
            if number() == 150:
                await worker.sleep(5)

    run = ns.simulate(naps_once(made=[make]), SHAPES, star(1), steps=200)
    assert run.seconds == pytest.approx(2 + 5)


def test_nor_is_one_that_counts_in_a_loop(eagerly):
    @ns.algorithm
    async def two_phases(worker):
        for _ in [None] * 150:
            if worker.training:
                await worker.train(1)
        while worker.training:
            await worker.train(1)
            await worker.sleep(1)

    run, events = counted(two_phases(), SHAPES, star(1), steps=10**6)
    assert run.seconds == pytest.approx(10**4 + 10**6 - 150) and events < 2000


@pytest.mark.parametrize("draw_one", [lambda: random.random(), lambda: float(torch.rand(()))])
def test_nor_one_that_draws_at_random(draw_one, eagerly):
    @ns.algorithm
    async def sometimes(worker):
        while worker.training:
            await worker.train(1)
            if draw_one() < 0.05:
                await worker.sleep(1)

    assert 2 + 20 < ns.simulate(sometimes(), SHAPES, star(1), steps=1000).seconds - 8 < 2 + 90


def test_an_algorithm_that_prints_does_so_in_every_round(capsys, eagerly):
    @ns.algorithm
    async def talks(worker):
        while worker.training:
            await worker.train(1)
            print("again")

    ns.simulate(talks(), SHAPES, star(1), steps=100)
    assert capsys.readouterr().out.count("again") == 100


def test_a_callback_may_steer_the_algorithm(eagerly):
    slow = []

    @ns.algorithm
    async def steered(worker):
        while worker.training:
            await worker.train(1)
            await worker.sleep(len(slow))

    def callback(point):
        if point["step"] == 150:
            slow.append(True)

    run = ns.simulate(steered(), SHAPES, star(1), steps=200, callback=callback)
    assert run.seconds == pytest.approx(2 + 50)


def test_an_algorithm_that_asks_for_its_phase_is_skipped():
    @ns.algorithm
    async def syncs_every_seventh(worker):
        while worker.training:
            await worker.train(1)
            if worker.phase(7) == 0:
                worker.params[:] = await worker.all_reduce(worker.params)

    run, events = counted(syncs_every_seventh(), SHAPES, star(2), steps=7 * 10**6)
    assert run.seconds == pytest.approx(10**6 * (0.07 + SYNC), rel=1e-9) and events < 5000


def test_the_steps_within_a_nested_round_are_skipped_too():
    scheme, cluster = nest(diloco(every=500), fsdp()), ns.Cluster(4 * [SERVER])
    _, one_step = counted(scheme, LLAMA, cluster, steps=1)
    run, events = counted(scheme, LLAMA, cluster, steps=100_000)
    assert run.steps == 100_000 and events < 30 * one_step


@pytest.mark.parametrize(
    "scheme", [ddp(), fsdp(), pipeline(stages=2, tensor=4), nest(diloco(every=2), fsdp())], ids=repr
)
def test_equal_replicas_cost_no_further_events(scheme):
    few, many = (counted(scheme, LLAMA, ns.Cluster(n * [SERVER]), steps=2) for n in (2, 32))
    assert many[1] < 1.3 * few[1]
    assert len(many[0].workers) == 256 and set(many[0].timeline["worker"]) == set(range(256))


def test_replicas_behind_a_shared_link_are_split_from_the_others():
    """Racks of three hold one and a half replicas, so every third one crosses their uplinks."""
    node = ns.Node(ns.Device(step_time="50 ms"), ns.Link("1 Gbit/s"))
    cluster = ns.topologies.fat_tree(24 * [node], per_rack=3, oversubscription=8)
    points = []
    scene = {"algorithm": pipeline(stages=2), "task": LLAMA, "cluster": cluster, "steps": 2}
    run, plain, share = both_ways(**scene, check_memory=False, callback=points.append)
    assert_same(run, plain)
    assert share < 0.7 and run.workers["waiting"].round(6).nunique() > 2
    assert [point["step"] for point in points] == [0, 1, 2, 0, 1, 2]


def test_gpus_that_the_timeline_leaves_out_are_not_drawn_as_waiting(monkeypatch):
    monkeypatch.setattr("netsim.rundata.building.MOST_ROWS", 30)  # a round is three spans
    run = ns.simulate(local_sgd(every=1), SHAPES, star(64), steps=1)
    assert set(run.timeline["worker"]) == set(range(10)) and "leaves out 54 GPUs" in run.notes[0]
    assert run.workers["compute"].tolist() == pytest.approx(64 * [0.01])
    assert ns.plot.timeline(run).get_ylim() == (9.5, -0.5)


def test_gossip_is_skipped_though_its_tags_are_new_in_each_round():
    run, events = counted(ns.algorithms.gossip(graph="ring"), SHAPES, star(2), steps=10**6)
    assert run.seconds == pytest.approx(10**6 * (0.01 + SYNC), rel=1e-9) and events < 5000


def test_progress_is_right_after_nested_steps_were_skipped(eagerly):
    @ns.algorithm
    async def longer_later(worker):
        while worker.training:
            await worker.train(200 if worker.progress < 0.3 else 600)
            worker.record(progress=worker.progress)
            await worker.barrier()

    run = ns.simulate(nest(longer_later(), ddp(), per=2), SHAPES, star(4), steps=1800)
    steps = [199, 399, 599, 1199, 1799]
    assert run.records["progress"].tolist() == pytest.approx(2 * [step / 1800 for step in steps])


def test_a_records_own_step_is_left_as_it_is(eagerly):
    @ns.algorithm
    async def counts_within(worker):
        while worker.training:
            for step in range(2):
                await worker.train(1)
                worker.record(step=step)

    assert ns.simulate(counts_within(), SHAPES, star(1), steps=100).records["step"].sum() == 50


def test_a_rounds_tag_seeds_nothing():
    @ns.algorithm
    async def seeded(worker):
        worker.seed("coin", (worker.round_tag,))

    with pytest.raises(TypeError, match=r"key a draw by worker\.steps"):
        ns.simulate(seeded(), SHAPES, star(1), steps=1)


def test_ctrl_c_among_skipped_evaluations_leaves_a_whole_run():
    def interrupt(point):
        if point["step"] == 100:
            signal.raise_signal(signal.SIGINT)

    scene = local_sgd(every=1), SHAPES, star(2)
    with pytest.warns(RuntimeWarning, match="unfinished"):
        run = ns.simulate(*scene, steps=10**7, eval_every=1, callback=interrupt)
    assert run.status == "interrupted" and 100 <= run.steps < 10_000
    assert run.losses["step"].is_monotonic_increasing
    assert run.seconds == pytest.approx(run.steps * (0.01 + SYNC))


def test_a_rate_function_is_not_read_through_all_the_time_that_its_link_is_idle():
    times = []
    cluster = star(2, rate=lambda now: times.append(now) or "8 Mbit/s", step_time="5 s")
    ns.simulate(local_sgd(every=500), SHAPES, cluster, steps=500_000)
    assert len(times) < 150_000  # of the run's 2,500,000 seconds


def test_a_nest_refuses_a_later_replica_that_is_too_small():
    cluster = ns.Cluster([SERVER.replace(gpus=gpus, nics=1) for gpus in (4, 2)])
    with pytest.raises(ValueError, match="into fewer in one of 2"):
        ns.simulate(nest(local_sgd(), fsdp()), LLAMA, cluster, steps=1)
