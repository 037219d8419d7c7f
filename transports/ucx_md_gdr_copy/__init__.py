"""The gdr_copy domain: GPU memory mapped for the CPU, through GDRCopy."""

import errno
import os
import weakref
from collections.abc import Callable, Iterator

import pygdrcopy
import ucx_md
from ucx_md import cuda, limits, options
from ucx_md_gdr_copy import _bar1

__all__ = ["GdrCopyDomain"]

Pins = tuple[pygdrcopy.Pin, ...]

_ALLOCATION_ALIGNMENT = 256
_AUTO: tuple[bool, ...] = (False,)
_NEEDS_GPU_DIRECT = (
    "the GPU must support GPUDirect RDMA, and the memory must come from cudaMalloc, "
    "or from cuMemCreate with gpuDirectRDMACapable"
)
_STARTS_IN_A_GAP = (
    "dma-buf cannot export a page that starts between small allocations; "
    "put the data in an allocation of 2 MiB or more"
)


def _parse_pcie(name: str, value: object) -> tuple[bool, ...]:
    """Return the values of `force_pcie` to try, in order."""
    word = str(value).strip().lower()
    if word in ("try", "auto"):
        return (True, False) if word == "try" else _AUTO
    try:
        return (options.parse_bool(name, value),)
    except ucx_md.InvalidParamError:
        raise ucx_md.InvalidParamError(f"{name}={value!r}: use yes, no, try or auto") from None


def _parse_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ucx_md.InvalidParamError(f"{name}={value!r}: use the path of libgdrapi.so.2")
    return os.fsdecode(value)


