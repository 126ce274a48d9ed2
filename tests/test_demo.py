"""The demo at a few steps, and the arithmetic of its projection."""

import pytest

from netsim import demo
from netsim.algorithms import ddp
from netsim.cli import main
from netsim.demo import projection


def test_it_prints_what_was_trained_and_projected_and_saves_its_plots(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(demo, "LINKS", {"cable": "home-cable"})
    monkeypatch.setattr(projection, "BATCHES", (2**15,))
    main(["demo", "--steps", "2", "--out", str(tmp_path)])
    trained, projected = capsys.readouterr().out.split("Projected: ")
    assert trained.startswith("Trained: ") and "outer_lr=" in trained and "one node" in trained
    assert "best plan" in projected
    saved = {path.name for path in tmp_path.iterdir()}
    assert saved == {"loss.png", "projection.png", "throughput.png", "timeline.png"}


def test_plain_ddp_on_cable_takes_the_time_of_its_bytes():
    # A ring sends 2 × 7/8 of 996M weights of 2 bytes through 20 Mbit/s, once for each batch.
    by_hand = 20e9 / 2**19 * (1.75 * 996e6 * 16 / 20e6) / 86400
    run = projection.timed(ddp(), "home-cable", 2**19)
    assert projection.days_to_match(run, ddp(), 2**19)["days"] == pytest.approx(by_hand, rel=0.08)
