"""`copy` between any two layouts, against NumPy and torch. Every byte around them is a guard."""

import itertools
import random

import numpy as np
import pytest

import ucx_md
from support.copies import KINDS, Memory, noise
from support.driver import MIB, Gpu
from support.layouts import Layout, random_layout, random_shape
from support.processes import in_subprocess


def copy_and_check(gpu, kinds, to, of, **options):
    dst, src = Memory(gpu, kinds[0], to.end + 64, 1), Memory(gpu, kinds[1], of.end + 64, 2)
    to.over(dst.expected)[...] = of.over(src.expected)
    transfer = ucx_md.copy(to.view(dst), of.view(src), **options)
    transfer.wait()
    dst.check()
    src.check()
    assert transfer.nbytes == to.over(dst.expected).nbytes
    return transfer.path


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-from-".join)
def test_random_layouts_go_element_for_element(gpu, kinds):
    stream = gpu.stream()
    for seed in range(24):
        rng = random.Random(f"{kinds}{seed}")
        shape, itemsize = random_shape(rng, 20_000), rng.choice((1, 2, 3, 4, 8, 16))
        to, of = random_layout(rng, shape, itemsize), random_layout(rng, shape, itemsize, True)
        print(seed, to, of)
        with Gpu() as own:
            copy_and_check(own, kinds, to, of, stream=stream if seed % 2 else None)


@pytest.mark.parametrize(
    "kinds", [("device", "pageable"), ("pageable", "device"), ("pageable", "pageable")], ids=str
)
def test_random_layouts_that_take_several_chunks_and_threads(gpu, kinds):
    rng, done = random.Random(str(kinds)), 0
    while done < 8:
        shape, itemsize = random_shape(rng, 3_000_000), rng.choice((1, 2, 4, 8))
        to, of = random_layout(rng, shape, itemsize), random_layout(rng, shape, itemsize, True)
        if np.prod(shape) * itemsize >= 5 * MIB and max(to.end, of.end) < 40 * MIB:
            print(to, of)
            with Gpu() as own:
                copy_and_check(own, kinds, to, of)
            done += 1


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
@pytest.mark.parametrize("shape", [(1031, 2053), (2048, 1024), (7, 300_001)])
@pytest.mark.parametrize("upload", [True, False])
def test_a_large_transpose_of_pageable_memory(gpu, upload, shape, itemsize):
    device = Layout.of(lambda a: a, shape, itemsize)
    host = Layout.of(lambda a: a.T, shape[::-1], itemsize)
    step = 1 if upload else -1
    assert copy_and_check(gpu, ("device", "pageable")[::step], *(device, host)[::step]) == "staged"


@pytest.mark.parametrize(
    ("kind", "width", "path"),
    [("pinned", 2048, "direct"), ("pinned", 24, "kernel"), ("pageable", 2048, "staged")],
)
def test_a_column_shard_takes_the_path_that_suits_its_rows(gpu, kind, width, path):
    device = Layout.of(lambda a: a, (700, width), 1)
    shard = Layout.of(lambda a: a[:, width : 2 * width], (700, 4 * width), 1)
    assert copy_and_check(gpu, ("device", kind), device, shard) == path
    assert copy_and_check(gpu, (kind, "device"), shard, device) == path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_random_views_of_tensors_match_torchs_copy(device):
    torch = pytest.importorskip("torch")
    for seed in range(150):
        rng = random.Random(seed)
        shape, dtype = random_shape(rng, 50_000), rng.choice((torch.int16, torch.int64))
        places = [device, rng.choice(("cpu", device))][:: rng.choice((1, -1))]
        wholes, selects = [], []
        for place, broadcast in zip(places, (False, True), strict=True):
            layout = random_layout(rng, shape, 1, broadcast)
            layout = layout._replace(strides=tuple(map(abs, layout.strides)))
            wholes.append(torch.randint(30_000, (layout.end + 9,), dtype=dtype, device=place))
            selects.append((shape, layout.strides, layout.offset))
        expected, src = wholes[0].clone(), wholes[1].as_strided(*selects[1])
        expected.as_strided(*selects[0]).copy_(src)
        ucx_md.copy(wholes[0].as_strided(*selects[0]), src)
        assert torch.equal(wholes[0], expected), seed


