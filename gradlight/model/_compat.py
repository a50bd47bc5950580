"""Every private torch attribute that this layer uses."""

import contextlib
import functools
import itertools
import logging
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gradlight.errors import check_torch
from gradlight.model.patching import replaced

check_torch()

Function = TypeVar("Function", bound=Callable[..., Any])

# (where, class, attribute). A wrapper can only be in use if its file has been imported.
WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
    ("lightning.fabric.wrappers", "_FabricModule", "_original_module"),
    ("lightning_fabric.wrappers", "_FabricModule", "_original_module"),
)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    for place, kind, attribute in WRAPPERS:
        if place in sys.modules and isinstance(module, getattr(sys.modules[place], kind)):
            inner: nn.Module = getattr(module, attribute)
            return inner
    return None


def running_ddp() -> nn.Module | None:
    """The DistributedDataParallel whose forward is running."""
    return cast(nn.Module | None, nn.parallel.DistributedDataParallel._active_ddp_module)


def parameters_known_to(ddp: Any) -> list[Tensor]:
    """Those that it found when it wrapped the model."""
    return list(ddp._module_parameters)


def forget_fused_graphs(module: nn.Module) -> None:
    """Once TorchScript has optimized a method, it runs as one node, also in copies of the module."""
    if isinstance(module, torch.jit.ScriptModule):
        script: Any = module._c
        for name in script._method_names():
            with contextlib.suppress(RuntimeError):  # only the default executor can
                script._get_method(name)._debug_flush_compilation_cache()


def pytree_node(kind: type) -> Any:
    """The `flatten_fn` and `unflatten_fn` that a class was registered with, or None."""
    return _pytree.SUPPORTED_NODES.get(kind)


class Movable(nn.Module):
    """A module that learns of `.to()`, `.cuda()` and the like, for tensors that are not parameters or buffers."""

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Movable":
        self._convert(fn)
        return self


view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# Goes up with every in-place change to the tensor or to a view of the same memory.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether this runs inside an autograd Function's forward, as code under reentrant checkpointing does."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_training_forward() -> bool:
    """False under no_grad, and when activation checkpointing repeats a forward."""
    return (torch.is_grad_enabled() or in_function_forward()) and not in_backward()


def backward_is_partial() -> bool:
    """Inside a backward pass: whether it was given `inputs`, as `autograd.grad` always is."""
    return not torch.autograd._is_checkpoint_valid()


def will_run(node: Node) -> bool:
    """Inside a backward pass: False for a node that its `inputs` leave out."""
    return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined,unused-ignore]


def inside_transform(tensor: Tensor) -> bool:
    """Whether the tensor is a stand-in of torch.func or of a batched backward, with no values to read."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """What a subclass with no memory of its own wraps, such as a jagged tensor's values. None for other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] if isinstance(part := getattr(tensor, name), Tensor)]
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return [part for part in vars(tensor).values() if isinstance(part, Tensor)]
    return None


def stored_values(tensor: Tensor) -> list[Tensor]:
    """The dense tensors whose memory holds this one's values. Autograd's lazy zeros have none, and reading them from
    a dispatch mode crashes the process."""
    if (inner := inner_tensors(tensor)) is not None:
        return [values for part in inner for values in stored_values(part)]
    if tensor.is_meta or tensor._is_zerotensor():
        return []
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.is_sparse:
        return [tensor._values()]
    if tensor.is_nested:
        return list(tensor.unbind())
    return [tensor if tensor.layout is torch.strided else tensor.values()]


BACKWARD_ENTRY = "_engine_run_backward"  # the Python function through which every backward pass is started


def sequence_number(node: Node) -> int:
    """The node's place in forward. The engine runs the ready node with the highest first."""
    return int(node._sequence_nr())


def next_sequence_number() -> int:
    """The number that this thread's next node will get."""
    return int(torch._C._autograd._get_sequence_nr())


def custom_function(node: Node) -> type | None:
    """The Python autograd.Function that made the node."""
    return getattr(node, "_forward_cls", None)


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    """A jagged tensor's ragged dimension has size -1."""
    shapes = []
    for metadata in node._input_metadata:
        with contextlib.suppress(RuntimeError):  # a nested tensor has none
            shapes.append(tuple(size if isinstance(size, int) else -1 for size in metadata.shape))
    return shapes


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Node) -> list[Tensor]:
    """What the node holds now. Unpacking under checkpointing would rerun the forward, so that never happens."""
    held = []
    for name in _saved_attributes(type(node)):
        with contextlib.suppress(RuntimeError):  # backward has freed them
            if _SHOWS_SAVED:
                held += [each.data for each in _several(getattr(node, name))]
            else:
                held += _several(_unless_hooked(node, name[5:] if custom_function(node) else name[4:]))
    return [data for data in held if isinstance(data, Tensor)]


def saved_without_hook(node: Any, name: str) -> Tensor | None:
    """One that a built-in node has saved, unless reading it would run a hook."""
    if not _SHOWS_SAVED:
        return cast(Tensor | None, _unless_hooked(node, f"_saved_{name}"))
    return None if getattr(node, f"_raw_saved_{name}").unpack_hook else cast(Tensor, getattr(node, f"_saved_{name}"))


_SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # not up to torch 2.9


class _HookWouldRun(Exception):
    pass