class GdrCopyDomain(ucx_md.MemoryDomain):
    """Serves `read` and `write` of CUDA memory. A region's handle is a tuple of `pygdrcopy.Pin`.

    - `use_pcie`: on a machine with a coherent link between CPU and GPU, "yes" takes the PCIe path
      or fails, "try" falls back, and "no" and "auto", the default, leave it to the driver. "yes" is
      refused at once unless dma-buf is in use, or library and module are 2.5 or later and the
      module is persistent and was built with that path. On a machine with no such link it may still
      fail at a pin.
    - `library`: the path of libgdrapi.so.2.

    A pin covers the request, widened to `reg_alignment`, and never the whole allocation. When BAR1
    is full, idle regions are evicted and the pin is tried again; then comes `OutOfMemoryError` with
    the limit "bar1", and NVML's figures where NVML loads. There are no keys, because a mapping is
    of use only in its own process.

    On gdrdrv, a libgdrapi context has handles for 2**32 host pages (16 TiB) of pins in all. The
    domain then opens another, and the old one closes with its last pin.

    On dma-buf, each pin holds a descriptor, which a forked child drops. The library cannot export a
    host page that starts in a gap between small `cudaMalloc`s, so a buffer that starts later in
    that same page is refused. A framework's tensors have no such gaps.
    """

    name = "gdr_copy"

    def __init__(
        self,
        *,
        use_pcie: bool | str | None = None,
        library: str | os.PathLike[str] | None = None,
    ) -> None:
        self._pcie = options.resolve("use_pcie", use_pcie, _parse_pcie, _AUTO, domain="gdr_copy")
        self._path = options.resolve("library", library, _parse_path, None, domain="gdr_copy")
        try:
            self._gdr = pygdrcopy.Gdr(self._path)
        except pygdrcopy.UnavailableError as error:
            reason = str(error)
            if error.errno != errno.ELIBACC:
                # The library loaded but did not open. Its dma-buf back end needs CUDA, so a missing
                # driver may be the real cause.
                try:
                    cuda.driver()
                except ucx_md.NoDeviceError as deeper:
                    reason += f". Also, {deeper}"
            raise ucx_md.NoDeviceError(reason) from error
        try:
            cuda.driver()
            if not self._gdr.supports_force_pcie:
                if self._pcie == (True,):
                    raise _no_pcie(self._gdr)
                self._pcie = _AUTO
        except BaseException:
            self._gdr.close()
            raise
        # Contexts that have run out of handles. Each lives for as long as its pins do.
        self._retired: list[weakref.ref[pygdrcopy.Gdr]] = []

    def describe(self) -> ucx_md.MdAttr:
        device = frozenset({ucx_md.MemoryType.CUDA})
        return ucx_md.MdAttr(
            flags=ucx_md.MdFlag.REG,
            reg_mem_types=device,
            cache_mem_types=device,
            access_mem_types=device,
            reg_alignment=self._gdr.page_size,
        )

    def shutdown(self) -> None:
        for gdr in filter(None, [self._gdr, *(retired() for retired in self._retired)]):
            gdr.close()

    def pin(self, span: ucx_md.Span, access: ucx_md.Access) -> Pins:
        # Pin each allocation, and each chunk of VMM memory, by itself, because one pin that crosses
        # them is not reliable.
        pins: list[pygdrcopy.Pin] = []
        covered, page = 0, self.attr.reg_alignment
        try:
            for part in _allocations(span, page):
                start, length = ucx_md.align_ptr_range(part.address, part.length, page)
                start, end = max(start, covered), start + length
                with cuda.context(part.device, address=part.address) as device:
                    _synchronize_copies(part.address)
                    if start < end:
                        self._map(pins, start, end - start, device)
                covered = end
        except BaseException:
            self.unpin(tuple(pins))
            raise
        return tuple(pins)

    def _md_check_device_pin(self, span: ucx_md.Span, room: int) -> None:
        """Raise what would stop `pin`, if it needs `room` more bytes of BAR1. This pins nothing."""
        operation = f"the gdr_copy mapping of {span.length} bytes at {span.address:#x}"
        dmabuf, page = self._gdr.driver_version is None, self.attr.reg_alignment
        for part in _allocations(span, page):
            if dmabuf and cuda.identify(part.address & -page, 1) is None:
                raise ucx_md.UnsupportedError(f"{operation} would fail: {_STARTS_IN_A_GAP}")
            if not dmabuf and not _is_rdma_capable(part.address):
                raise ucx_md.UnsupportedError(f"{operation} would fail: {_NEEDS_GPU_DIRECT}")
        free, total = _bar1.room(span.device or 0) if room > 0 else (None, None)
        if free is not None and free < room:
            raise limits.exceeded(operation, "bar1", span.length, free, total)

    def _map(self, pins: list[pygdrcopy.Pin], address: int, length: int, device: int) -> None:
        """Add a mapped pin to `pins`, trying each path that `use_pcie` allows.

        The pin joins the list before it is mapped, so that the caller closes it after an interrupt.
        """
        before = len(pins)
        for force_pcie in self._pcie:
            try:
                pins.append(self._pin(address, length, force_pcie))
                pins[-1].map()
                return
            except pygdrcopy.Error as error:
                failure = error
            if len(pins) > before:
                pins.pop().close()
        raise self._explain(failure, address, length, device) from failure

    def _pin(self, address: int, length: int, force_pcie: bool) -> pygdrcopy.Pin:
        """Pin in the current context, or in a new one if that has run out of handles."""
        while True:
            gdr = self._gdr
            try:
                return gdr.pin(address, length, force_pcie=force_pcie)
            except pygdrcopy.Error as error:
                if error.errno != errno.EOVERFLOW or gdr.driver_version is None:
                    raise
            # Threads that race here may each open a context. That is harmless, and needs no lock.
            self._retired.append(weakref.ref(self._gdr))
            self._gdr = pygdrcopy.Gdr(self._path)

    def _explain(
        self, error: pygdrcopy.Error, address: int, length: int, device: int
    ) -> ucx_md.Error:
        operation = f"the gdr_copy mapping of {length} bytes at {address:#x} on GPU {device}"
        dmabuf = self._gdr.driver_version is None
        reopening = isinstance(error, pygdrcopy.UnavailableError)
        if (dmabuf or reopening) and _out_of_descriptors():
            return limits.descriptors_exceeded(operation)
        if reopening:
            return ucx_md.NoDeviceError(f"{operation} needs a new GDRCopy context: {error}")
        free, total = _bar1.room(device)
        # The dma-buf back end may pass on a CUresult in place of an errno.
        no_memory = cuda.driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY
        exhausted = error.errno == errno.ENOMEM or (dmabuf and error.errno == no_memory)
        if exhausted or (free is not None and free < length):
            return limits.exceeded(operation, "bar1", length, free, total)
        if dmabuf and cuda.identify(address, 1) is None:
            advice = _STARTS_IN_A_GAP
        elif dmabuf and error.errno == errno.ENOTSUP:
            advice = "this GPU cannot map a dma-buf for the CPU; load gdrdrv"
        elif self._pcie == (True,):
            advice = "use_pcie=yes needs a coherent platform; use try"
        else:
            advice = _NEEDS_GPU_DIRECT
        return ucx_md.DriverError(f"gdr_copy {error}; {advice}", code=error.errno)

    def unpin(self, handle: Pins) -> None:
        # The stack closes every pin, even if closing one of them fails or is interrupted.
        undo = ucx_md.UndoStack()
        for pin in handle:
            undo.push(pin.close)
        try:
            undo.close()
        except pygdrcopy.Error as error:
            raise _translate(error) from error

    def cpu_read(self, handle: Pins, address: int, into: memoryview) -> None:
        _copy(pygdrcopy.Pin.read_into, handle, address, into)

    def cpu_write(self, handle: Pins, address: int, data: memoryview) -> None:
        _copy(pygdrcopy.Pin.write, handle, address, data)


