"""Finding RDMA devices, and opening or adopting a protection domain on one."""

import contextlib
import errno
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import ucx_md
from ucx_md import limits
from ucx_md_ib._verbs import ffi, lib

_log = logging.getLogger("ucx_md.ib")
# With these statuses, either the provider cannot import, or the caller named no protection domain.
_IMPORT_REFUSALS = (errno.EOPNOTSUPP, errno.EBADF, errno.EINVAL, errno.ENODEV, errno.ENOENT)


@functools.cache
def _load() -> None:
    problem = lib.md_verbs_load()
    if problem:
        raise ucx_md.NoDeviceError(
            f"libibverbs does not load ({ffi.string(problem).decode()}); install rdma-core"
        )
    # Since Linux 5.12, fork copies pinned pages for the child. Before, the parent could lose
    # them at its next write, unless libibverbs keeps them out of the child altogether.
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if kernel >= (5, 12):
        return
    if lib.md_verbs_fork_init():
        _log.warning("too late to make RDMA safe across fork on this kernel; set RDMAV_FORK_SAFE=1")
    # The child would fault on an idle region's pages, which the heap may have handed out again.
    os.register_at_fork(before=ucx_md.flush)


@contextlib.contextmanager
def _devices() -> Iterator[dict[str, Any]]:
    _load()
    found = ffi.new("md_ibv_device ***")
    status = lib.md_verbs_get_devices(found)
    if status:
        reason = "is ib_uverbs loaded?" if status == errno.ENOSYS else os.strerror(status)
        raise ucx_md.NoDeviceError(f"the kernel offers no RDMA device ({reason})")
    try:
        devices: dict[str, Any] = {}
        while device := found[0][len(devices)]:
            devices[ffi.string(lib.md_verbs_device_name(device)).decode()] = device
        if not devices:
            raise ucx_md.NoDeviceError(
                "libibverbs finds no RDMA device; it needs the device's provider "
                "(ibverbs-providers), and in a container /dev/infiniband"
            )
        yield devices
    finally:
        lib.md_verbs_free_devices(found[0])


def device_names() -> list[str]:
    with _devices() as devices:
        return list(devices)


def _check(status: int, operation: str) -> None:
    if status == errno.EMFILE:
        raise limits.descriptors_exceeded(operation)
    if status in (errno.EACCES, errno.EPERM, errno.ENOENT):
        raise ucx_md.NoDeviceError(
            f"{operation} failed ({os.strerror(status)}); "
            "this user needs to read and write /dev/infiniband/uverbs*"
        )
    if status:
        raise ucx_md.DriverError(f"{operation} failed: {os.strerror(status)}", code=status)


