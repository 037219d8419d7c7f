"""Other processes that run a test's code on request.

A test module gets the fixtures with `pytest_plugins = ["support.peer"]`. The code that a peer runs
can use every name of this module and of `support.sharing`.
"""

import ast
import contextlib
import gc
import multiprocessing.connection
import os
import subprocess
import sys
import textwrap
import time  # noqa: F401  (for the code that peers run)

import pytest

from support import command, sharing
from support.paths import TESTS


class Peer:
    """A process that runs code and returns its last expression. Variables last between calls."""

    def __init__(self, **env):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": command.import_path(TESTS), **env},
            )

    def start(self, code, **names):
        self._pipe.send((textwrap.dedent(code), names))

    def finish(self):
        assert self._pipe.poll(120), "the peer hangs"
        failed, value = self._pipe.recv()
        if failed:
            raise value
        return value

    def __call__(self, code, **names):
        self.start(code, **names)
        return self.finish()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def exit(self):
        self._pipe.close()
        return self.process.wait(60)


def _serve(pipe):
    space = {}
    with contextlib.suppress(EOFError):
        while True:
            code, names = pipe.recv()
            if not code:  # The fixtures send empty code to clear the variables after a test.
                space.clear()
                gc.collect()
            space.update(vars(sharing) | globals() | space | names)
            pipe.send(_evaluate(ast.parse(code), space))


def _evaluate(tree, space):
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, "<peer>", "exec"), space)
        return False, last and eval(compile(ast.Expression(last.value), "<peer>", "eval"), space)
    except Exception as error:
        return True, error.with_traceback(None)


@pytest.fixture(scope="session")
def _residents():
    residents = Peer(), Peer()
    yield residents
    assert [each.exit() for each in residents] == [0, 0]


@pytest.fixture
def peer(_residents):
    """A process that many tests use in turn, because a CUDA context takes a second to make."""
    yield _residents[0]
    _residents[0]("")


@pytest.fixture
def other(_residents):
    """A second process like `peer`."""
    yield _residents[1]
    _residents[1]("")


@pytest.fixture
def spawn():
    """A function that starts a peer for this test alone, with extra environment variables."""
    with contextlib.ExitStack() as stack:

        def start(**env):
            started = Peer(**env)
            stack.callback(started.kill)
            return started

        yield start


if __name__ == "__main__":
    _serve(multiprocessing.connection.Connection(int(sys.argv[1])))
