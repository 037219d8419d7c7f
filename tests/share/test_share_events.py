"""SharedEvent."""

from types import SimpleNamespace

import pytest

import ucx_md
from doubles import sim_cuda
from support.sharing import Malloc, new_stream, read, register, write
from ucx_md import cuda

pytest_plugins = ["support.peer"]


def test_events_order_each_steps_writes_and_reads_in_both_directions(peer):
    memory, stream = Malloc(), new_stream()
    write(memory.address, bytes(8))
    with (
        register(memory, 0, 8) as registration,
        ucx_md.SharedEvent(0) as written,
        ucx_md.SharedEvent(0) as consumed,
        cuda.context(0),
    ):
        code = """
            from doubles import sim_cuda
            view, stream = ucx_md.attach(key), new_stream()
            written, consumed = map(ucx_md.SharedEvent.attach, events)
        """
        peer(code, key=registration.export(), events=[written.export(), consumed.export()])
        for step in range(1, 4):
            consumed.wait(stream)
            sim_cuda.stall(stream, 0.03)
            cuda.call("cuMemsetD8Async", memory.address, step, 1, stream)
            written.record(stream)
            code = """
                written.wait(stream)
                with cuda.context(0):
                    sim_cuda.stall(stream, 0.06)
                    cuda.call("cuMemcpyDtoDAsync", view.address + step, view.address, 1, stream)
                consumed.record(stream)
            """
            peer(code, step=step)
        consumed.synchronize()
        assert read(memory.address, 4) == bytes([3, 1, 2, 3])
        cuda.call("cuStreamDestroy", stream)


@pytest.mark.sim_gpu
def test_the_default_stream_of_another_gpu_waits_and_cannot_record():
    stream, memory = new_stream(0), Malloc(device=1)
    torch_default = SimpleNamespace(cuda_stream=0, device=SimpleNamespace(index=1))
    with ucx_md.SharedEvent(0) as event:
        for waiter, current in (torch_default, 0), (None, 1):
            with cuda.context(0):
                sim_cuda.stall(stream, 0.1)
            event.record(stream)
            with cuda.context(current):
                event.wait(waiter)
            write(memory.address, b"!")  # on that default stream
            with cuda.context(0):
                cuda.call("cuStreamQuery", stream)  # raises if work remains
        with pytest.raises(ucx_md.InvalidParamError, match="event of GPU 0 on a stream of GPU 1"):
            event.record(torch_default)


def test_an_importer_keeps_an_event_that_its_maker_closed(peer):
    with ucx_md.SharedEvent() as event:
        peer("event = ucx_md.SharedEvent.attach(key)", key=event.export())
        own = ucx_md.SharedEvent.attach(event.export())
    peer("event.record(); event.wait(); event.synchronize()")
    own.synchronize()
    with pytest.raises(ucx_md.StaleError):
        peer("ucx_md.SharedEvent.attach(key)")
    with pytest.raises(ucx_md.InvalidParamError, match="closed"):
        event.record()


def test_an_events_key_is_no_buffers():
    with ucx_md.SharedEvent() as event, register(Malloc()) as registration:
        with pytest.raises(ucx_md.InvalidParamError, match=r"is for SharedEvent\.attach"):
            ucx_md.attach(event.export())
        with pytest.raises(ucx_md.InvalidParamError, match=r"is for attach\(\)"):
            ucx_md.SharedEvent.attach(registration.export())
