"""The default experiment: a GPT on so much source code that nothing repeats."""

import sysconfig
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from netsim.keywords import known_keywords
from netsim.tasks.text import char_gpt
from netsim.training.task import Task

CHARACTERS = 3_800_000
SMOOTHING = 0.1  # added to the count of every pair


@known_keywords
def code_gpt(
    width: int = 32,
    layers: int = 1,
    context: int = 32,
    batch_size: int = 2,
    *,
    lr: float = 1e-2,
    test_samples: int | None = 1024,
) -> Task:
    """`char_gpt` on 3.8 MB of the standard library's source, for comparing methods by their loss.

    The defaults suit 8 workers and 3,000 steps, which read less than half of the text and give
    DiLoCo 200 rounds of 15 steps. Much shorter runs overstate what syncing seldom costs. The text
    differs between versions of Python, and so do the losses; the task's name carries a hash of it.

    Args:
        width: The size of each token's vector.
        layers: Transformer blocks.
        context: Characters in one sample.
        batch_size: Samples in one replica's batch.
        lr: The peak learning rate.
        test_samples: The most held-out samples that an evaluation reads, or None for all.
    """
    text = library_source()
    return char_gpt(width, layers, context, batch_size, text, lr=lr, test_samples=test_samples)


def bigram_loss(task: Task) -> float:
    """The held-out loss of a table of letter pairs, counted in all of the task's training text.

    A language model that is not well below it has learned nothing from its context.

    Args:
        task: One that predicts the next token, as from `code_gpt` or `char_gpt`.
    """
    if not isinstance(task, Task):
        raise TypeError(f"task must be a Task, such as code_gpt(), not a {type(task).__name__}")
    train, test = _pairs(task.train), _pairs(task.test)
    vocab = int(max(train.max(), test.max())) + 1
    first, second = test
    seen = (train[0] * vocab + train[1]).sort().values
    wanted = first * vocab + second
    together = torch.searchsorted(seen, wanted, right=True) - torch.searchsorted(seen, wanted)
    at_all = torch.bincount(train[0], minlength=vocab)[first]
    chance = (together.double() + SMOOTHING) / (at_all.double() + SMOOTHING * vocab)
    return -chance.log().mean().item()


def library_source(characters: int = CHARACTERS) -> str:
    """The start of the standard library's modules, in the order of their names."""
    folder = Path(sysconfig.get_path("stdlib"))
    source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    if len(source) < characters // 2:
        raise ValueError(
            f"this Python has only {len(source):,} bytes of its library's source in {folder}; use "
            "one that has the .py files, or give a few MB of your own to char_gpt(text=...)"
        )
    return source[:characters].decode("ascii", "ignore").replace("\r\n", "\n")


def _pairs(data: object) -> torch.Tensor:
    """Each token and the one after it, as [2, tokens]."""
    parts = data.tensors if isinstance(data, TensorDataset) else ()
    whole = all(part.dtype == torch.long and part.dim() == 2 for part in parts)
    if len(parts) != 2 or not whole or parts[0].shape != parts[1].shape:
        raise ValueError(
            "bigram_loss needs training and held-out windows of tokens with their next tokens, "
            "as in code_gpt() and char_gpt()"
        )
    return torch.stack(parts).flatten(1)
