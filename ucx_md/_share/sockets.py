"""The Unix sockets between exporters and importers: names, listening, connecting, messages."""

import contextlib
import enum
import errno
import os
import socket
import stat
import struct
import weakref
from collections.abc import Callable, Iterator

from ucx_md._base import limits, options, threads
from ucx_md._base.errors import Error, InvalidParamError, StaleError, UnreachableError
from ucx_md._base.interrupts import reraise_interrupt
from ucx_md._native import core
from ucx_md._share import tickets

TIMEOUT = 5.0
MESSAGE = struct.Struct("<B16sQ")  # the type, the offer's secret, a number; FAILED adds text
LONGEST_MESSAGE = 1024

_PREFIX = b"ucx_md-"
_CREDENTIALS = struct.Struct("iII")


class MessageType(enum.IntEnum):
    LEASE = 1  # keep the offer's memory alive, under this number
    DROP = 2  # end the lease with this number
    FETCH = 3  # send the descriptor with this index
    GRANTED = 4
    STALE = 5  # the offer is not open
    FAILED = 6
    CLOSED = 7  # sent unasked: a leased offer has closed or gone stale; the number is its outcome


# A forked child closes all of these sockets, because its copy would keep a connection open and hide
# the parent's death from the peer. A fork waits for the lock, so that it cannot happen between
# making a socket and listing it here.
_open: set[weakref.ref[socket.socket]] = set()
_making = threads.RLock()


def _after_fork() -> None:
    _making._at_fork_reinit()  # type: ignore[attr-defined]
    for reference in list(_open):
        if (each := reference()) is not None:
            each.close()


def _before_fork() -> None:
    if not _making._is_owned():  # type: ignore[attr-defined]  # an interrupt repeats this hook
        _making.acquire()


os.register_at_fork(
    before=core.fork_hook(_before_fork),
    after_in_parent=_making.release,
    after_in_child=core.fork_hook(_after_fork),
)


def _tracked(make: Callable[[], socket.socket]) -> socket.socket:
    """Make a non-blocking socket that a forked child will close."""
    core.fill_standard_descriptors()
    with _making:
        made = make()
        _open.add(weakref.ref(made, _open.discard))
    made.setblocking(False)
    return made


def _new() -> socket.socket:
    return _tracked(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def accept(listener: socket.socket) -> socket.socket:
    return _tracked(lambda: listener.accept()[0])


def peer_user(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def chosen_folder() -> bytes:
    """Return the folder that the user chose for sockets; empty means the abstract namespace."""
    return options.resolve(
        "socket_dir", None, lambda _, path: os.fsencode(os.path.abspath(str(path))), b""
    )


def name_of(origin: bytes) -> bytes:
    return _PREFIX + origin.hex().encode()


@contextlib.contextmanager
def _inside(folder: bytes) -> Iterator[bytes]:
    """Yield a short prefix for the socket addresses in a folder.

    An address has at most 108 bytes, and the folder's own path may be longer.
    """
    if not folder:
        yield b"\0"
        return
    core.fill_standard_descriptors()
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield b"/proc/self/fd/%d/" % fd
    finally:
        os.close(fd)


def _sweep(prefix: bytes) -> None:
    """Remove the socket files that killed processes of this machine and user have left.

    A shared volume may also have other machines' sockets, which would look dead from here.
    """
    ours = name_of(tickets.origin()[:16])
    for path in (prefix + name for name in os.listdir(prefix) if name.startswith(ours)):
        with contextlib.suppress(OSError), _new() as probe:
            status = os.lstat(path)
            mine = stat.S_ISSOCK(status.st_mode) and status.st_uid == os.geteuid()
            if mine and probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)


@contextlib.contextmanager
def naming_limits(operation: str) -> Iterator[None]:
    """Turn a lack of file descriptors in a `with` block into the error that names that limit."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise limits.descriptors_exceeded(operation) from error
        raise


def listen(folder: bytes) -> socket.socket:
    name = name_of(tickets.origin())
    try:
        with naming_limits("export"), _inside(folder) as prefix, contextlib.ExitStack() as undo:
            listener = undo.enter_context(_new())
            # Bind a socket file under a temporary name, and rename it once it listens. Until then
            # it refuses connections, and another process's `_sweep` would remove it.
            first = prefix + (b"." if folder else b"") + name
            listener.bind(first)
            listener.listen(socket.SOMAXCONN)
            if folder:
                undo.callback(os.unlink, first)
                os.chmod(first, 0o600)
                _sweep(prefix)
                os.rename(first, prefix + name)
            undo.pop_all()
            return listener
    except OSError as error:
        reraise_interrupt(error)
        place = repr(os.fsdecode(folder)) if folder else "the abstract namespace"
        raise InvalidParamError(
            f"export cannot make a socket in {place}: {error.strerror}; "
            "set UCXMD_SOCKET_DIR to a folder that exists and is writable"
        ) from error


def connect(ticket: tickets.Ticket) -> socket.socket:
    """Connect to an exporter of this user's, without waiting."""
    tickets.require_local(ticket.origin)
    reason = None
    # Try this process's own folder too, since containers may mount one volume at different paths.
    elsewhere = chosen_folder() if ticket.folder else b""
    for folder in dict.fromkeys((ticket.folder, elsewhere or ticket.folder)):
        try:
            with naming_limits("attach"), _inside(folder) as prefix, contextlib.ExitStack() as undo:
                connection = undo.enter_context(_new())
                connection.connect(prefix + name_of(ticket.origin))
                if (user := peer_user(connection)) != os.geteuid():
                    raise _other_user(f"runs as user {user}")
                undo.pop_all()
                return connection
        except PermissionError as error:
            raise _other_user("has a socket that this user may not open") from error
        except BlockingIOError:
            raise silence() from None
        except OSError as error:
            reraise_interrupt(error)
            reason = error.strerror
    raise UnreachableError(
        f"the exporter cannot be reached ({reason}): it has exited, or it runs in another "
        "container, in which case set UCXMD_SOCKET_DIR on both sides to a shared volume"
    )


def _other_user(fact: str) -> Error:
    return UnreachableError(
        f"the exporter {fact}; memory is shared only between processes of the same user, and "
        f"this one's is {os.geteuid()}"
    )


def silence() -> Error:
    return UnreachableError(
        f"the exporter did not answer within {TIMEOUT:g} s: it is stopped, or one of its threads "
        "holds the interpreter lock; try again"
    )


def stale() -> Error:
    return StaleError(
        "the key is stale: its exporter has closed the export or freed the memory; "
        "keep the export open until the key has been attached"
    )


def hang_up() -> Error:
    return UnreachableError("the exporter exited, or broke off, before it had answered")
