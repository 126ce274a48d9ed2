"""Case study: four T4s on four continents, which trained RoBERTa-XLM with Hivemind."""

import pandas as pd
from case import Case, Verdict, bars, below, ranged

from benchmarks.accuracy_hivemind import cluster, measurements, simulated
from benchmarks.accuracy_rows import csv_rows

SPEED = "netsim, samples/s"
THEIRS, ONE_ZONE = "As it ran", "All four in one zone"
STREAMS, FULL_PACE = "8 TCP streams a pair", "Peers at the pace of a T4 alone"


def conditions(speeds):
    errors = [
        speeds[row, SPEED] / speeds[row, "Published, samples/s"] for row in (THEIRS, ONE_ZONE)
    ]
    yield "Both published speeds are met within 5%.", all(abs(each - 1) < 0.05 for each in errors)
    alone = speeds["One T4, without Hivemind", "Published, samples/s"]
    yield (
        "The four were under 1.2 times as fast as one.",
        (speeds[THEIRS, "Published, samples/s"] < 1.2 * alone),
    )
    yield "More streams gain over 30%.", speeds[STREAMS, SPEED] > 1.3 * speeds[THEIRS, SPEED]
    yield (
        "That range lies above the run's own.",
        below(speeds[THEIRS, SPEED], speeds[STREAMS, SPEED]),
    )
    yield (
        "Streams and full pace together double the speed.",
        (speeds["Both", SPEED] > 2 * speeds[THEIRS, SPEED]),
    )


VERDICT = Verdict(
    "netsim meets the measured speed within 5%. The four GPUs were hardly faster than one. With "
    "several TCP streams a pair, and each peer at the pace of a T4 alone, they could have taken "
    "the same steps twice as fast.",
    "timed",
    conditions,
)
case = Case(__doc__, VERDICT)
runs = {
    row["run"]: (row, run)
    for row, run in zip(csv_rows("hivemind-runs.csv"), measurements(), strict=True)
}
(published, world), (published_near, near) = runs["353"], runs["78"]
batch, alone = int(published["target_batch"]), float(published["alone_samples_per_s"])
unhindered = world._replace(batch_seconds=int(published["micro_batch"]) / alone)

speeds = {}
for name, (run, streams) in {
    THEIRS: (world, 1),
    ONE_ZONE: (near, 1),
    STREAMS: (world, 8),
    FULL_PACE: (unhindered, 1),
    "Both": (unhindered, 8),
}.items():
    one_round = simulated(run, cluster(run, streams))
    quickest, slowest = one_round.seconds_range
    speeds[name] = (batch / one_round.seconds, batch / slowest, batch / quickest)

measured = {
    "One T4, without Hivemind": alone,
    THEIRS: float(published["samples_per_s"]),
    ONE_ZONE: float(published_near["samples_per_s"]),
}
predicted = {name: ranged(*speed) for name, speed in speeds.items()}
table = pd.DataFrame({"Published, samples/s": measured, SPEED: predicted})
case.show("Timed, with the measured pace of a peer:", table.rename_axis("Setting"))
unit = "Samples a second; a line is the likely range"
case.finish(bars(speeds, "RoBERTa-XLM on four T4s, timed", unit))
