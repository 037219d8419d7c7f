"""One connection between an exporter and an importer, on the event loop."""

import collections
import contextlib
import select
import socket

from ucx_md._share import event_loop, sockets


class Channel:
    """A connection, which only the event loop's thread may use.

    Sending never blocks: a message is queued until the peer can take it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.loop = event_loop.current()
        self.open = True
        self._socket = connection
        self._outbox: collections.deque[bytes] = collections.deque()
        self._events = 0
        self._watch()

    def received(self, what: int, secret: bytes, number: int) -> None:
        """Handle one message. `what` is its `MessageType`."""
        raise NotImplementedError

    def listens(self) -> bool:
        """Tell whether to read further messages now."""
        return True

    def _watch(self) -> None:
        events = select.POLLIN * self.listens() | select.POLLOUT * bool(self._outbox)
        if events != self._events:
            self._events = events
            self.loop.register(self._socket.fileno(), events, self._ready)

    def send(
        self, what: sockets.MessageType, secret: bytes, number: int = 0, text: bytes = b""
    ) -> None:
        if self.open:
            message = sockets.MESSAGE.pack(what, secret, number) + text
            self._outbox.append(message[: sockets.LONGEST_MESSAGE])
            self._flush()

    def _flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                while self._outbox:
                    self._socket.send(self._outbox[0], socket.MSG_NOSIGNAL)
                    self._outbox.popleft()
        except ConnectionError:
            self._outbox.clear()  # the peer has gone, but its last messages are still to be read
        except OSError:
            return self.close()
        return self._watch()

    def _ready(self) -> None:
        self._flush()
        if not self.open or not self.listens():
            return
        try:
            # With no room for control data, the kernel discards any descriptor that came along.
            message = self._socket.recv(sockets.LONGEST_MESSAGE)
        except (BlockingIOError, ConnectionResetError):
            return  # a reset is reported once, ahead of the messages that the peer sent before it
        except OSError:
            message = b""
        if len(message) == sockets.MESSAGE.size:
            self.received(*sockets.MESSAGE.unpack(message))
        else:
            self.close()

    def close(self) -> None:
        if self.open:
            self.open = False
            self.loop.unregister(self._socket.fileno())
            self._socket.close()
