"""A process whose standard descriptors are closed, or that has no descriptor left."""

import errno
import os

import pytest

import ucx_md
from doubles import sim_cuda
from support.descriptors import only_free
from support.processes import in_subprocess
from ucx_md import cuda, peers


def close_the_standard_descriptors_before_each_call():
    """Return the calls after which one of them was anything but closed or a placeholder."""
    kept, wrong = {}, []
    calls = {
        "register": lambda: ucx_md.register(bytearray(4096), domains="host"),
        "alloc": lambda: ucx_md.alloc(4096, shared=True, domains=()),
        "export": lambda: kept["alloc"].export(),
        "offer": lambda: peers.Offer(lambda _: os.eventfd(0)),
        "fetch": lambda: peers.fetch(kept["offer"].ticket),
        "gpu": lambda: ucx_md.alloc(4096, mem_type="cuda", shared=True),
    }
    for name, call in calls.items():
        os.closerange(0, 3)
        kept[name] = call()
        for fd in range(3):
            try:
                os.write(fd, b"a warning")
            except OSError as error:
                path = f"/proc/self/fd/{fd}"
                harmless = not os.path.exists(path) or os.readlink(path) == os.devnull
                if error.errno == errno.EBADF and harmless:
                    continue
            wrong.append((name, fd))
    return wrong, any(memoryview(kept["alloc"]))


def test_nothing_of_ours_becomes_standard_input_output_or_error():
    assert in_subprocess(close_the_standard_descriptors_before_each_call).value == ([], False)


def register_first_without_descriptors(free, prepared):
    register, limit = ucx_md.register, None
    if prepared:
        register(bytearray(8), domains="host").close()
    with only_free(free):
        try:
            register(bytearray(8)).close()
        except ucx_md.OutOfMemoryError as error:
            limit = error.limit
    with register(bytearray(8)) as registration:
        return limit, list(registration.domains), cuda.device_count() > 0


@pytest.mark.parametrize(("free", "prepared"), [(0, False), (0, True), (1, True), (3, True)])
def test_a_lack_of_descriptors_at_the_first_call_does_not_lose_the_gpu(free, prepared):
    outcome = in_subprocess(register_first_without_descriptors, free, prepared).value
    assert outcome == ("descriptors", ["cuda_copy"], True)


def start_cuda_with(free, status=0):
    """Return how a start with few descriptors ends, and the default domain afterwards."""
    register, outcome = ucx_md.register, "started"
    if status:
        sim_cuda.fail("cuInit", status)
    with only_free(free):
        try:
            cuda.driver()
        except ucx_md.Error as error:
            outcome = getattr(error, "limit", "no device")
    with register(bytearray(8)) as registration:
        return outcome, *registration.domains


def test_the_fewest_descriptors_with_which_cuda_is_tried_do_not_lose_the_gpu():
    assert in_subprocess(start_cuda_with, 15).value == ("descriptors", "cuda_copy")
    assert in_subprocess(start_cuda_with, 16).value[1] == "cuda_copy"


@pytest.mark.sim_gpu
@pytest.mark.parametrize(
    ("free", "status", "expected"),
    [
        (40, 304, ("descriptors", "cuda_copy")),
        (300, 304, ("no device", "host")),
        (40, 100, ("no device", "host")),
    ],
    ids=["vague and short", "vague with plenty", "no device"],
)
def test_a_vague_failure_with_few_descriptors_is_not_remembered(free, status, expected):
    assert in_subprocess(start_cuda_with, free, status).value == expected


def copy_first_without_descriptors():
    copy, dst = ucx_md.copy, bytearray(2)
    with only_free(0), pytest.raises(ucx_md.OutOfMemoryError, match="descriptors"):
        copy(dst, b"ab")
    copy(dst, b"cd")
    return bytes(dst)


def test_the_first_copy_names_a_lack_of_descriptors_and_the_next_one_works():
    assert in_subprocess(copy_first_without_descriptors).value == b"cd"
