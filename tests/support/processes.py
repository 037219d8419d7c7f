"""Run a function in another process: a fork of this one, or a new interpreter."""

import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

from support import command
from support.paths import TESTS


def in_fork(work) -> None:
    """Run `work` in a forked child, which must neither raise nor hang."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, from Python and from JAX
        pid = os.fork()
    if not pid:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            status = 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def in_child(work, *arguments, path: Path | None = None, **variables):
    """Run a test module's function in a new interpreter, and return the finished process."""
    program = (
        "import faulthandler, runpy, sys; faulthandler.dump_traceback_later(200, exit=True); "
        f"sys.path.append({str(TESTS)!r}); "
        f"runpy.run_path({work.__code__.co_filename!r})[{work.__name__!r}](*{arguments!r})"
    )
    return command.run(sys.executable, "-c", program, path=path, **variables)