def test_views_of_one_host_array_are_read_before_they_are_written():
    for seed in range(400):
        rng = random.Random(seed)
        shape, itemsize = random_shape(rng, 3000), rng.choice((1, 4))
        to, of = random_layout(rng, shape, itemsize), random_layout(rng, shape, itemsize, True)
        data = noise(max(to.end, of.end), seed)
        expected = data.copy()
        to.over(expected)[...] = of.over(data)
        ucx_md.copy(to.over(data), of.over(data))
        assert np.array_equal(data, expected), seed


def test_views_of_one_gpu_array_are_refused_only_if_they_share_a_byte(gpu):
    memory, outcomes = Memory(gpu, "device", 1 << 16, 1), set()
    for seed in range(400):
        rng = random.Random(seed)
        shape = random_shape(rng, 200)
        to, of = (random_layout(rng, shape, 2) for _ in range(2))
        of = of._replace(offset=of.offset + rng.randrange(0, to.end, 2))
        dst, src = to.over(memory.expected), of.over(memory.expected)
        if dst.ctypes.data == src.ctypes.data:
            continue  # A view may be copied onto itself.
        outcomes.add(shared := np.shares_memory(dst, src))
        if shared:
            with pytest.raises(ucx_md.InvalidParamError, match="overlaps"):
                ucx_md.copy(to.view(memory), of.view(memory))
        else:
            dst[...] = src.copy()
            ucx_md.copy(to.view(memory), of.view(memory))
        memory.check()
    assert outcomes == {False, True}


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (8, 4), (16, 2), (-12, 4)])
def test_a_destination_that_overlaps_itself_is_refused(strides):
    data = np.zeros(200, np.uint8)
    with pytest.raises(ucx_md.InvalidParamError, match="elements overlap"):
        ucx_md.copy(np.ndarray((4, 4), np.int32, data, 100, strides), np.ones((4, 4), np.int32))
    assert not data.any()


def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def peak_growth(overlapping):
    array = np.arange(1200 * 1200 * 2, dtype=np.int32).reshape(1200, 1200, 2)
    ucx_md.copy(array[:2, :, 1], array[:2, :, 0])
    before = peak()
    ucx_md.copy(array[1:, :, 0 if overlapping else 1], array[:-1, :, 0])
    return peak() - before, int(array[-1, -1, 0 if overlapping else 1])


@pytest.mark.parametrize(("overlapping", "most"), [(False, 2 * MIB), (True, 8 * MIB)])
def test_memory_stays_flat_and_only_an_overlap_takes_a_temporary(overlapping, most):
    growth, last = in_subprocess(peak_growth, overlapping).value
    assert last == 1199 * 1200 * 2 - 2
    assert growth < most


def peak_growth_of_a_plan():
    array = np.arange(1 << 22, dtype=np.uint16)
    before = peak()
    ucx_md.CopyPlan(array[1:], array[:-1], dim=0).run()
    return peak() - before, array[:3].tolist()


def test_a_plan_within_one_buffer_keeps_nothing_for_each_block():
    growth, first = in_subprocess(peak_growth_of_a_plan).value
    assert first == [0, 0, 1] and growth < 12 * MIB


def test_a_download_into_an_untouched_array_arrives_and_keeps_its_edges(gpu):
    device, array = Memory(gpu, "device", 40 * MIB, 1), np.empty(40 * MIB + 200, np.uint8)
    array[:101] = array[-99:] = 7
    ucx_md.copy(array[101:-99], device.part())
    assert np.array_equal(array[101:-99], device.expected)
    assert (array[:101] == 7).all() and (array[-99:] == 7).all()
