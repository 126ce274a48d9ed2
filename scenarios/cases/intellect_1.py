"""Case study: INTELLECT-1, a 10B model that was trained worldwide with DiLoCo in int8."""

from case import Case, Verdict
from sites import COMPUTING, Round, Study, overlapping, side

from benchmarks.accuracy_plan import TEAMS
from netsim.algorithms import diloco, sparse_loco

# At second hand, from accounts of the team's report.
COMPUTE = 2280
SYNCS = {"Sync in the USA, s": 103, "Sync with Europe, s": 382, "Sync worldwide, s": 469}
OTHERS = {
    "DiLoCo every 100, fp4": diloco(every=100, compress="fp4"),
    "DiLoCo every 30, fp4": diloco(every=30, compress="fp4"),
    "SparseLoCo every 100": sparse_loco(every=100, fraction=0.03),
}


def conditions(figures, gains):
    usa, *abroad = (side(figures, row) for row in SYNCS)
    yield "The published compute lies below netsim's range.", side(figures, COMPUTING) == "below"
    yield "The sync in the USA lies in its range.", usa == "inside"
    yield "Both syncs between continents lie above it.", abroad == ["above", "above"]
    days = gains.all("Days for the tokens")
    yield "The quickest scheme saves 10% to 20% of the days.", 0.8 < min(days) / days[0] < 0.9
    yield "At equal loss, all the ranges overlap.", overlapping(gains)


VERDICT = Verdict(
    "netsim brackets the sync within the USA. It is too quick between continents, and too slow on "
    "the compute. Sending less could have saved 10% to 20% of the worldwide run's time. At equal "
    "loss, the law can't tell the schemes apart.",
    "timed, projected",
    conditions,
)

study = Study(Case(__doc__, VERDICT), TEAMS[0])
study.compare(COMPUTE, SYNCS)
study.gains(Round(COMPUTE, max(SYNCS.values())), OTHERS)
