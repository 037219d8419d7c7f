"""Use just enough of io_uring (Linux 5.19 and later) to fill a buffer table and read through it."""

import collections
import ctypes
import fcntl
import mmap
import os
import struct
import threading
import weakref

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_REGISTER_BUFFERS2, _REGISTER_BUFFERS_UPDATE = 15, 16
_SPARSE, _GETEVENTS, _WRITE_FIXED = 1, 1, 5
_SQES_OFFSET = 0x10000000

_PARAMS = struct.Struct("40x II 32x II 12x I 16x")  # offsets: SQ head, tail; CQ head, tail, entries
_TABLE = struct.Struct("II 24x")  # slots, flags
_UPDATE = struct.Struct("I 4x Q 8x I 4x")  # first slot, iovecs, count
_SQE = struct.Struct("B 3x i 8x Q I 12x H 22x")  # opcode, descriptor, address, length, slot
_CQE = struct.Struct("8x i 4x")  # result

_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(*args: int | bytes | ctypes.Array[ctypes.c_char]) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Ring:
    """A ring of one entry with a table of fixed buffers. It closes when collected."""

    def __init__(self, slots: int) -> None:
        params = ctypes.create_string_buffer(_PARAMS.size)
        self._fd = _syscall(_SETUP, 1, params)
        weakref.finalize(self, os.close, self._fd).atexit = False
        _syscall(_REGISTER, self._fd, _REGISTER_BUFFERS2, _TABLE.pack(slots, _SPARSE), _TABLE.size)
        *counters, self._cqes = _PARAMS.unpack(params.raw)
        self._queues = mmap.mmap(self._fd, mmap.PAGESIZE)
        self._sqe = mmap.mmap(self._fd, _SQE.size, offset=_SQES_OFFSET)
        self._sq_head, self._sq_tail, self._cq_head, self._cq_tail = (
            ctypes.c_uint32.from_buffer(self._queues, offset) for offset in counters
        )
        self._lock = threading.Lock()
        self.free_slots = collections.deque(range(slots))

    def update(self, slot: int, address: int = 0, length: int = 0) -> None:
        """Pin a range in a slot, or empty the slot. The kernel serialises these calls."""
        iovec = (ctypes.c_size_t * 2)(address, length)
        update = _UPDATE.pack(slot, ctypes.addressof(iovec), 1)
        _syscall(_REGISTER, self._fd, _REGISTER_BUFFERS_UPDATE, update, _UPDATE.size)

    def read(self, slot: int, address: int, nbytes: int) -> bytes:
        """Have the kernel write part of a slot's pages into a pipe, and return what came out."""
        data = bytearray()
        output, intake = os.pipe()
        try:
            capacity = fcntl.fcntl(intake, fcntl.F_GETPIPE_SZ)
            while len(data) < nbytes:
                length = min(nbytes - len(data), capacity)
                sqe = _SQE.pack(_WRITE_FIXED, intake, address + len(data), length, slot)
                data += os.read(output, self._run(sqe))
        finally:
            os.close(output)
            os.close(intake)
        return bytes(data)

    def _run(self, sqe: bytes) -> int:
        with self._lock:
            # Start from the kernel's counters, so that an interrupted call leaves nothing behind.
            self._cq_head.value = head = self._cq_tail.value
            self._sqe[:] = sqe
            self._sq_tail.value = self._sq_head.value + 1
            while self._cq_tail.value == head:
                try:
                    _syscall(_ENTER, self._fd, 1, 1, _GETEVENTS, 0, 0)
                except InterruptedError:
                    continue
            result: int = _CQE.unpack_from(self._queues, self._cqes + head % 2 * _CQE.size)[0]
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return result
