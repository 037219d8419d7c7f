"""Keeping memory whose last view has died until the streams that used it have caught up."""

from typing import Any

from ucx_md._base.errors import Error
from ucx_md._cache import progress
from ucx_md._cuda import constants, cuda, streams
from ucx_md._native import core


class _Use:
    """One stream, and the event that marks the end of its use of the memory."""

    def __init__(self, stream: object, handle: int, context: int) -> None:
        self._stream = stream  # kept so that its library does not destroy the stream
        self._handle = handle
        self._context = context
        self._event: Any = None  # set once it has been recorded
        self._made = core.UndoStack()  # destroys the event
        self._context_is_gone = cuda.watch_context(context)

    def finished(self) -> bool:
        if self._context_is_gone():
            return True
        try:
            with core.CudaScope(-1, 0, self._context):
                if not self._reached(cuda.driver()):
                    return False
                # Forget the event before destroying it. After an interrupt this method runs again,
                # and passing a destroyed event to the driver could crash.
                self._event = None
                self._made.close()
                return True
        except Error:
            return True  # the context is gone or broken, and runs nothing more

    def _reached(self, driver: Any) -> bool:
        """Record the event if that is still to do, and tell whether the stream has reached it."""
        if self._event is None:
            # Record no event while the stream is capturing a graph. The event would become part of
            # the graph, or invalidate the capture.
            status, capturing = driver.cuStreamIsCapturing(self._handle)
            if int(status) == constants.CAPTURE_IMPLICIT or (not status and int(capturing)):
                return False
            self._made.close()  # an earlier try may have made an event, and not recorded it
            gone = self._context_is_gone
            status, event = self._made.call(
                driver.cuEventCreate,
                constants.EVENT_NO_TIMING,
                undo=lambda made: made[0] or gone() or driver.cuEventDestroy(made[1]),
            )
            if status or driver.cuEventRecord(event, self._handle)[0]:
                return int(driver.cuStreamQuery(self._handle)[0]) != constants.NOT_READY
            self._event = event
        return int(driver.cuEventQuery(self._event)[0]) != constants.NOT_READY


class StreamUses:
    """The streams named by `record_stream`. C calls it with the memory when the last view dies."""

    def __init__(self) -> None:
        self._uses: dict[tuple[int, int], _Use] = {}
        self._generation = core.generation()
        self._memory: object = None

    def add(self, stream: object, device: int | None) -> None:
        handle = streams.handle(stream)
        # Replace a default stream by the legacy stream. The last view may die on another thread,
        # whose per-thread stream is a different one; the legacy stream waits for those of all
        # threads.
        handle = constants.LEGACY_STREAM if handle <= constants.PER_THREAD_STREAM else handle
        named = streams.device(stream)
        with cuda.context(device if named is None else named):
            context = int(cuda.call("cuStreamGetCtx", handle))
        self._uses[context, handle] = _Use(stream, handle, context)

    def __call__(self, memory: object, core: Any = core) -> None:
        ours = not core.is_finalizing() and self._generation == core.generation()
        if ours and not self._finished():
            self.defer(memory)

    def defer(self, memory: object) -> None:
        """Keep the memory, and have the progress thread poll the streams until they finish.

        C calls this directly if `__call__` raised.
        """
        if self._generation == core.generation():
            self._memory = memory
            progress.defer(self._finished)

    def _finished(self) -> bool:
        self._uses = {key: use for key, use in self._uses.items() if not use.finished()}
        if not self._uses:
            self._memory = None
        return not self._uses
