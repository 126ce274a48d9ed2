"""Which algorithms give every replica the same work, so that equal ones can be simulated once."""

from netsim.algorithms.data_parallel import ddp
from netsim.algorithms.diloco_variants import streaming_diloco
from netsim.algorithms.local import diloco, local_sgd
from netsim.algorithms.nesting import nest
from netsim.algorithms.parts import sparse_averaging
from netsim.algorithms.pipelines import pipeline, tensor_parallel
from netsim.algorithms.sharded import fsdp
from netsim.algorithms.sparse import sparse_loco
from netsim.compression.choices import is_built_in, looked_up
from netsim.compression.dense import Cast, Float4, Quantize
from netsim.runtime.algorithm import Algorithm

_SYMMETRIC = (ddp, fsdp, pipeline, tensor_parallel)
_SYMMETRIC += (local_sgd, diloco, streaming_diloco, sparse_loco, sparse_averaging)  # type: ignore[assignment]


def treats_replicas_alike(algorithm: Algorithm) -> bool:
    """A user's code may act on the rank, or count its own calls, and so it runs on every GPU."""
    settings = algorithm.settings
    if algorithm.factory is nest:
        return treats_replicas_alike(settings["outer"]) and treats_replicas_alike(settings["inner"])
    waits_for_all = settings.get("quorum", 1) == 1
    return (
        algorithm.factory in _SYMMETRIC and waits_for_all and is_built_in(settings.get("compress"))
    )


def treats_parts_alike(algorithm: Algorithm) -> bool:
    """Whether only a part's size decides what travels between the replicas, and not its shapes."""
    outer = algorithm.settings.get("outer", algorithm)
    if outer.factory not in (diloco, local_sgd) or outer.settings.get("outer_optimizer"):
        return False
    return isinstance(
        looked_up(outer.settings["compress"], "compress"), Cast | Quantize | Float4 | None
    )
