"""Run a function in another process: a fork of this one, or a new interpreter."""

import ast
import inspect
import os
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from support import command
from support.paths import TESTS

_PROGRAM = """
import faulthandler, runpy, sys
faulthandler.dump_traceback_later(200, exit=True)
sys.path.append({tests!r})
value = runpy.run_path({module!r})[{function!r}](*{arguments!r})
if value is not None:  # A function that has given up its privileges could not open the file.
    with open({result!r}, "w") as result:
        result.write(repr(value))
"""


class Finished(NamedTuple):
    """What a function returned in a subprocess, and what that process printed."""

    value: Any
    stdout: str
    stderr: str


def in_fork(work, *, status: int = 0) -> None:
    """Run `work` in a forked child, and assert that the child ends with `status`.

    The status is 0 if `work` returns, 1 if it raises, and minus the signal's number if a signal
    kills the child. SIGALRM kills a child that hangs.
    """
    with warnings.catch_warnings():
        # Python and JAX both warn about forking a process that has threads.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    ended = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert ended == status, f"the forked child ended with {ended}, not {status}"


def in_subprocess(work, *arguments, path: Path | None = None, fds=(), **variables) -> Finished:
    """Call a test module's top-level function in a new interpreter, which must exit cleanly.

    The arguments and the returned value must be Python literals. The process can import from
    `path`, inherits the descriptors `fds`, and has `variables` added to its environment.
    """
    with tempfile.NamedTemporaryFile("r") as result:
        program = _PROGRAM.format(
            tests=str(TESTS),
            module=inspect.unwrap(work).__code__.co_filename,
            function=work.__name__,
            arguments=arguments,
            result=result.name,
        )
        process = command.python(program, path=path, fds=fds, **variables)
        return Finished(ast.literal_eval(result.read() or "None"), process.stdout, process.stderr)
