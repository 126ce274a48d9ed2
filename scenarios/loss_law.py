"""Give a method a figure at a size that it was not trained at: tune, sweep, fit, predict, check."""

import matplotlib.pyplot as plt
import pandas as pd
from common import Scenario, spread

import netsim as ns
from netsim.algorithms import ddp, diloco, sparse_loco
from netsim.tasks.code import library_source

scenario = Scenario(__doc__)
SMALL, LARGE = scenario.size(((4, 8, 12), 28), ((16, 24, 32), 76), ((48, 64, 96, 128), 268))
STEPS, TRIALS = scenario.size((4, 1), (1500, 8), (6000, 20))
WORKERS = 4
METHODS = {"DDP": ddp(), "DiLoCo": diloco(every=15), "SparseLoCo": sparse_loco(every=15)}
SEARCH = {"lr": (2e-3, 5e-2), "outer_lr": (0.3, 1.5), "momentum": (0.0, 0.95)}
TEXT = library_source(scenario.size(20_000, 3_800_000, 3_800_000))
cluster = ns.Cluster(WORKERS * [ns.Node("RTX 4090", "home-fibre")])


def gpt(width: int, lr: float) -> ns.Task:
    held_out = scenario.size(32, 2048, None)
    return ns.tasks.char_gpt(width, 1, batch_size=4, text=TEXT, lr=lr, test_samples=held_out)


def tuned_sweep(widths: list[int], steps: list[int]) -> pd.DataFrame:
    """Tunes each method at each width with equal effort, and trains the winners on other seeds."""
    trials = ns.tune(
        METHODS,
        gpt,
        cluster,
        width=widths,
        steps=STEPS,
        eval_every=STEPS,
        seed=100,
        search=SEARCH,
        trials=TRIALS,
        folder=scenario.stem,
        client=scenario.flags.scheduler,
    )
    winners = trials[trials["best"]].set_index(["algorithm", "width"])[list(SEARCH)]
    scenario.show("The tuned settings.", winners)

    def train(method: str, width: int, steps: int, seed: int) -> ns.Run:
        settings = winners.loc[method, width].dropna().to_dict()
        task = gpt(width, settings.pop("lr"))
        algorithm = METHODS[method].replace(**settings)
        return ns.simulate(algorithm, task, cluster, steps=steps, eval_every=steps, seed=seed)

    table = scenario.sweep(train, method=[*METHODS], width=widths, steps=steps, seed=scenario.seeds)
    return table.assign(parameters=[run.workload.parameters for run in table["run"]])


small = tuned_sweep(list(SMALL), [STEPS // 2, STEPS])
law = ns.LossLaw.fit(small)
print(law)

size, tokens = gpt(LARGE, 1).workload.parameters, small["run"].iloc[-1].tokens
projected = {
    name: law.loss(algorithm, parameters=size, replicas=WORKERS, tokens=tokens)
    for name, algorithm in METHODS.items()
}

large = tuned_sweep([LARGE], [STEPS])
trained = large.groupby("method", sort=False)["final_loss"]
rows = {
    name: {
        "projected": f"{loss.value:.3f}",
        "its range": f"{loss.low:.3f} to {loss.high:.3f}",
        "trained": spread(trained.get_group(name)),
        "error": f"{loss.value / trained.mean()[name] - 1:+.1%}",
    }
    for name, loss in projected.items()
}
scenario.show(
    f"The loss of {size:,} parameters on {tokens:,} tokens, projected from models of at most "
    f"{small['parameters'].max():,}, and then trained.",
    pd.DataFrame.from_dict(rows, orient="index").rename_axis("method"),
)

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
for (name, loss), shift in zip(projected.items(), (0.93, 1, 1.07), strict=True):
    own = small[(small["method"] == name) & (small["steps"] == STEPS)]
    (line,) = ax.plot(own.groupby("parameters")["final_loss"].mean(), "o-", label=name)
    reach = [[loss.value - loss.low], [loss.high - loss.value]]
    ax.errorbar(shift * size, loss.value, reach, fmt="_", capsize=3, color=line.get_color())
    ax.plot(shift * size, trained.mean()[name], "o", color=line.get_color())
ax.set(xscale="log", xlabel="Parameters", ylabel="Held-out loss")
ax.set_title("Dots are trained. Bars are projected from the three lines.")
ax.legend()
scenario.finish(figure)
