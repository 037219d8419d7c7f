"""Inject driver failures. Each one hits whichever thread makes that call next."""

import itertools
import random

import ucx_md
import ucx_md_host
from doubles import sim_cuda
from ucx_md import cuda

OUT_OF_MEMORY, UNKNOWN = 2, 999

# Only calls that acquire something are made to fail, because a failed release has no remedy.
_ALLOCATING = ("cuMemAlloc", "cuMemCreate", "cuMemHostRegister")
_OTHERS = (
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle",
    "cuMemAddressReserve",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemMap",
    "cuMemSetAccess",
)
_FROM_C = ("cuMemcpyAsync", "cuEventCreate", "cuEventRecord", "cuLaunchKernel")

_armed: dict[str, int] = {}
injected: list[str] = []
survived: list[str] = []


def _strike(function: str) -> None:
    cuda.check(function, _armed.pop(function, 0))


class FlakyHost(ucx_md_host.HostDomain):
    name = "flaky"

    def pin(self, span, access):
        _strike("mlock")
        return super().pin(span, access)


def install() -> None:
    """Wrap `cuda.call` so that it can fail, because the real driver cannot be told to."""
    call = cuda.call

    def failing(function, *args):
        _strike(function)
        return call(function, *args)

    cuda.call = failing


def inject(rng: random.Random) -> None:
    function = rng.choice(("mlock", *_ALLOCATING, *_OTHERS, *_FROM_C * sim_cuda.active()))
    full = function in _ALLOCATING and rng.random() < 0.5
    status = OUT_OF_MEMORY if full else UNKNOWN
    injected.append(function)
    # The double can fail inside the driver. Some failures still go through the wrapper that a real
    # GPU needs, so that the wrapper is tested too.
    if function in _FROM_C or (sim_cuda.active() and function != "mlock" and rng.random() < 0.7):
        sim_cuda.fail(function, status)
    else:
        _armed[function] = status


def clear() -> None:
    _armed.clear()
    if sim_cuda.active():
        sim_cuda.clear_failures()


def persist(function, *args, **keywords):
    """Repeat a call for as long as it meets injected failures, here or in the exporter."""
    for attempt in itertools.count():
        try:
            return function(*args, **keywords)
        except ucx_md.Error as error:
            ours = isinstance(error, ucx_md.OutOfMemoryError) or "CUDA_ERROR_UNKNOWN" in str(error)
            if not ours or attempt == 20:
                raise
            survived.append(function.__name__)
