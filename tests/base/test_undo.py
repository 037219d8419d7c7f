"""`UndoStack`: a call and the record of its undo, which no interrupt can part."""

import contextlib
import itertools
import operator
import random
import sys
from functools import partial

import pytest

from support.interrupts import storm
from support.processes import in_fork, in_subprocess
from ucx_md import UndoStack


def test_steps_run_last_first_and_once():
    undo, taken = UndoStack(), []
    assert not undo
    assert undo.call(operator.add, 1, 2, undo=taken.append) == 3
    assert undo.call(divmod, 7, 2, undo=taken.append, key=operator.itemgetter(1)) == (3, 1)
    undo.push(partial(taken.append, "pushed"))
    assert undo and not taken
    undo.close()
    undo.close()
    assert taken == ["pushed", 1, 3] and not undo


def test_a_call_that_raises_records_nothing():
    undo = UndoStack()
    with pytest.raises(ZeroDivisionError):
        undo.call(divmod, 1, 0, undo=print)
    assert not undo


def test_a_block_undoes_only_if_it_raises():
    taken = []
    with UndoStack() as undo:
        undo.call(int, undo=taken.append)
    assert not taken
    with pytest.raises(KeyError), undo:
        raise KeyError
    assert taken == [0]


def test_a_step_that_fails_stops_no_other_and_the_first_error_is_raised():
    undo, taken = UndoStack(), []
    undo.call(int, undo=taken.append)
    undo.call(int, undo={}.pop)
    undo.call(int, undo=lambda zero: taken.append("failing") or 1 / zero)
    with pytest.raises(ZeroDivisionError):
        undo.close()
    assert taken == ["failing", 0]


@pytest.mark.parametrize(("pushed", "runs"), [(True, 2), (False, 1)])
def test_only_a_pushed_step_is_repeated_once_it_has_begun(pushed, runs):
    undo, begun = UndoStack(), []

    def step(*_):
        begun.append(True)
        if len(begun) == 1:
            raise KeyboardInterrupt

    undo.push(step) if pushed else undo.call(int, undo=step)
    with pytest.raises(KeyboardInterrupt):
        undo.close()
    assert len(begun) == runs


def test_a_step_that_always_exits_does_not_hang():
    undo = UndoStack()
    undo.push(sys.exit)
    with pytest.raises(SystemExit):
        undo.close()


def test_collection_takes_the_steps_but_not_in_a_forked_child():
    stacks, taken = [UndoStack()], []
    stacks[0].call(int, undo=taken.append)

    def child():
        stacks[0].call(str, "child", undo=taken.append)
        stacks.clear()
        assert taken == ["child"]

    in_fork(child)
    stacks.clear()
    assert taken == [0]


def interrupt_calls_and_undos():
    live, numbers = {}, itertools.count()

    def take():
        number = next(numbers)
        live[number] = True
        return number

    def give_back(number):
        del live[number]  # a second call would raise

    def work():
        with contextlib.closing(UndoStack()) as undo:
            for _ in range(10):
                undo.call(take, undo=give_back)

    faults = []
    sys.unraisablehook = lambda report: faults.append(report.exc_type)
    storm(work, random.Random(1), 3000, 1e-4)
    assert not live and set(faults) <= {KeyboardInterrupt}


def test_a_storm_of_interrupts_loses_no_step_and_repeats_none():
    in_subprocess(interrupt_calls_and_undos)


@pytest.mark.parametrize("wrong", [{"undo": None}, {"undo": print, "key": "handle"}])
def test_a_step_that_cannot_be_called_is_refused_before_the_call(wrong):
    made = []
    with pytest.raises(TypeError, match="callable"):
        UndoStack().call(made.append, 1, **wrong)
    assert not made
