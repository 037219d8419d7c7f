"""The `ib` domain: memory regions for RDMA, through libibverbs."""

import errno
import os
import struct
from dataclasses import dataclass, replace

import ucx_md
from ucx_md import Access, MdFlag, MemoryType, options
from ucx_md_ib import _devices, _regions
from ucx_md_ib._devices import ProtectionDomain
from ucx_md_ib._regions import MemoryRegion, RefusalError
from ucx_md_ib._verbs import ffi, lib

__all__ = ["IbDomain"]

_KEY = struct.Struct("<I")
_PEERMEM = (
    "/sys/module/nvidia_peermem/version",
    "/sys/module/nv_peer_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
)


@dataclass(frozen=True, slots=True)
class PeerRegion:
    """An unpacked key's handle."""

    rkey: int


class IbDomain(ucx_md.MemoryDomain):
    """Registers memory in one protection domain (PD) of one RDMA device.

    - `device`: its name; by default the first device with an active port.
    - `keep_idle`: whether regions with remote rights, and regions of GPU memory, are cached too.
      Such regions may then be shared and merged, so a key may reach more memory than was asked for,
      and goes on working after `close()`, until eviction or `flush()`.
    - `relaxed_ordering`: whether the device may reorder its writes to a region on the PCIe bus.
      Regions with `REMOTE_ATOMIC` stay strictly ordered. A kernel or device without the feature
      ignores it; a libibverbs without it makes `open_domain` raise.
    - `pd`: the address of an `ibv_pd` to adopt, in place of making one.
    - `cmd_fd`, `pd_handle`: the descriptor and handle of a PD to adopt, which another copy of
      libibverbs made. Only mlx5 implements libibverbs' import calls; with other providers the
      domain registers on a duplicate of `cmd_fd`, and has no `pd` to offer.

    An adopted PD stays the caller's, who closes the registrations and the domain before freeing it.

    A buffer over the device's `max_mr_size`, which is `attr.max_reg`, becomes several regions, each
    with its own keys. A region with a memory window bound to it cannot be released: `close()` then
    logs a warning, and the key goes on working.

    `rkey_unpack` of a key from `mkey_pack` gives a peer the `address`, `length` and `handle.rkey`.
    A key that was packed for part of a region still reaches all of it.
    """

    name = "ib"
    _md_host_pin = "rdma"  # tells the core what its host pins do
    _exporter: ucx_md.MemoryDomain | None = None
    _closed = False

    def __init__(
        self,
        *,
        device: str | None = None,
        keep_idle: bool | str | None = None,
        relaxed_ordering: bool | str | None = None,
        pd: int | None = None,
        cmd_fd: int | None = None,
        pd_handle: int | None = None,
    ) -> None:
        self.cache_remote = options.resolve(
            "keep_idle", keep_idle, options.parse_bool, False, domain="ib"
        )
        self._relaxed = options.resolve(
            "relaxed_ordering", relaxed_ordering, options.parse_bool, False, domain="ib"
        )
        if (cmd_fd is None) != (pd_handle is None) or (pd is not None and cmd_fd is not None):
            raise ucx_md.InvalidParamError(
                "to adopt a protection domain, pass either pd, or both cmd_fd and pd_handle"
            )
        self._adopted = pd is not None or cmd_fd is not None
        self._pds: dict[int, ProtectionDomain] = {}
        opened = ProtectionDomain()
        try:
            if pd is not None:
                opened.adopt(_number("pd", pd, 64))
                if not _regions.takes_regions(opened):
                    raise ucx_md.InvalidParamError(
                        f"pd={pd:#x} is no live ibv_pd; pass the address that ibv_alloc_pd gave"
                    )
            elif cmd_fd is not None and pd_handle is not None:
                opened.adopt_handle(
                    _number("cmd_fd", cmd_fd, 31), _number("pd_handle", pd_handle, 32)
                )
                if not _regions.takes_regions(opened):
                    raise _devices.not_a_pd(cmd_fd, pd_handle)
            else:
                device = options.resolve("device", device, _name, None, domain="ib")
                opened.allocate(device)
            if device not in (None, opened.device):
                raise ucx_md.InvalidParamError(
                    f"the protection domain is on {opened.device}, not on {device}"
                )
            if self._relaxed and not lib.md_verbs_has_optional_access():
                raise ucx_md.UnsupportedError(
                    "relaxed_ordering needs ibv_reg_mr_iova2, which this libibverbs lacks; "
                    "install a newer rdma-core, or leave the option out"
                )
            self._device = opened.device
            self._max_reg = opened.max_mr_size()
            self._dmabuf = _regions.takes_dmabufs(opened)
            self._peermem = any(map(os.path.exists, _PEERMEM))
            self.name = f"ib:{opened.device}"
            self._pds[os.getpid()] = opened
        except BaseException:
            opened.close()
            raise

    @classmethod
    def instances(cls) -> list[str]:
        try:
            return _devices.device_names()
        except ucx_md.NoDeviceError:
            return []

    def describe(self) -> ucx_md.MdAttr:
        host = frozenset({MemoryType.HOST})
        types = host | {MemoryType.CUDA} if self._dmabuf or self._peermem else host
        flags = MdFlag.REG | MdFlag.NEED_MEMH | MdFlag.NEED_RKEY
        return ucx_md.MdAttr(
            flags=flags | MdFlag.REG_DMABUF if self._dmabuf else flags,
            reg_mem_types=types,
            access_mem_types=host,
            # An idle region would keep freed GPU memory from going back to the driver.
            cache_mem_types=types if self.cache_remote else host,
            max_reg=self._max_reg,
            rkey_packed_size=_KEY.size,
            reg_cost=(16e-6, 0.06e-9),
        )

    def shutdown(self) -> None:
        opened = self._pds.pop(os.getpid(), None)
        if opened is not None:
            opened.close()

    @property
    def pd(self) -> int:
        """The address of the `ibv_pd`, for making queue pairs. Destroy those before closing."""
        opened = self._current_if_open()
        if opened.only_registers:
            raise ucx_md.UnsupportedError(
                f"{self.name} has no ibv_pd to offer: use the one that cmd_fd and pd_handle name"
            )
        return int(ffi.cast("uintptr_t", opened.pointer))

    @property
    def cmd_fd(self) -> int:
        """The descriptor for `ibv_import_device`. It stays this domain's: pass a duplicate."""
        return int(self._current_if_open().pointer.context.cmd_fd)

    @property
    def pd_handle(self) -> int:
        """The handle for `ibv_import_pd`."""
        return int(self._current_if_open().pointer.handle)

    def close(self) -> None:
        self._closed = True
        super().close()

    def _current_if_open(self) -> ProtectionDomain:
        if self._closed:
            raise ucx_md.InvalidParamError(f"the {self.name} domain is closed")
        return self._current()

    def _current(self) -> ProtectionDomain:
        # Each process needs its own protection domain. A region that a forked child made on its
        # parent's descriptor would belong to the parent, and outlive the child.
        pid = os.getpid()
        if pid not in self._pds:
            if self._adopted:
                raise ucx_md.UnsupportedError(
                    f"the protection domain that {self.name} adopted is the parent process's; "
                    "make one in this process, and open a domain on that"
                )
            opened = ProtectionDomain()
            try:
                opened.allocate(self._device)
                self._pds.setdefault(pid, opened)
            finally:
                if self._pds.get(pid) is not opened:
                    opened.close()
        return self._pds[pid]

    def pin(self, span: ucx_md.Span, access: Access) -> MemoryRegion:
        pd = self._current()
        try:
            if span.mem_type is MemoryType.HOST:
                return _regions.register(pd, span, access, relaxed=self._relaxed)
            return self._pin_gpu(pd, span, access)
        except RefusalError as error:
            raise _regions.failure(self._operation(span), span, access, error) from error

    def _operation(self, span: ucx_md.Span) -> str:
        return f"registering {span.length} bytes at {span.address:#x} with {self.name}"

    def _export(self, span: ucx_md.Span) -> tuple[int, int]:
        exporter = self._exporter = self._exporter or ucx_md.open_domain("cuda_copy")
        if MemoryType.CUDA not in exporter.attr.dmabuf_mem_types:
            raise ucx_md.UnsupportedError("the GPU or its driver cannot export one")
        # Export only the span, not its whole allocation. A device maps all of a dma-buf, and that
        # uses up BAR1 space.
        info = exporter.mem_query(span.address, span.length)
        return exporter.export_dmabuf(
            replace(info, base_address=span.address, alloc_length=span.length)
        )

    def _pin_gpu(self, pd: ProtectionDomain, span: ucx_md.Span, access: Access) -> MemoryRegion:
        dmabuf = peermem = None
        if self._dmabuf:
            try:
                return _regions.register(
                    pd, span, access, self._export(span), relaxed=self._relaxed
                )
            except (ucx_md.UnsupportedError, ucx_md.DriverError, RefusalError) as error:
                dmabuf = _refusal(error)
        if self._peermem:
            try:
                return _regions.register(pd, span, access, relaxed=self._relaxed)
            except RefusalError as error:
                peermem = _refusal(error)
        raise ucx_md.UnsupportedError(
            f"{self._operation(span)} failed: {self._no_gpu_path(dmabuf, peermem)}"
        )

    def explain(self, mem_type: MemoryType) -> str | None:
        return self._no_gpu_path(None, None) if mem_type is MemoryType.CUDA else None

    def _no_gpu_path(self, dmabuf: str | None, peermem: str | None) -> str:
        dmabuf = dmabuf or f"{self._device}, its driver or libibverbs lacks it"
        return (
            f"GPU memory needs dma-buf ({dmabuf}) or nvidia-peermem "
            f"({peermem or 'the module is not loaded'}); use Linux 5.12 or later with NVIDIA's "
            "open kernel modules, or run modprobe nvidia-peermem, or go through host memory"
        )

    # The hook is `deregister` itself, not a method that calls it. The core repeats a hook that an
    # interrupt stopped before its first line, and that line revokes the key. In a wrapper, an
    # interrupt could land between the two functions, and leave the key working.
    unpin = staticmethod(_regions.deregister)

    def pack(self, handle: MemoryRegion, span: ucx_md.Span) -> bytes:
        return _KEY.pack(handle.rkey)

    def unpack(self, data: bytes, span: ucx_md.Span) -> PeerRegion:
        if len(data) != _KEY.size:
            raise ucx_md.InvalidParamError(f"an ib key has {_KEY.size} bytes, not {len(data)}")
        return PeerRegion(*_KEY.unpack(data))


def _refusal(error: Exception) -> str:
    """Say why one way to register GPU memory failed.

    ENOMEM is raised instead, because a lack of room would stop the other way too.
    """
    if not isinstance(error, RefusalError):
        return str(error)
    if error.errno == errno.ENOMEM:
        raise error
    return f"the device refused: {error.strerror}"


def _name(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise ucx_md.InvalidParamError(f"{option}={value!r}: use a device's name, such as mlx5_0")
    return value.strip()


def _number(option: str, value: object, bits: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 1 << bits:
        raise ucx_md.InvalidParamError(f"{option}={value!r}: use an integer from 0 below 2**{bits}")
    return value