class ProtectionDomain:
    """An `ibv_pd`, and whatever had to be opened to get it. One of the methods fills it."""

    device: str
    pointer: Any

    def __init__(self) -> None:
        self.only_registers = False
        self._undo = contextlib.ExitStack()
        self._owned = ffi.new("md_ibv_pd **")

    def close(self) -> None:
        if self._owned[0]:
            if lib.md_verbs_dealloc_pd(self._owned[0]):
                # Closing the device would leave the user's objects dangling.
                _log.warning("%s stays open: its protection domain is still in use", self.device)
                return
            self._owned[0] = ffi.NULL
        self._undo.close()

    def allocate(self, name: str | None) -> None:
        """Make a new one on a device, or on the first that has an active port."""
        problems = []
        with _devices() as devices:
            if name is not None and name not in devices:
                raise ucx_md.NoDeviceError(
                    f"there is no RDMA device {name!r}; use one of {', '.join(devices)}"
                )
            for each in devices if name is None else [name]:
                try:
                    context = self._open(each, devices[each])
                    if name is not None or _query(context)[1]:
                        self._allocate_on(context)
                        return
                    problems.append(f"{each} has no active port")
                except (ucx_md.NoDeviceError, ucx_md.DriverError) as error:
                    if name is not None:
                        raise
                    problems.append(str(error))
                self._undo.close()
        raise ucx_md.NoDeviceError(
            f"no RDMA device is active: {'; '.join(problems)}; bring a link up, or name a device"
        )

    def adopt(self, address: int) -> None:
        """Use an `ibv_pd` of this process. It stays its maker's."""
        device = ffi.new("md_ibv_device **")
        with _devices() as devices:
            status = lib.md_verbs_device_of(address, device)
            names = [name for name, each in devices.items() if each == device[0]]
        if status != errno.EFAULT:
            _check(status, "checking an ibv_pd")
        if not names:
            raise ucx_md.InvalidParamError(
                f"pd={address:#x} is no ibv_pd of the system's libibverbs; if it comes from a "
                "bundled copy, as in pyverbs' wheels, pass cmd_fd and pd_handle instead"
            )
        self.device, self.pointer = names[0], ffi.cast("md_ibv_pd *", address)

    def adopt_handle(self, cmd_fd: int, handle: int) -> None:
        """Use the kernel's object, whichever library made it. It stays its maker's."""
        _load()
        context, pd = ffi.new("md_ibv_context **"), ffi.new("md_ibv_pd **")
        self._undo.callback(lambda: context[0] and lib.md_verbs_close(context[0]))
        self._undo.callback(lambda: pd[0] and lib.md_verbs_unimport_pd(pd[0]))
        status = lib.md_verbs_import_pd(cmd_fd, handle, context, pd)
        if not status:
            self.device = ffi.string(lib.md_verbs_device_name(context[0].device)).decode()
            self.pointer = pd[0]
        elif status not in _IMPORT_REFUSALS:
            _check(status, "ibv_import_pd")
        elif status != errno.EOPNOTSUPP or not self._redirect(cmd_fd, handle):
            raise not_a_pd(cmd_fd, handle)

    def _redirect(self, cmd_fd: int, handle: int) -> bool:
        # Only mlx5 can import. But to register, a provider sends the kernel no more of a
        # protection domain than its handle, on its context's descriptor: replace those two.
        try:
            wanted = os.fstat(cmd_fd).st_rdev
        except OSError:
            return False
        with _devices() as devices:
            for name, device in devices.items():
                with contextlib.suppress(ucx_md.NoDeviceError):
                    context = self._open(name, device)
                    if os.fstat(context.cmd_fd).st_rdev == wanted:
                        break
                self._undo.close()
            else:
                return False
        self._allocate_on(context)
        # Ours may be freed only after the two fields are put back.
        pd, self._owned[0] = self.pointer, ffi.NULL
        self._undo.callback(lib.md_verbs_dealloc_pd, pd)
        copy = os.dup(cmd_fd)
        self._undo.callback(os.close, copy)
        self._undo.callback(setattr, pd, "handle", pd.handle)
        self._undo.callback(setattr, context, "cmd_fd", context.cmd_fd)
        context.cmd_fd, pd.handle = copy, handle
        self.only_registers = True
        return True

    def _open(self, name: str, device: Any) -> Any:
        context = ffi.new("md_ibv_context **")
        self._undo.callback(lambda: context[0] and lib.md_verbs_close(context[0]))
        _check(lib.md_verbs_open(device, context), f"opening {name}")
        self.device = name
        return context[0]

    def _allocate_on(self, context: Any) -> None:
        _check(lib.md_verbs_alloc_pd(context, self._owned), f"ibv_alloc_pd on {self.device}")
        self.pointer = self._owned[0]

    def max_mr_size(self) -> int:
        return _query(self.pointer.context)[0]


def not_a_pd(cmd_fd: int, handle: int) -> ucx_md.InvalidParamError:
    return ucx_md.InvalidParamError(
        f"cmd_fd={cmd_fd} with pd_handle={handle} is no protection domain; "
        "pass an open verbs context's cmd_fd, and the handle of a PD made from it"
    )


def _query(context: Any) -> tuple[int, bool]:
    """Return the largest region's size, and whether any port is active."""
    size, active = ffi.new("uint64_t *"), ffi.new("bool *")
    _check(lib.md_verbs_query(context, size, active), "ibv_query_device")
    return size[0], active[0]
