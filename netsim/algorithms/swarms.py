"""A pipeline whose stages are served by peers that come and go."""

from netsim.compression.choices import ForValues
from netsim.parallel.peer import Peer
from netsim.parallel.rebalancing import MovingPeer
from netsim.runtime.algorithm import Count, algorithm
from netsim.runtime.worker import Worker


@algorithm
async def swarm(
    worker: Worker,
    *,
    stages: Count = 2,
    microbatches: Count = 4,
    recompute: bool = False,
    compress: ForValues = None,
    resend_inputs: bool = False,
    rebalance_every: Count | None = None,
    checkpoint_every: Count = 100,
) -> None:
    """SWARM parallelism (Ryabinin et al., arXiv 2301.11913). All the workers form one replica.

    Each stage has several peers, which get micro-batches in proportion to their speed. When one is
    lost, its micro-batches go to another; when it returns, it downloads the stage from a mate. If a
    stage loses all its peers, everyone restarts from a checkpoint. `run.records` has each peer's
    stage and micro-batches in each step. By default a peer keeps its activations and stays with its
    stage; SWARM itself has `resend_inputs` and `rebalance_every`.

    Args:
        stages: The length of the pipeline.
        microbatches: The pieces of a batch. Choose several for each of a stage's peers.
        recompute: Keep only a stage's input, and run its forward pass again for the backward pass.
        compress: "fp16", "bf16", "int8" or "int4", for what passes between stages.
        resend_inputs: As in the authors' code, a peer keeps nothing of a forward pass. For the
            backward pass it is sent the input again, and recomputes: half as many bytes again.
        rebalance_every: As in the paper, once in so many steps a peer may move to the slowest
            stage, whose weights and optimizer state it downloads. A newcomer joins that stage too.
        checkpoint_every: Steps between checkpoints. One counts only if every peer is there.
    """
    settings = worker, stages, microbatches, recompute, compress, resend_inputs
    peer = Peer(*settings) if rebalance_every is None else MovingPeer(*settings, rebalance_every)
    while worker.training:
        if worker.steps % checkpoint_every == 0:
            peer.checkpoint()
        await peer.admit()
        await peer.begin()
        while waiting := await peer.compare_notes():  # again, if a first-stage peer is lost
            routes = peer.routes(waiting).items()
            for trip in [worker.spawn(peer.carry(number, route)) for number, route in routes]:
                await trip
        await peer.step()
