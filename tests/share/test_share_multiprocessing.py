"""A shared Buffer goes through multiprocessing, and is released when its receivers are done."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import ucx_md
from support import command
from support.sharing import contents, write
from support.waiting import eventually, stays

pytest_plugins = ["support.peer"]

LOAD = "import pickle; buffer = pickle.loads(message)"
DUMP = "bytes(multiprocessing.reduction.ForkingPickler.dumps(buffer))"


def message_of(value):
    return bytes(ForkingPickler.dumps(value))


@pytest.fixture
def pool():
    with ucx_md.Pool("1MiB", shared=True, domains=()) as pool:
        yield pool


def blocks(pool):
    return pool.stats().blocks


def work(argument, inbox, pipe):
    for index, buffer in enumerate([argument, inbox.get(), pipe.recv()]):
        np.asarray(buffer)[:] += index + 1
    own = ucx_md.alloc(4, shared=True, domains=())
    memoryview(own)[:] = b"back"
    pipe.send(own)
    pipe.recv()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_arguments_queues_and_pipes_carry_the_same_memory(pool, method):
    processes = multiprocessing.get_context(method)
    buffers = [pool.alloc(24).view((2, 3), "float32") for _ in range(3)]
    for each in buffers:
        np.asarray(each)[:] = 0.5
    inbox, (ours, theirs) = processes.Queue(), processes.Pipe()
    child = processes.Process(target=work, args=(buffers[0], inbox, theirs), daemon=True)
    child.start()
    theirs.close()
    inbox.put(buffers[1])
    ours.send(buffers[2])
    back = ours.recv()
    ours.send(None)
    child.join()
    assert (child.exitcode, contents(back)) == (0, b"back")
    assert [np.asarray(each).tolist() for each in buffers] == [
        [[n + 1.5] * 3] * 2 for n in range(3)
    ]
    del buffers, each
    assert eventually(lambda: not blocks(pool))


class Dataset:
    def __init__(self, buffer):
        self.parts = {"rows": [buffer]}


def send_back_the_tail(dataset, pipe):
    pipe.recv()
    pipe.send(dataset.parts["rows"][0].view(4, "uint8", 4))
    pipe.recv()


def start_a_grandchild(*arguments):
    child = multiprocessing.get_context("fork").Process(target=send_back_the_tail, args=arguments)
    child.start()
    child.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("target", [send_back_the_tail, start_a_grandchild])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_argument_that_the_parent_drops_stays_the_childs_and_can_be_sent_back(
    pool, method, target
):
    processes = multiprocessing.get_context(method)
    (ours, theirs), buffer = processes.Pipe(), pool.alloc(8)
    memoryview(buffer)[:] = b"headtail"
    child = processes.Process(target=target, args=(Dataset(buffer), theirs))
    child.start()
    try:
        theirs.close()
        buffer.close()
        memoryview(pool.alloc(8))[:] = b"reused!!"
        ours.send(None)
        back = ours.recv()
        ours.send(None)
        child.join()
    finally:
        child.kill()
    assert stays(lambda: blocks(pool) == 1) and contents(back) == b"tail"
    assert contents(pickle.loads(message_of(back))) == b"tail"
    del back
    assert eventually(lambda: not blocks(pool))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_only_its_arguments_and_only_until_it_dies(pool):
    processes = multiprocessing.get_context("fork")
    queue = processes.Queue()
    queue.unsent = pool.alloc(8)  # as an executor's queue refers to the work that is pending
    child = processes.Process(target=lambda *_: signal.pause(), args=(pool.alloc(8), queue))
    child.start()
    try:
        del queue.unsent
        assert stays(lambda: blocks(pool) == 1)
    finally:
        child.kill()
    assert eventually(lambda: not blocks(pool))
    child.join()
    assert child.exitcode == -signal.SIGKILL


def as_tensor(buffer):
    return pytest.importorskip("torch").from_dlpack(buffer)


def as_attached_array(buffer):
    return np.asarray(pickle.loads(message_of(buffer)))


def reporter(holder, pipe):
    def report():
        pipe.recv()
        pipe.send(bytes(np.asarray(holder["rows"][0])))

    return report


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [lambda b: b, np.asarray, memoryview, as_tensor, as_attached_array]
)
def test_a_pool_does_not_reuse_a_block_under_a_forked_childs_closure_or_array(pool, wrap):
    (ours, theirs), buffer = multiprocessing.Pipe(), pool.alloc(8)
    memoryview(buffer)[:] = b"original"
    holder = {"rows": (wrap(buffer),), "no bytes": np.array([None])}
    gc.collect()  # which stops tracking a container that has only arrays
    child = multiprocessing.get_context("fork").Process(target=reporter(holder, theirs))
    child.start()
    try:
        del buffer, holder
        assert stays(lambda: blocks(pool) == 1)
        memoryview(pool.alloc(8))[:] = b"reused!!"
        ours.send(None)
        assert ours.recv() == b"original"
    finally:
        child.kill()
        child.join()
    assert eventually(lambda: not blocks(pool))


@pytest.mark.parametrize("ending", ["done", "dead"])
def test_the_memory_stays_until_the_receiver_is_done_or_dead(pool, spawn, ending):
    receiver = spawn()
    with pool.alloc(4) as buffer:
        memoryview(buffer)[:] = b"live"
        message = message_of(buffer)
    assert stays(lambda: blocks(pool) == 1)
    assert receiver(f"{LOAD}; contents(buffer)", message=message) == b"live"
    assert stays(lambda: blocks(pool) == 1)
    receiver("del buffer") if ending == "done" else receiver.kill()
    assert eventually(lambda: not blocks(pool))
    with pytest.raises(ucx_md.StaleError):
        pickle.loads(message)


@pytest.mark.parametrize("shared", [False, True])
def test_gpu_memory_arrives_and_the_senders_own_export_is_left_alone(peer, shared):
    with ucx_md.alloc(8, mem_type="cuda", shared=shared) as buffer:
        write(buffer.address, b"on a GPU")
        key = buffer.export()
        found = peer(f"{LOAD}; buffer.device, contents(buffer)", message=message_of(buffer))
        assert found == (buffer.device, b"on a GPU")
        peer("del buffer")
        assert stays(lambda: contents(ucx_md.attach(key)) == b"on a GPU")


@pytest.mark.parametrize("relay_ends", ["done", "dead"])
def test_a_view_that_is_sent_on_does_not_depend_on_the_process_between(
    pool, spawn, peer, relay_ends
):
    relay = spawn()
    with pool.alloc(8) as buffer:
        memoryview(buffer)[:] = b"headtail"
        relay(f"{LOAD}; buffer = buffer.view(2, 'int16', 4)", message=message_of(buffer))
    message = relay(f"message = {DUMP}; del buffer; message")
    assert stays(lambda: blocks(pool) == 1)
    found = peer(f"{LOAD}; buffer.dtype, contents(buffer)", message=message)
    assert found == ("int16", b"tail")
    if relay_ends == "dead":
        relay.kill()
    assert stays(lambda: blocks(pool) == 1)
    peer("del buffer")
    assert eventually(lambda: not blocks(pool))


class Fatal:
    def __reduce__(self):
        return os._exit, (3,)


def test_a_child_that_dies_before_reading_its_arguments_keeps_nothing(pool):
    processes = multiprocessing.get_context("spawn")
    child = processes.Process(target=print, args=(Fatal(), pool.alloc(8)))
    child.start()
    child.join()
    assert (child.exitcode, blocks(pool)) == (3, 1)
    child.close()
    assert eventually(lambda: not blocks(pool))


def test_a_sender_that_has_gone_is_an_error_that_says_so(spawn):
    sender = spawn()
    message = sender(f"buffer = ucx_md.alloc(4, shared=True, domains=()); {DUMP}")
    sender.kill()
    with pytest.raises(ucx_md.UnreachableError, match="must live until"):
        pickle.loads(message)


def test_an_empty_view_arrives(pool):
    arrived = pickle.loads(message_of(pool.alloc(8).view((0, 3), "int16")))
    assert (arrived.shape, arrived.dtype) == ((0, 3), "int16")
    assert eventually(lambda: not blocks(pool))


def test_an_empty_view_arrives_in_a_process_that_has_not_used_the_package(pool):
    message = message_of(pool.alloc(8).view((0, 3), "int16"))
    program = f"import pickle; print(pickle.loads({message!r}).mem_type)"
    assert command.python(program).stdout == "host\n"


def test_a_private_or_closed_buffer_is_refused():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, contextlib.closing(ucx_md.alloc(8, domains=())) as buffer:
        with pytest.raises(ucx_md.UnsupportedError, match=r"private.*shared=True"):
            ours.send(buffer)
        assert not theirs.poll()
    with pytest.raises(ucx_md.InvalidParamError, match="closed"):
        message_of(buffer)


@pytest.mark.parametrize("attempt", [pickle.dumps, copy.copy, copy.deepcopy])
def test_nothing_else_may_pickle_a_buffer(pool, attempt):
    with pytest.raises(TypeError, match=r"only multiprocessing.*export\(\)"):
        attempt(pool.alloc(8))
    assert eventually(lambda: not blocks(pool))
