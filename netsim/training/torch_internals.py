"""Every use of torch's private API. A new release of torch may break this file and no other.

Each name that it uses is in torch 2.11 and in 2.13.
"""

import importlib
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _functorch
from torch._functorch import vmap
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _device, _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.flop_counter import flop_registry

Subclass = TypeVar("Subclass", bound=torch.Tensor)
Slots = dict[str, Any]  # a tensor, or None where a module leaves one out


def tree_map(function: Callable[[Any], object], tree: object) -> Any:
    """`function` of each leaf, in the containers that are registered with torch."""
    return _pytree.tree_map(function, tree)


def tree_leaves(tree: object) -> list[Any]:
    """The leaves, in the order in which `tree_map` visits them."""
    return _pytree.tree_leaves(tree)


def parameter_slots(module: nn.Module) -> Slots:
    """The module's own table of parameters, in which any tensor can stand in for one."""
    return module._parameters


def buffer_slots(module: nn.Module) -> Slots:
    """The module's own table of buffers."""
    return module._buffers


def with_parameters(model: nn.Module, params: dict[int, nn.Parameter]) -> nn.Module:
    """A twin that has these parameters, by the ids of those they replace, and shares the rest."""
    twins = {module: object.__new__(type(module)) for module in model.modules()}
    for module, twin in twins.items():
        vars(twin).update(
            vars(module),
            _parameters={name: params.get(id(p), p) for name, p in module._parameters.items()},
            _modules={name: None if m is None else twins[m] for name, m in module._modules.items()},
        )
    return twins[model]


def is_loss_module(value: object) -> bool:
    """Whether it is one of torch's criteria, such as `nn.MSELoss()`."""
    return isinstance(value, nn.modules.loss._Loss)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the user's code runs before or after each of its steps."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


@torch.no_grad()
def fused_adam(
    group: dict[str, Any],
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    states: list[dict[str, Any]],
) -> None:
    """The step of a fused Adam or AdamW that has no amsgrad, without the checks of `step`."""
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        params,
        grads,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        steps,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, also on the meta device, which has no addresses."""
    return tensor.untyped_storage()._cdata


def is_sole_holder(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor lies in it any more."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the memory until either is written to. Then all the storage is copied."""
    return tensor._lazy_clone()


