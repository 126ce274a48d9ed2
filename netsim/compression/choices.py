"""The compressors by name, and which of them suit what an algorithm sends."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, cast

from netsim import checks
from netsim.compression.chunked import QuantizedTopK
from netsim.compression.custom import Custom, try_out
from netsim.compression.demo import DeMo
from netsim.compression.dense import Cast, Float4, Quantize
from netsim.compression.feedback import ErrorFeedback, FedBack, bare
from netsim.compression.low_rank import PowerSGD
from netsim.compression.protocols import Codec, Compressor
from netsim.compression.sparse import RandomK, RandomMessages, TopK

if TYPE_CHECKING:
    from netsim.runtime.worker import Worker

Named = Compressor | RandomK | PowerSGD | DeMo | ErrorFeedback
Choice = str | Named | None  # what `compress=` takes
Use = Literal["gradients", "changes", "messages", "values"]

NAMES: dict[str, Named] = {
    "fp16": Cast("fp16"),
    "bf16": Cast("bf16"),
    "int8": Quantize(8),
    "int4": Quantize(4),
    "int2": Quantize(2),
    "int1": Quantize(1),
    "fp4": Float4(),
    "top-k": TopK(),
    "random-k": RandomK(),
    "powersgd": PowerSGD(),
    "demo": DeMo(),
}
_SPELLINGS = {f"{bits}bit": f"int{bits}" for bits in (1, 2, 4, 8)}
_SPELLINGS |= {"float16": "fp16", "bfloat16": "bf16", "e3m0": "fp4"}
_BUILT_IN = (Cast, Quantize, Float4, TopK, QuantizedTopK)


def codec_for(worker: "Worker", choice: Choice) -> Codec | None:
    """What this worker compresses with. A subclass may change `encode`, so it is a user's."""
    value = looked_up(choice, "compress")
    if isinstance(value, ErrorFeedback):
        return FedBack(cast(Codec, codec_for(worker, value.compress)), value.decay)
    if value is not None and type(value) not in _BUILT_IN and isinstance(value, Compressor):
        return Custom(value, worker)
    return cast(Codec | None, value)


def is_built_in(choice: Choice) -> bool:
    """Whether it runs none of a user's code."""
    value = looked_up(choice, "compress")
    if isinstance(value, ErrorFeedback):
        return is_built_in(value.compress)
    return value is None or type(value) in (*_BUILT_IN, RandomK, PowerSGD, DeMo)


def for_messages(worker: "Worker", codec: Codec, part: slice) -> Compressor:
    """The codec as it works between two workers."""
    codec = bare(codec)
    if isinstance(codec, RandomK):
        return RandomMessages(worker, codec.fraction, part)
    if not hasattr(codec, "encode"):
        raise ValueError(f"compress={codec!r} works only in Channel.mean")
    return cast(Compressor, codec)


def check(choice: object, argument: str = "compress", use: Use = "gradients") -> None:
    """Refuses what is no compressor, or does not suit its use.

    `use` says what travels: gradients or changes of the weights in a collective, either of them in
    messages to a server, or values that must arrive whole, such as weights and activations.
    """
    value = looked_up(choice, argument)
    if isinstance(value, ErrorFeedback):
        check(value.compress, argument, use)
    if isinstance(value, Compressor):
        try_out(value)
    if use == "values" and getattr(value, "error_feedback", False):
        raise ValueError(
            f"{argument}={value!r} leaves numbers out, and this algorithm needs all that it sends; "
            'use "fp16", "bf16", "int8", "int4" or a compressor without error feedback'
        )
    if use == "messages" and isinstance(value, PowerSGD | DeMo):
        raise ValueError(
            f"{argument}={value!r} works in a collective, and this algorithm sends to a server; "
            'use "fp16", "bf16", "int8", "int4", "top-k" or "random-k"'
        )
    if use == "changes" and isinstance(value, DeMo) and value.sign:
        raise ValueError(
            f"{argument}={value!r} keeps only signs, which suits gradients, and this algorithm "
            "averages changes of the weights; use sign=False"
        )


def looked_up(value: object, argument: str) -> Named | None:
    if isinstance(value, str):
        spelled = _SPELLINGS.get(value.lower().replace("-", ""), value)
        return NAMES[checks.choice(spelled, NAMES, argument)]
    if isinstance(value, type):
        name = value.__name__
        raise TypeError(f"{argument} must be a name or an object: pass {name}(), not {name}")
    if value is None or isinstance(value, RandomK | PowerSGD | DeMo | ErrorFeedback):
        return value
    methods = {"encode": "encode(tensor)", "decode": "decode(payload, shape, dtype)"}
    missing = [call for name, call in methods.items() if not callable(getattr(value, name, None))]
    if missing:
        raise TypeError(
            f'{argument} must be a name such as "int8", or a compressor such as '
            f"ns.compression.TopK(0.01), not {value!r}, which lacks {' and '.join(missing)}"
        )
    return cast(Compressor, value)


# A setting annotated with one of these refuses a compressor that does not suit it.
ForGradients = Annotated[Choice, check]
ForChanges = Annotated[Choice, partial(check, use="changes")]
ForMessages = Annotated[Choice, partial(check, use="messages")]
ForValues = Annotated[str | Compressor | None, partial(check, use="values")]
