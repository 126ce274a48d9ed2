import pytest
from network_cases import MB, link, star
from pytest import approx

import netsim as ns
from benchmarks import accuracy_hivemind
from netsim import collective_time
from netsim.algorithms import large_batch
from netsim.network.transports import TRANSPORTS
from netsim.network.transports.hivemind import Hivemind

MESSAGE = 0.001


@pytest.fixture
def round_figures(monkeypatch):
    monkeypatch.setitem(TRANSPORTS, "hivemind", Hivemind(matchmaking=3, serializing=10 * MB))


def peers(*rates, ms=0):
    return star(*(link(rate, ms=ms, efficiency=1) for rate in rates), transport="hivemind")


@pytest.mark.parametrize("count", [2, 4, 16])
def test_on_fast_links_the_cpu_sets_the_pace(round_figures, count):
    moved = 2 * (count - 1) / count * 80
    seconds = collective_time(peers(*count * [1e7]), "all_reduce", 80 * MB)
    assert seconds == approx(3 + moved / 10 + 2 * MESSAGE)


def test_a_cpu_and_a_wire_of_one_pace_take_half_as_long_again(round_figures):
    # Each would take 2 s. Joining takes two round trips of 0.1 s, and the answers one more.
    seconds = collective_time(peers(10, 10, ms=25), "all_reduce", 20 * MB)
    assert seconds == approx(3 + 0.2 + 1.5 * 2 + 0.1 + 2 * MESSAGE)


def test_a_slow_peer_sums_an_equal_part(round_figures):
    # It moves 1.5 × 4 MB: 6 s on its wire and 0.6 s on its CPU.
    seconds = collective_time(peers(1, 100, 100, 100), "all_reduce", 4 * MB)
    assert seconds == approx(3 + 6.6 - 3.6 / 6.6 + 2 * MESSAGE)


def test_a_report_of_progress_needs_no_matchmaking(round_figures):
    assert collective_time(peers(*8 * [10], ms=25), "all_gather", 0) == approx(0.05 + MESSAGE)


@pytest.mark.parametrize(("schedule", "copies"), [(None, 1), ("butterfly", 1), ("ring", 1.5)])
def test_a_large_batch_takes_the_butterfly_unless_the_cluster_says_otherwise(schedule, copies):
    # In the butterfly the slow peer sums nothing, and sends its gradients once.
    task = ns.tasks.transformer(layers=1, width=64, context=8)
    nodes = [ns.Node(ns.Device(step_time="1 s"), link(rate)) for rate in (1, 100, 100, 100)]
    cluster = ns.Cluster(nodes, "ideal", schedule=schedule)
    run = ns.simulate(large_batch(batches=4), task, cluster, steps=1)
    assert run.seconds == approx(1 + copies * task.parameter_bytes / MB, rel=1e-3)
    assert run.cluster == cluster


def test_an_algorithms_schedule_is_checked():
    with pytest.raises(ValueError, match="butterfly"):
        ns.algorithm(schedule="buterfly")


def test_the_figures_are_those_of_the_runs_of_two_peers():
    fitted, shipped = accuracy_hivemind.fit(), Hivemind()
    assert shipped.matchmaking == approx(fitted.matchmaking, rel=0.02)
    assert shipped.serializing == approx(fitted.serializing, rel=0.02)


def test_real_runs_of_more_peers_are_predicted():
    errors = [abs(run.seconds / seconds - 1) for run, seconds in accuracy_hivemind.scored()]
    assert len(errors) == 9
    assert max(errors) < accuracy_hivemind.TARGET
