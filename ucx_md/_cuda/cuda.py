"""The CUDA driver: loading it, checked calls, contexts and pointer queries."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ucx_md._base import limits, loading
from ucx_md._base.errors import (
    DriverError,
    Error,
    InvalidParamError,
    NoDeviceError,
    OutOfMemoryError,
    UnsupportedError,
)
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._base.types import MemInfo, MemoryType, device_index
from ucx_md._cuda import constants
from ucx_md._native import core
from ucx_md._native.api import ffi, lib

_FORKED = (
    "CUDA was initialised before this process was forked, and cannot be used in it; "
    "start processes with the spawn or forkserver method"
)

# The driver opens descriptors as it starts, more with each GPU, and documents neither how many nor
# a status for their lack. It may remember a failed start for good, so with fewer than `_TOO_FEW`
# free it is not tried. With fewer than `_PLENTY`, a vague failure is put down to their lack.
_TOO_FEW, _PLENTY = 16, 256

_counts: dict[int, int] = {}  # of the GPUs, by the generation of the process that started CUDA
_failure: str | None = None
_bindings: Any = None


def device_count() -> int:
    """Start the driver and count its GPUs, or raise `NoDeviceError` with the reason.

    A lack of file descriptors may pass, so it raises `OutOfMemoryError`, and is not remembered.
    """
    global _failure
    generation = core.generation()
    if generation not in _counts:
        if _counts or _failure:
            raise NoDeviceError(_failure or _FORKED)
        try:
            _counts[generation] = loading.load(_start)
        except NoDeviceError as error:
            limits.require_descriptors("starting CUDA", 1)
            _failure = str(error)
            raise
    return _counts[generation]


def _start() -> int:
    problem = lib.md_cuda_load()
    if problem:
        raise NoDeviceError(f"no usable NVIDIA driver: {ffi.string(problem).decode()}")
    core.fill_standard_descriptors()
    limits.require_descriptors("starting CUDA", 2 if lib.md_cuda_running() else _TOO_FEW)
    count = ffi.new("int *")
    status = lib.md_cuda_start(count)
    if status == constants.NOT_INITIALIZED:
        raise NoDeviceError(_FORKED)
    if status in (constants.OUT_OF_MEMORY, constants.OPERATING_SYSTEM, constants.UNKNOWN):
        limits.require_descriptors(f"starting CUDA ({_status_name(status)})", _PLENTY)
    if status:
        raise NoDeviceError(f"the NVIDIA driver finds no GPU: cuInit gave {_status_name(status)}")
    return int(count[0])


def driver() -> Any:
    """Return `cuda.bindings.driver`, initialised, or raise as `device_count` does."""
    global _bindings
    if core.generation() not in _counts or _bindings is None:
        _bindings = loading.load(_load_bindings)
    return _bindings


def _load_bindings() -> Any:
    device_count()  # first, because importing the bindings takes tens of milliseconds
    limits.require_descriptors("loading cuda-python", 2)
    try:
        bindings = loading.import_module("cuda.bindings.driver")
        bindings.cuInit(0)  # their first call looks up the driver's functions
    except (ImportError, RuntimeError) as error:
        reraise_interrupt(error)
        raise NoDeviceError(f"cuda-bindings does not load: {error}") from error
    return bindings


def _status_name(status: int) -> str:
    name = lib.md_cuda_status_name(status)
    return str(ffi.string(name).decode()) if name else f"CUDA status {status}"


def check(operation: str, status: int) -> None:
    """Unless the driver's `status` is success, raise an error that names `operation`."""
    if not status:
        return
    message = f"{operation} failed with {_status_name(status)}"
    if status == constants.OUT_OF_MEMORY:
        raise limits.exceeded(operation, "gpu", None, None, None)
    if status == constants.NOT_SUPPORTED:
        raise UnsupportedError(f"{message}: this GPU or driver cannot do it")
    raise DriverError(message, code=status)


def call(function: str, *args: object) -> Any:
    """Call the driver's `function`, by name, with `args`, and return what follows the status.

    That is nothing, a value or a tuple. A failure is an `OutOfMemoryError`, an `UnsupportedError`,
    or a `DriverError` whose `code` is the status.
    """
    status, *values = getattr(driver(), function)(*args)
    check(function, int(status))
    return values[0] if len(values) == 1 else tuple(values) or None


def attribute(name: str, device: int) -> int:
    """Read the attribute `name`, less its prefix `CU_DEVICE_ATTRIBUTE_`, of the GPU `device`.

    It is 0 if the bindings or the driver do not know it.
    """
    key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", None)
    status, value = (1, 0) if key is None else driver().cuDeviceGetAttribute(key, device)
    return 0 if status else int(value)


