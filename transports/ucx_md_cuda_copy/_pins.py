"""Pin a host range with cuMemHostRegister, around the parts that other libraries have pinned."""

from typing import Any

from ucx_md import Error, InvalidParamError, UndoStack, cuda, limits
from ucx_md_cuda_copy._shim import lib

_PORTABLE_AND_MAPPED, _READ_ONLY = 1 | 2, 8  # CU_MEMHOSTREGISTER_*
_FOR_READING = _PORTABLE_AND_MAPPED | _READ_ONLY
_make, _unmake = lib.md_host_pin_make, lib.md_host_pin_release


def _register(undo: UndoStack, start: int, end: int, flags: int) -> int:
    """Pin a range in the current context, and return the driver's status."""
    status: int = undo.call(_make, start, end - start, flags, undo=_release).status
    return status


def _release(pin: Any) -> None:
    if status := _unmake(pin):
        cuda.check("cuMemHostUnregister", status)


def _first_pinned_byte(start: int, end: int, flags: int) -> int:
    """Find the first byte of a range that is pinned already.

    The driver has no query for a range, so this bisects: it tries to pin the lower half, and unpins
    that again at once.
    """
    while end - start > 1 and not cuda.pinned_range(start):
        middle = (start + end) // 2
        if foreign := cuda.pinned_range(middle):
            middle = max(foreign[0], start + 1)
        with UndoStack() as trial:
            refused = _register(trial, start, middle, flags)
            trial.close()
        start, end = (start, middle) if refused else (middle, end)
    return start


def pin(start: int, length: int, writable: bool) -> UndoStack:
    """Pin every part of a range that no other library has pinned.

    Closing the result unpins those parts, even if the memory has been unmapped since.
    """
    limits.check_pinnable("pinning memory for CUDA", start, length)
    undo, flags = UndoStack(), _PORTABLE_AND_MAPPED if writable else _FOR_READING
    # Use `try` here, not `with`. An interrupt just after a `with` block would leave the pin alive
    # for as long as the traceback, and a pin that the cache does not know of can go stale unseen.
    try:
        # Most threads have a context, and most ranges have no pin yet, so try the plain call first.
        # This is `_register`, written out, as each Python call shows in the cost of a small pin.
        if status := undo.call(_make, start, length, flags, undo=_release).status:
            _recover(undo, status, start, start + length, flags)
    except BaseException:
        undo.close()
        raise
    return undo


def _recover(undo: UndoStack, status: int, start: int, end: int, flags: int) -> None:
    """Pin a range after the plain call has failed with `status`, or raise the reason."""
    writable = not flags & _READ_ONLY
    operation, result = (
        f"pinning {end - start} bytes at {start:#x} for CUDA",
        cuda.driver().CUresult,
    )
    with cuda.context():
        if status in (result.CUDA_ERROR_INVALID_CONTEXT, result.CUDA_ERROR_CONTEXT_IS_DESTROYED):
            status = _register(undo, start, end, flags)
        while status:
            if foreign := cuda.pinned_range(start):
                start = foreign[1]
            elif status == result.CUDA_ERROR_NOT_SUPPORTED and flags & _READ_ONLY:
                # Some GPUs cannot pin read-only. Try an ordinary pin, which works if the pages
                # themselves are writable, as those of a `bytes` object are.
                flags ^= _READ_ONLY
            elif (
                status == result.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                and (edge := _first_pinned_byte(start, end, flags)) > start
                and not (status := _register(undo, start, edge, flags))
            ):
                start = edge
            else:
                raise _explain(operation, status, end - start, writable, flags)
            status = _register(undo, start, end, flags) if start < end else 0


def _explain(operation: str, status: int, length: int, writable: bool, flags: int) -> Error:
    result = cuda.driver().CUresult
    if status == result.CUDA_ERROR_OUT_OF_MEMORY:
        return limits.ram_exceeded(operation, length)
    try:
        cuda.check(operation, status)
    except Error as error:
        if status not in (result.CUDA_ERROR_INVALID_VALUE, result.CUDA_ERROR_OPERATING_SYSTEM):
            return error
        causes = "not all mapped"
        if writable:
            causes += ", read-only (pass access=Access.READ) or a shared mapping of a disk file"
        elif not flags & _READ_ONLY:
            causes += ", or read-only, which this GPU cannot pin (copy needs no registration)"
        return InvalidParamError(f"{error}: the pages are {causes}")
    raise AssertionError(status)
