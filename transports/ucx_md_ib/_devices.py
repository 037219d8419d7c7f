"""Find RDMA devices, and make or adopt a protection domain on one."""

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
    # Since Linux 5.12, fork copies pinned pages for the child, and nothing more is needed. On an
    # older kernel, the parent's next write after a fork can move it to a new page, while the device
    # keeps the old one. ibv_fork_init prevents that by leaving registered pages out of the child.
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if kernel >= (5, 12):
        return
    if lib.md_verbs_fork_init():
        _log.warning("too late to make RDMA safe across fork on this kernel; set RDMAV_FORK_SAFE=1")
    # Release the idle regions before each fork. The heap may have reused their pages, and the
    # child, which does not get those pages, would crash on touching them.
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
    """An `ibv_pd`, and whatever had to be opened to get it.

    Call `allocate`, `adopt` or `adopt_handle` once to fill it.
    """

    device: str
    pointer: Any

    def __init__(self) -> None:
        self.only_registers = False
        # An UndoStack would not do here, because it also runs when it is collected. The device must
        # stay open if `close` finds that the user's objects still depend on it.
        self._undo = contextlib.ExitStack()
        self._owned = ffi.new("md_ibv_pd **")

    def close(self) -> None:
        if self._owned[0]:
            if lib.md_verbs_dealloc_pd(self._owned[0]):
                # The user still has objects, such as queue pairs, in this protection domain. Keep
                # the device open, or their pointers would dangle.
                _log.warning("%s stays open: its protection domain is still in use", self.device)
                return
            self._owned[0] = ffi.NULL
        self._undo.close()

    def allocate(self, name: str | None) -> None:
        """Make a protection domain on the named device, or on the first with an active port."""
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
        """Use an `ibv_pd` of this process. The caller owns it, and `close` leaves it alone."""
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
        """Use a protection domain by its kernel handle, whichever library made it.

        The caller still owns it, and `close` leaves it alone.
        """
        _load()
        context, pd = ffi.new("md_ibv_context **"), ffi.new("md_ibv_pd **")
        # Each undo is recorded before the call, and acts only if C has filled its pointer.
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
        """Adopt a protection domain on a provider that cannot import one, as only mlx5 can.

        To register memory, a provider sends the kernel only the protection domain's handle, on its
        context's descriptor. So make a protection domain on the same device, and replace those two
        fields with the caller's. Return False if `cmd_fd` belongs to no device.
        """
        try:
            wanted = os.fstat(cmd_fd).st_rdev
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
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
        # The protection domain made here must be freed after the two fields are restored, or the
        # caller's would be freed in its place. So move its release from `close` to the stack.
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
