"""A second device on a machine that has only a CPU, with the habits of a GPU that matter to gradlight.

Its tensors are plain ones of torch's spare device type, whose memory is really the host's. So each operation runs its
CPU kernel on aliases. Like CUDA, it has an autograd thread of its own, refuses operations that mix devices, and makes
an asynchronous copy's result valid only once an event says so. It notes each time that CUDA would block the host.

Installing it cannot be undone, and torch may abort when such a process exits. So tests use it through `on_ranks`, whose
processes are killed once they have answered.
"""

import contextlib
import functools
import threading
import traceback
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import backend_registration

import gradlight
from gradlight.stats import transfer

NAME = "second"
POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
_PACKAGE = str(Path(gradlight.__file__).parent)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
aten = torch.ops.aten

log = types.SimpleNamespace(
    waits=[],  # gradlight's lines at which the training thread waited until the device had nothing left to do
    threads=set(),  # those that ran an operation
    strangers=set(),  # the names of threads that used an event without having chosen a device
    updates=0,  # steps of fused optimizers so far
)
_thread = threading.local()
_in_flight = []  # (destination, values) of the asynchronous copies since the last event


def _note_wait():
    ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(_PACKAGE)]
    if ours and threading.current_thread().name != "gradlight-publisher":
        log.waits.append(f"{ours[-1].filename.removeprefix(_PACKAGE)}: {ours[-1].line}")


# Memory


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _point(tensor, storage, like):
    """Gives the tensor this memory, laid out as `like` is. The CPU's kernel for that reads no values."""
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *place)
    return tensor


def _on_host(tensor):
    storage = getattr(tensor.untyped_storage(), "host", None)
    return _point(torch.empty(0, dtype=tensor.dtype), torch.UntypedStorage() if storage is None else storage, tensor)


def _device_storage(host, known):
    storage = known.get(id(host))
    if storage is None or storage.data_ptr() != host.data_ptr():
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
        storage.host, known[id(host)] = host, storage
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. The device has no allocator."""
    return _device_storage(clone(storage.host), {}) if storage.device.type == NAME else clone(storage)


# Operations


def _mapped(function, value):
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    return type(value)([_mapped(function, part) for part in value]) if type(value) in (list, tuple) else function(value)


def _with_numbers_as_tensors(operation, args):
    """A number that torch has wrapped as a tensor arrives unwrapped, and few operations take it so."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return args
    first = next((value for value in args if isinstance(value, torch.Tensor)), None)
    return [
        torch.tensor(value, dtype=torch.result_type(first, value))
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
        else value
        for declared, value in zip(operation._schema.arguments, args, strict=False)
    ]


def _run(operation, *args, **kwargs):
    """Runs the CPU's kernel, and moves what it returns or resizes to the device."""
    log.threads.add(threading.get_ident())
    originals, storages = {}, {}

    def to_host(value):
        if _is_ours(value):
            alias = _on_host(value)
            originals[alias], storages[id(alias.untyped_storage())] = value, value.untyped_storage()
            return alias
        if isinstance(value, torch.UntypedStorage):
            storages[id(value.host)] = value
            return value.host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value in originals:
            return originals[value]
        empty = torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _point(empty, _device_storage(value.untyped_storage(), storages), value)

    args, kwargs = _mapped(to_host, (_with_numbers_as_tensors(operation, args), kwargs))
    result = operation(*args, **kwargs)
    for alias, original in originals.items():
        storage = _device_storage(alias.untyped_storage(), storages)
        if storage is not original.untyped_storage() or alias.shape != original.shape:
            _point(original, storage, alias)
    return _mapped(to_device, result)


def _compute(operation, *args, **kwargs):
    indexing = operation.overloadpacket in (aten.index, aten._index_put_impl_)
    indices = [index for index in args[1] if index is not None] if indexing else []

    def refuse_the_hosts(value):  # CUDA too takes a scalar or an index from the host
        if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim and not any(value is i for i in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got one on the cpu")

    _mapped(refuse_the_hosts, (args, kwargs))
    if any(i.is_cpu or i.dtype is torch.bool for i in indices) if indexing else _READS & set(operation.tags):
        _note_wait()
    log.updates += operation.__name__.startswith("_fused_")
    return _run(operation, *args, **kwargs)


def _copy(source, destination, non_blocking=False):
    into, values = (_on_host(each) if _is_ours(each) else each for each in (destination, source))
    if destination.is_cpu and non_blocking:
        _in_flight.append((into, values.clone()))
        into.fill_(113)  # as yet, it holds anything
        return destination
    if not non_blocking and source.is_cpu != destination.is_cpu:
        _note_wait()
    into.copy_(values)
    return destination


def _to_copy(tensor, **options):
    """torch's own would ask for pinned memory."""
    device = options.get("device") or tensor.device
    layout = options.get("memory_format") or torch.preserve_format
    made = torch.empty_like(tensor, dtype=options.get("dtype"), device=device, memory_format=layout)
    return _copy(tensor, made, options.get("non_blocking", False))


class Event:
    """The device runs a whole update behind the host: an event is reached when the next update has been queued."""

    def __init__(self, device):
        self._copies, self._recorded_at = [], None

    def record(self, stream=None):
        self._copies, self._recorded_at = _in_flight[:], log.updates
        _in_flight.clear()

    def query(self):
        return log.updates > self._recorded_at and self._finish()

    def synchronize(self):
        if self._copies and log.updates == self._recorded_at:
            _note_wait()
        self._finish()

    def _finish(self):
        if not getattr(_thread, "has_device", False):
            log.strangers.add(threading.current_thread().name)
        for destination, values in self._copies:
            destination.copy_(values)
        self._copies = []
        return True


class _Module(getattr(backend_registration, "_DummyBackendModule", object)):
    """`torch.second`. The device draws its random numbers from the host's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return contextlib.nullcontext()


def _collective(original):
    @functools.wraps(original)
    def on_aliases(*args, **kwargs):
        args = _mapped(lambda t: _on_host(t.detach()) if _is_ours(t) else t, args)
        return original(*args, **kwargs)

    return on_aliases


@functools.cache
def install():
    """Returns the device."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    log.libraries = everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_compute, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # autocast casts nothing
    own.impl("_copy_from", _copy, "PrivateUse1")
    own.impl("_to_copy", _to_copy, "PrivateUse1")
    # Without a kernel of the device's own, these would be made of others, or refused.
    for operation in (aten.convolution, aten.convolution_backward, aten.native_layer_norm):
        own.impl(operation.default, functools.partial(_compute, operation.default), "PrivateUse1")
    torch.UntypedStorage.clone = _clone_storage
    torch.Event = Event
    torch.accelerator.current_stream = lambda device=None: None
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: setattr(_thread, "has_device", True)
    torch.accelerator.set_device_index(0)
    for name in ("all_reduce", "broadcast"):
        setattr(dist, name, _collective(getattr(dist, name)))
    transfer.ASYNCHRONOUS.add(NAME)
    return torch.device(NAME, 0)
