"""Fine-tune distilgpt2 with DiLoCo on home links: with LoRA, little has to travel."""

import matplotlib.pyplot as plt
from common import Scenario

import netsim as ns
from netsim.algorithms import ddp, diloco

scenario = Scenario(__doc__)
NODES, EVERY = 4, scenario.size(2, 10, 25)
STEPS = scenario.size(4, 30, 500)
CONTEXT, BATCH = scenario.size((16, 2), (64, 2), (256, 8))

if scenario.flags.quick:  # a tiny model with random weights, which needs no download
    from transformers import GPT2Config

    model = GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=256, bos_token_id=0, eos_token_id=0
    )
else:
    model = "distilbert/distilgpt2"
task = ns.tasks.fine_tune(model, lora=8, context=CONTEXT, batch_size=BATCH, test_samples=32)
home = ns.Node("RTX 4090", "home-cable")
homes = ns.Cluster(NODES * [home])

runs = {
    "DiLoCo with LoRA": ns.simulate(
        diloco(every=EVERY), task, homes, steps=STEPS, eval_every=EVERY
    ),
    "one node, the same tokens": ns.simulate(
        ddp(), task, ns.Cluster([home]), steps=NODES * STEPS, eval_every=NODES * EVERY
    ),
}
whole = ns.tasks.from_config(model, context=CONTEXT, batch_size=BATCH, dtype=task.workload.dtype)
timed = {
    "DDP with LoRA": ns.simulate(ddp(), task.workload, homes, steps=STEPS),
    "DiLoCo on all weights": ns.simulate(diloco(every=EVERY), whole, homes, steps=STEPS),
}
first = runs["DiLoCo with LoRA"]
scenario.show(
    f"{task.workload!r} on Python's language reference, on {NODES} nodes with home cable, for one "
    f"seed and untuned. The held-out loss starts at {first.losses['loss'][0]:.3f}.",
    ns.table(runs | timed, formatted=True).rename_axis("run"),
)
print(first.explain())

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
ns.plot.loss(runs, ax=ax)
scenario.finish(figure)