def context(
    device: int | None = None, *, address: int = 0
) -> contextlib.AbstractContextManager[int]:
    """Make a context current for a `with` block, which receives the device's ordinal.

    It is the context that owns `address`, if any; else the thread's own, if that is on
    `device`; else the primary context of `device`, or of the first GPU in use. Calls in the
    block do not break a graph capture, and the thread is left as it was.
    """
    count = device_count()
    if device is not None and device_index(device) >= count:
        raise InvalidParamError(f"there is no GPU {device}: this process sees {count}")
    return core.CudaScope(-1 if device is None else device, address)


@contextlib.contextmanager
def no_context() -> Iterator[None]:
    """Leave the thread without a context for a `with` block. This never starts the driver."""
    popped = core.UndoStack()
    try:
        while popped.call(lib.md_cuda_pop, undo=lib.md_cuda_push):
            pass
        yield
    finally:
        popped.close()


def undo_stack(outer: core.UndoStack, device: int) -> core.UndoStack:
    """Return a new stack, which is closed in a GPU's context when `outer` is closed."""
    inner = core.UndoStack()

    def close() -> None:
        # After a fault every call fails, and there is nothing left to undo.
        with contextlib.suppress(Error), context(device):
            inner.close()

    outer.push(close)
    return inner


def watch_context(context: int) -> Callable[[], bool]:
    """Return a function that tells whether a context has been destroyed or reset since this call.

    Its events, streams and allocations are then gone, and their handles may be someone else's.
    """
    known = lib.md_cuda_context_id(context)
    return lambda: bool(lib.md_cuda_context_id(context) != known)


def create(
    stack: core.UndoStack, function: str, *args: object, undo: Callable[..., Any], vmm: bool = False
) -> Any:
    """Like `call` for a function that returns one value, and record `undo(value)` if it works.

    The undo is left out if the value has gone with the current context. Pass `vmm` for the handles
    and addresses of virtual memory management, which belong to no context.
    """
    gone = watch_context(0 if vmm else int(call("cuCtxGetCurrent")))
    status, value = stack.call(
        getattr(driver(), function), *args, undo=lambda made: made[0] or gone() or undo(made[1])
    )
    check(function, int(status))
    return value


def to_bytes(structure: Any, size: int) -> bytes:
    """Return the bytes of a cuda-python structure, whose own accessors may stop at a zero byte."""
    return bytes(ffi.buffer(ffi.cast("char *", structure.getPtr()), size))


def uuid(device: int) -> bytes:
    return to_bytes(call("cuDeviceGetUuid", device), constants.UUID_BYTES)


def bus_id(device: int) -> str:
    """Return a GPU's PCI address, as sysfs spells it."""
    text: bytes = call("cuDeviceGetPCIBusId", 32, device)
    return text.partition(b"\0")[0].decode().lower()[-12:]


def identify(address: int, length: int) -> MemInfo | None:
    """Describe `length` bytes of GPU or managed memory at `address`; None for any other memory.

    This never starts the driver.
    """
    found = ffi.new("md_pointer *")
    if not lib.md_cuda_running() or lib.md_cuda_pointer(address, found) or not found.on_device:
        return None
    base, end = found.start, found.end
    following = ffi.new("md_pointer *")
    # VMM memory has no context, and consists of chunks that each report their own range. Follow the
    # adjacent chunks until they cover the requested length.
    while end < address + length and not found.context:
        if lib.md_cuda_pointer(end, following) or not following.on_device or following.context:
            break
        end = following.end
    return MemInfo(
        address=address,
        length=length,
        mem_type=MemoryType.CUDA_MANAGED if found.managed else MemoryType.CUDA,
        device=found.device,
        base_address=base,
        alloc_length=end - base,
    )


def reservation_end(address: int) -> int:
    """Return the end of the address reservation around VMM memory, or 0 for any other memory."""
    found = ffi.new("md_pointer *")
    if lib.md_cuda_pointer(address, found) or not found.on_device or found.context:
        return 0
    known = driver().CUpointer_attribute
    keys = [known.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, known.CU_POINTER_ATTRIBUTE_RANGE_SIZE]
    with context(found.device):
        return sum(map(int, call("cuPointerGetAttributes", len(keys), keys, address)))


def buffer_id(address: int) -> int:
    """Return the id of the allocation at an address, or 0. This never starts the driver."""
    return int(lib.md_cuda_buffer_id(address)) if lib.md_cuda_running() else 0


def pinned_range(address: int) -> tuple[int, int] | None:
    """Return the start and end of the host pin, made by any library, that contains `address`.

    It is None if there is no such pin. This never starts the driver.
    """
    found = ffi.new("md_pointer *")
    if not lib.md_cuda_running() or lib.md_cuda_pointer(address, found) or not found.known:
        return None
    return found.start, found.end


def out_of_memory(operation: str, requested: int, device: int | None) -> OutOfMemoryError:
    """Return the error for an `operation` that found no `requested` bytes on the GPU `device`."""
    with context(device) as ordinal:
        free, total = call("cuMemGetInfo")
    return limits.exceeded(f"{operation} on GPU {ordinal}", "gpu", requested, free, total)
