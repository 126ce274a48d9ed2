"""Ready-made tasks. None needs a download."""

from netsim.tasks.code import bigram_loss, code_gpt
from netsim.tasks.experts import char_moe
from netsim.tasks.huggingface import fine_tune
from netsim.tasks.huggingface_configs import from_config
from netsim.tasks.images import digits
from netsim.tasks.modules import from_module
from netsim.tasks.muon import with_muon
from netsim.tasks.splits import dirichlet, unequal
from netsim.tasks.subspaces import subspace_network
from netsim.tasks.text import char_gpt
from netsim.tasks.transformers import bloom, llama, transformer

__all__ = [
    "bigram_loss",
    "bloom",
    "char_gpt",
    "char_moe",
    "code_gpt",
    "digits",
    "dirichlet",
    "fine_tune",
    "from_config",
    "from_module",
    "llama",
    "subspace_network",
    "transformer",
    "unequal",
    "with_muon",
]