def _refuse_calls(frame: object, event: str, argument: object) -> None:
    if event == "call":
        raise _HookWouldRun


@functools.cache
def _say_profiler_is_in_the_way() -> None:
    logging.getLogger(__name__).warning(
        "gradlight: under a Python profiler, this torch cannot show what the graph has saved. So bad labels are not "
        "told from a new task, and a loss term's weight is not known."
    )


def _unless_hooked(node: Node, attribute: str) -> Any:
    """An older torch does not say whether a saved tensor has a hook. So a profile function ends any that begins."""
    if sys.getprofile():  # another's could not be put back
        _say_profiler_is_in_the_way()
        return None
    start, stop = functools.partial(sys.setprofile, _refuse_calls), functools.partial(sys.setprofile, None)
    read = functools.partial(getattr, node, attribute)
    try:
        # Through `map`, no line of Python runs between the three. At one, a signal's handler might begin and be ended.
        _, saved, _ = map(operator.methodcaller("__call__"), (start, read, stop))
        return saved
    except _HookWouldRun:
        return None
    finally:
        sys.setprofile(None)


def _several(saved: Any) -> tuple[Any, ...]:
    return saved if isinstance(saved, tuple) else (saved,)


def running_node() -> Node | None:
    """The node whose backward is running on this thread."""
    return torch._C._current_autograd_node()


OperationMode = TorchDispatchMode  # sees every operation, in backward too, below autograd


FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")  # a module's attributes
MODULE_CALL = "_call_impl"  # the method behind `module(...)`. torch.compile never binds it, as it does `__call__`.


def forward_hook_count(module: nn.Module) -> int:
    return len(module._forward_hooks)


def replica_key(module: nn.Module) -> int:
    """The same for a module and for the copies that DataParallel makes of it, which share its table of hooks."""
    return id(module._forward_hooks)


Cleanups = list[Callable[[], None]]  # a compiled function's wrapper calls these on its way out


def running_compiled_calls() -> Iterator[Cleanups]:
    """This thread's, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "cleanups" in frame.f_locals:
            yield frame.f_locals["cleanups"]


def before_compiled_calls(listener: Callable[[Cleanups], None]) -> contextlib.AbstractContextManager[None]:
    """Tells the listener of each call of a compiled function, which may come from within another."""
    from torch._dynamo import eval_frame

    original, frames = eval_frame._callback_from_stance, torch._C._dynamo.eval_frame

    def from_stance(callback: Any) -> Any:
        if callback is not None:  # `torch.compiler.disable` gives None
            outer = frames.set_eval_frame(None)  # or the listener itself might be compiled
            try:
                for cleanups in itertools.islice(running_compiled_calls(), 1):
                    listener(cleanups)
            finally:
                frames.set_eval_frame(outer)
        return original(callback)

    eval_frame.skip_code(from_stance.__code__)
    functools.update_wrapper(from_stance, original)
    return replaced(eval_frame, "_callback_from_stance", from_stance)


def compilation_start() -> tuple[object, str]:
    """An object and its method, which torch.compile calls before it traces a function. Callbacks that are registered
    with it do not outlast `torch.compiler.reset`."""
    from torch._dynamo import callback_handler

    return callback_handler, "run_start_callbacks"


def allow_for_a_hook() -> None:
    """An older torch compiles a function again for each new hook in it, and gives up after eight times. Ours must not
    use those up."""
    if torch.__version__ < "2.9":
        from torch._dynamo import config

        config.cache_size_limit += 1


def compile_is_off() -> bool:
    """Whether compiled functions only call what they wrap, as under `set_stance("force_eager")`."""
    from torch._dynamo import eval_frame

    return bool(eval_frame._stance.stance == "force_eager")


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Has TorchScript compile calls of the function to this operator."""
    torch.jit._builtins._register_builtin(function, operator)


# How many modes of each kind are on, on this thread.
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def pop_function_modes() -> list[Any]:
    """Takes all of this thread's, and returns them with the innermost last."""
    return [torch._C._pop_torch_function_stack() for _ in range(function_modes())][::-1]


def push_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes() if dispatch_modes() else contextlib.nullcontext()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """On every kind of device."""
    return cast(contextlib.AbstractContextManager[Any], torch._C._DisableAutocast())


def is_tracing() -> bool:
    """Whether operations are being transformed or recorded, by torch.func, torch.jit.trace or torch.export."""
    transformed = torch._C._functorch.peek_interpreter_stack() is not None
    return transformed or torch._C._is_tracing() or torch.compiler.is_compiling()


def eager_only(function: Function) -> Function:
    """torch.compiler.disable, keeping the function's type."""
    return cast(Function, torch.compiler.disable(function))


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, keeping the function's type."""
    return cast(Function, torch.compiler.assume_constant_result(function))


@run_while_tracing
def traces_for_cuda_graphs() -> bool:
    """While torch.compile traces: whether the result will be replayed as CUDA graphs, as with `reduce-overhead`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        backend, "_torchdynamo_orig_callable", None
    ):
        backend = inner
    if (name := getattr(backend, "compiler_name", None)) == "inductor":
        return bool(backend.config.get("triton.cudagraphs", config.triton.cudagraphs))
    return name == "cudagraphs"


def compiled_call(module: nn.Module) -> Any:
    """What calling the module runs since `module.compile()`, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call
