"""Holds up a fork while another thread loads the package: the child would wait for ever."""

import _thread
import gc
import os
import sys
import time
from types import FrameType

_CUDA_START = ("ucx_md.cuda", "_start")


def _is_loading(frame: FrameType | None) -> bool:
    """Tell whether a thread is in one of our imports, or is starting CUDA for us."""
    importing = False
    while frame is not None:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        importing |= function in ("<module>", "_find_and_load")
        if (importing and module.startswith("ucx_md")) or (module, function) == _CUDA_START:
            return True
        frame = frame.f_back
    return False


def _before_fork() -> None:
    deadline = time.monotonic() + 10  # that thread may be waiting for this one
    while time.monotonic() < deadline:
        collecting = gc.isenabled()
        try:
            gc.disable()  # before 3.11.8, a collection inside this call can deadlock
            frames = sys._current_frames()
        finally:
            if collecting:
                gc.enable()
        del frames[_thread.get_ident()]
        if not any(map(_is_loading, frames.values())):
            return
        time.sleep(0.002)


os.register_at_fork(before=_before_fork)