def is_lazy_clone(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def writes(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def as_subclass(kind: type[Subclass], tensor: torch.Tensor) -> Subclass:
    """The tensor as a `kind` that is no view of it."""
    return torch.Tensor._make_subclass(kind, tensor)


def autocast_dtype(context: torch.autocast) -> torch.dtype | None:
    """The type in which the context runs matmuls, or None if it is switched off."""
    return context.fast_dtype if context._enabled else None


def fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Attention that keeps no score matrix, on the CPU or the meta device."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


def is_view(operator: Any) -> bool:
    """Whether an operator that a `TorchDispatchMode` sees launches no kernel."""
    return operator.is_view or operator.overloadpacket.__name__ == "_unsafe_view"


def operator_flops(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object
) -> int | None:
    """The FLOPs of a matmul, a convolution, attention or an LSTM; None for any other operator."""
    packet = operator.overloadpacket
    backward = packet.__name__.endswith("backward")
    if packet in flop_registry:
        return flop_registry[packet](*args, **kwargs, out_val=result)
    # torch has formulas for neither of these.
    if packet.__name__.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        query, key = args[1:3] if backward else args[:2]
        return (10 if backward else 4) * query.numel() * key.shape[-2]
    if packet.__name__.startswith("mkldnn_rnn_layer"):
        positions = args[0].shape[:-1].numel()
        weights = args[1].numel() + args[2].numel()
        return (4 if backward else 2) * positions * weights
    return None


def nccl_options(timeout: timedelta) -> object:
    """Options for a `ProcessGroupNCCL` whose collectives may take so long."""
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    return options


def gloo_options(device: object, timeout: timedelta, threads: int) -> object:
    """Options for a `ProcessGroupGloo` that listens on `device`, from its `create_device`."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [device]
    options._timeout = timeout
    options._threads = threads
    return options


# What it takes to batch workers


def vmap_level() -> int | None:
    """How deep the transforms of `torch.func` are nested at present."""
    return _functorch.maybe_current_level()


def vmapped(
    function: Callable[[list[torch.Tensor]], list[torch.Tensor]], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """`torch.func.vmap(function)(tensors)`, without its slow search of containers."""
    rows = len(tensors[0])
    vmap.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(rows, "error") as level:
        results = function([wrap_batched(each, level) for each in tensors])
        return [_functorch._remove_batch_dim(each, level, rows, 0) for each in results]


def outside_vmap(function: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Its result, with the innermost transform suspended."""
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        return function()
    finally:
        _functorch.push_dynamic_layer_stack(layer)


def unwrap_batched(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    """The real tensor, and the dimension that `vmap` hides in it, if any."""
    return _functorch._unwrap_batched(tensor, level)


def wrap_batched(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """With its first dimension hidden, as `vmap` shows it."""
    return _functorch._add_batch_dim(tensor, 0, level)


def unguarded(function: Any) -> Callable[..., Any]:
    """One of `torch.nn.functional` that shows a function mode its parts, and not itself."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


def safe_softmax(scores: torch.Tensor) -> torch.Tensor:
    """Over the last dimension. A row that is wholly masked gives zeros."""
    return torch.ops.aten._safe_softmax(scores, -1)


def global_module_hooks() -> list[object]:
    """The tables of the hooks that run round every module."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


# What it takes to record a script

COALESCING = ("_start_coalescing", "_end_coalescing")  # a process group's methods round a batch


class BareDispatchMode(TorchDispatchMode):
    """A mode without the guard against torch.compile, which costs more than most kernels."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def take_off(mode: object) -> Callable[[], object]:
    """Switch off a dispatch or function mode if it is the innermost. The result puts it back."""
    if _python_dispatch._get_current_dispatch_mode() is mode:
        _python_dispatch._pop_mode()
        return lambda: _python_dispatch._push_mode(mode)  # type: ignore[arg-type]
    if torch.overrides._get_current_function_mode() is mode:
        torch.overrides._pop_mode()
        return lambda: torch.overrides._push_mode(mode)
    return lambda: None


def tracing_shapes() -> bool:
    """Whether fake tensors are being made, as DTensor does to work out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def schema(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def operator_call(operator: Any) -> Callable[..., Any]:
    """The operator without its wrapper in Python."""
    return getattr(operator, "_op", operator)


def operators_of(namespace: str) -> list[Any]:
    """Each operator of "c10d" or the like."""
    names = (each.partition("::") for each in torch._C._dispatch_get_all_op_names())
    found = (name for space, _, name in names if space == namespace and "." not in name)
    return [getattr(getattr(torch.ops, namespace), name).default for name in found]


def intercept(library: torch.library.Library, operator: Any, handler: Callable[..., Any]) -> None:
    """Have every call, from Python or C++ and on any thread, go to `handler(proceed, arguments)`.

    The arguments are by name, and `proceed()` gives the operator's result.
    """
    key = torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)
    names = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            return operator.redispatch(keys & below, *args, **kwargs)

        return handler(proceed, dict(zip(names, args, strict=False)) | kwargs)

    library.impl(operator, kernel, key.name, with_keyset=True)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass in hand ends, after those that were queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def engine_entry() -> tuple[object, str]:
    """The module and the name of the function through which every backward pass starts."""
    return torch.autograd, "_engine_run_backward"


def future_class() -> type:
    """That of the futures of collectives, from which `torch.futures.Future` derives."""
    return torch._C.Future


def default_device_class() -> type:
    """The mode behind `with torch.device(...)` and `torch.set_default_device`."""
    return _device.DeviceContext


def parse_to() -> Callable[..., Any]:
    """What reads the arguments of `Module.to`."""
    return torch._C._nn._parse_to


def known_groups() -> dict[dist.ProcessGroup, dict[int, int]]:
    """The groups that torch.distributed has made, oldest first, each with its global ranks."""
    return dist.distributed_c10d._world.pg_group_ranks


def source_rank(work: Any) -> int:
    """Whose message a finished receive from any rank has got."""
    return work._source_rank()


def fake_backend() -> str:
    """The name of a back end whose collectives return at once, with no other rank running."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return "fake"


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """A Work whose future has these tensors, in the form in which c10d's operators give it."""
    future = torch.futures.Future[list[torch.Tensor]]()
    future.set_result(tensors)
    return vars(torch._C._distributed_c10d)["_create_work_from_future"](future).boxed()


def load_lazy_modules() -> None:
    """Import what every optimizer imports when it is first made, which takes seconds."""
    importlib.import_module("torch._dynamo")