def _no_pcie(gdr: pygdrcopy.Gdr) -> ucx_md.Error:
    if gdr.version < (2, 5):
        needs, found = "libgdrapi 2.5", gdr.version
    else:
        needs = "gdrdrv 2.5, in persistent mode and built against NVIDIA's driver 570 or later"
        found = gdr.driver_version or gdr.version
    return ucx_md.InvalidParamError(
        f"use_pcie=yes needs {needs}, and this {found[0]}.{found[1]} does not offer it; "
        "upgrade it, or use try"
    )


def _allocations(span: ucx_md.Span, page: int) -> Iterator[ucx_md.Span]:
    """Yield the part of a span that lies in each GPU allocation.

    The span is rounded out to pages, so its first and last page may include other allocations,
    and gaps between them.
    """
    address, end = span.address, span.address + span.length
    gap = address
    while address < end:
        info = cuda.identify(address, 1)
        if info is None or info.mem_type is not ucx_md.MemoryType.CUDA:
            address += _ALLOCATION_ALIGNMENT - address % _ALLOCATION_ALIGNMENT
            if address - gap >= page:
                raise ucx_md.InvalidParamError(
                    f"gdr_copy cannot register {span.length} bytes at {span.address:#x}: "
                    f"there is no GPU allocation at {gap:#x}"
                )
            continue
        gap = min(info.base_address + info.alloc_length, end)
        yield ucx_md.Span(address, gap - address, device=info.device)
        address = gap


def _is_rdma_capable(address: int) -> bool:
    attribute = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    return bool(cuda.call("cuPointerGetAttribute", attribute, address))


def _synchronize_copies(address: int) -> None:
    """Make the driver's synchronous copies to an allocation complete before they return."""
    attribute = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
    try:
        cuda.call("cuPointerSetAttribute", 1, attribute, address)
    except ucx_md.UnsupportedError:
        # VMM memory has no such attribute. The context has a flag with the same effect, but that
        # would change the whole application's copies.
        pass
    except ucx_md.DriverError as error:
        # An invalid address is harmless: another thread may have just freed a neighbouring
        # allocation in the same page.
        if error.code != cuda.driver().CUresult.CUDA_ERROR_INVALID_VALUE:
            raise


def _copy(move: Callable[..., None], pins: Pins, address: int, data: memoryview) -> None:
    """Call `move(pin, offset, part)` for each pin's part of `data`, if the pins cover all of it."""
    parts, done = [], 0
    for pin in pins:
        offset = address + done - pin.address
        if 0 <= offset < pin.length and done < len(data):
            part = data[done : done + pin.length - offset]
            parts.append((pin, offset, part))
            done += len(part)
    if done < len(data):
        raise ucx_md.InvalidParamError(
            f"gdr_copy found no GPU allocation to map at {address + done:#x}"
        )
    try:
        for pin, offset, part in parts:
            move(pin, offset, part)
    except (pygdrcopy.Error, ValueError) as error:
        raise _translate(error) from error


def _out_of_descriptors() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno is None:  # not the system's, such as a signal handler's TimeoutError
            raise
        return error.errno == errno.EMFILE
    return False


def _translate(error: pygdrcopy.Error | ValueError) -> ucx_md.Error:
    # A ValueError means a misuse, such as a copy through a pin that another thread has just closed.
    if not isinstance(error, pygdrcopy.Error):
        return ucx_md.InvalidParamError(f"gdr_copy {error}")
    if error.errno == errno.ESTALE:
        return ucx_md.StaleError(f"gdr_copy {error}")
    return ucx_md.DriverError(f"gdr_copy {error}", code=error.errno)
