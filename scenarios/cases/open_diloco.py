"""Case study: OpenDiLoCo, a 1.1B model that four sites trained with a sync every 500 steps."""

import math

from case import Case, Verdict
from sites import COMPUTING, PENALTY, Round, Study, overlapping, side

from benchmarks.accuracy_plan import LAW, TEAMS
from netsim.algorithms import diloco

# From arXiv 2407.07852.
PUBLISHED = Round(compute=4050, sync=300)
UTILIZATION = "90 to 95"
PERPLEXITY, DATA_PARALLEL = 11.14, 10.52
OTHERS = {
    "DiLoCo every 500, int8": diloco(every=500, compress="int8"),
    "DiLoCo every 125": diloco(every=125),
    "DiLoCo every 125, fp4": diloco(every=125, compress="fp4"),
}


def conditions(figures, gains):
    slower = figures[COMPUTING, "Published"] / figures[COMPUTING, "netsim, highest"]
    yield "The published compute is over 1.5 times netsim's longest.", slower > 1.5
    yield "The published sync lies above netsim's range.", side(figures, "Sync, s") == "above"
    yield "The published loss lies in the law's range.", side(figures, PENALTY) == "inside"
    days = gains.all("Days for the tokens")
    yield "No scheme saves 7% of the days.", min(days) > 0.93 * days[0]
    often = gains["DiLoCo every 125, fp4", "Days for the tokens"]
    yield "Every 125 steps in fp4 costs under 2% more days.", often < 1.02 * days[0]
    yield "At equal loss, all the ranges overlap.", overlapping(gains)


VERDICT = Verdict(
    "netsim is too quick on both the compute and the sync. The network cost this team little: in "
    "fp4 it could have synced four times as often in the same time. What that gains at equal loss "
    "lies within the law's range.",
    "timed, projected",
    conditions,
)

team = TEAMS[1]
study = Study(Case(__doc__, VERDICT), team)
law = LAW.penalty(team.outer, parameters=team.task.parameters, replicas=4, tokens=team.tokens)
penalty = math.log(PERPLEXITY) / math.log(DATA_PARALLEL) - 1
more = {
    "Utilization, %": (UTILIZATION, 100 * study.slow.utilization, 100 * study.fast.utilization),
    PENALTY: tuple(f"{100 * each:+.1f}" for each in (penalty, law.low, law.high)),
}
study.compare(PUBLISHED.compute, {"Sync, s": PUBLISHED.sync}, more)
study.gains(PUBLISHED, OTHERS)
