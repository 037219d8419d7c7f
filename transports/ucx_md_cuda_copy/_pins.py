"""Pin a host range with cuMemHostRegister, around the parts that other libraries have pinned."""

import ctypes

from ucx_md import Error, InvalidParamError, UndoStack, cuda, limits
from ucx_md_cuda_copy._calls import acquire


def _register(undo: UndoStack, start: int, end: int, flags: int) -> int:
    words, address = (start, end - start, flags), ctypes.c_uint64(start)
    return acquire(
        undo, "cuMemHostRegister_v2", *words, inverse="cuMemHostUnregister", address=address
    )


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


def cover(undo: UndoStack, start: int, end: int, writable: bool) -> None:
    """Pin every part of a range that no other library has pinned.

    Closing `undo` unpins those parts, even if the memory has been unmapped since.
    """
    operation = f"pinning {end - start} bytes at {start:#x} for CUDA"
    limits.check_pinnable(operation, start, end - start)
    driver = cuda.driver()
    result, read_only = driver.CUresult, 0 if writable else driver.CU_MEMHOSTREGISTER_READ_ONLY
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP | read_only
    with cuda.context():
        while start < end and (status := _register(undo, start, end, flags)):
            if foreign := cuda.pinned_range(start):
                start = foreign[1]
                continue
            if status == result.CUDA_ERROR_NOT_SUPPORTED and flags & read_only:
                # Some GPUs cannot pin read-only. Try an ordinary pin, which works if the pages
                # themselves are writable, as those of a `bytes` object are.
                flags ^= read_only
                continue
            if status == result.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
                edge = _first_pinned_byte(start, end, flags)
                if edge > start and not (status := _register(undo, start, edge, flags)):
                    start = edge
                    continue
            raise _explain(operation, status, end - start, writable, flags)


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
        elif not flags & cuda.driver().CU_MEMHOSTREGISTER_READ_ONLY:
            causes += ", or read-only, which this GPU cannot pin (copy needs no registration)"
        return InvalidParamError(f"{error}: the pages are {causes}")
    raise AssertionError(status)
