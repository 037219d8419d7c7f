"""Run a generator in a process of its own, so that its crash or its output harms nothing."""

import contextlib
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Generator
from typing import Any

from ucx_md._cli import output
from ucx_md._domains import discovery

_log = logging.getLogger("ucx_md")
# Without -P, a folder named ucx_md in the working directory would hide the installed package.
_COMMAND = ("-P", "-c", "from ucx_md._cli.worker import serve; serve()")


class WorkerError(Exception):
    """The generator raised, or its process died."""


def results(module: str, function: str, *arguments: object) -> Generator[Any]:
    """Yield what `module.function(*arguments)` yields. Everything travels as JSON."""
    request = json.dumps([_log.getEffectiveLevel(), module, function, arguments])
    with subprocess.Popen(
        [sys.executable, *_COMMAND], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        try:
            # The request goes on stdin, because it may contain a key, and other users can read a
            # command line.
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(request)
            for text in child.stdout:
                # Skip what the interpreter printed as it started, before `serve` redirected stdout.
                if not text.startswith('["'):
                    continue
                kind, value = json.loads(text)
                if kind == "error":
                    raise WorkerError(value)
                yield value
        except (KeyboardInterrupt, GeneratorExit):
            child.kill()
            raise
    if child.returncode < 0:
        raise WorkerError(f"its process was killed: {signal.strsignal(-child.returncode)}")
    if child.returncode:
        raise WorkerError(f"its process exited with status {child.returncode}")


def serve() -> None:
    """Run the request that is on stdin. Results go to stdout, and all other output to stderr."""
    level, module, function, arguments = json.load(sys.stdin)
    output.start_logging(level)
    with open(os.dup(1), "w", buffering=1) as channel:
        os.dup2(2, 1)
        try:
            for value in getattr(importlib.import_module(module), function)(*arguments):
                channel.write(json.dumps(["value", value], default=float) + "\n")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            _log.info("%s.%s failed", module, function, exc_info=True)
            channel.write(json.dumps(["error", discovery.explain_error(error)]) + "\n")
