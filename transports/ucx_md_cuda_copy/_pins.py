"""cuMemHostRegister over a range that other libraries may have pinned in part."""

from dataclasses import dataclass, field

from ucx_md import Error, InvalidParamError, cuda, limits
from ucx_md_cuda_copy._calls import record

_PORTABLE_AND_MAPPED, _READ_ONLY = 1 | 2, 8
_OUT_OF_MEMORY, _ALREADY_REGISTERED, _NOT_REGISTERED, _NOT_SUPPORTED = 2, 712, 713, 801


@dataclass(slots=True)
class _Piece:
    address: int
    statuses: list[int] = field(default_factory=list)  # of its register and unregister

    def unregister(self) -> int:
        if self.statuses != [0]:
            return 0
        return record(self.statuses, "cuMemHostUnregister", self.address)


class HostPin:
    """The registrations that we made for one range. Those of other libraries are left alone."""

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []

    def _register(self, start: int, end: int, flags: int) -> int:
        self._pieces.append(piece := _Piece(start))
        status = record(piece.statuses, "cuMemHostRegister_v2", start, end - start, flags)
        if status:
            self._pieces.pop()
        return status

    def _next_foreign(self, start: int, end: int, flags: int) -> int:
        """Find the first byte that is pinned already. The driver can be asked only by trying."""
        while end - start > 1 and not cuda.pinned_range(start):
            middle = (start + end) // 2
            if foreign := cuda.pinned_range(middle):
                middle = max(foreign[0], start + 1)
            if self._register(start, middle, flags):
                end = middle
            else:
                self._pieces[-1].unregister()
                start = middle
        return start

    def cover(self, start: int, end: int, writable: bool) -> None:
        operation = f"pinning {end - start} bytes at {start:#x} for CUDA"
        limits.check_pinnable(operation, start, end - start)
        flags = _PORTABLE_AND_MAPPED | (0 if writable else _READ_ONLY)
        with cuda.context():
            while start < end and (status := self._register(start, end, flags)):
                if foreign := cuda.pinned_range(start):
                    start = foreign[1]
                    continue
                if status == _NOT_SUPPORTED and flags & _READ_ONLY:
                    flags ^= _READ_ONLY  # some GPUs lack it, and `bytes` has writable pages
                    continue
                if status == _ALREADY_REGISTERED:
                    edge = self._next_foreign(start, end, flags)
                    if edge > start and not (status := self._register(start, edge, flags)):
                        start = edge
                        continue
                raise _explain(operation, status, end - start, writable, flags)

    def release(self) -> None:
        """Undo what `cover` did, also after the unmap. Releasing twice is harmless."""
        for piece in self._pieces:
            with cuda.context(address=piece.address):
                status = piece.unregister()
            if status != _NOT_REGISTERED:  # it went with its context
                cuda.check("cuMemHostUnregister", status)


def _explain(operation: str, status: int, length: int, writable: bool, flags: int) -> Error:
    if status == _OUT_OF_MEMORY:
        return limits.ram_exceeded(operation, length)
    try:
        cuda.check(operation, status)
    except Error as error:
        if status not in (1, 304):  # an invalid value, or the kernel's refusal
            return error
        causes = "not all mapped"
        if writable:
            causes += ", read-only (pass access=Access.READ) or a shared mapping of a disk file"
        elif not flags & _READ_ONLY:
            causes += ", or read-only, which this GPU cannot pin (copy needs no registration)"
        return InvalidParamError(f"{error}: the pages are {causes}")
    raise AssertionError(status)
