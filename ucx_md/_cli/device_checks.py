"""Check the GPUs, the RDMA devices and their NUMA nodes, for the doctor."""

import glob
import os
from collections.abc import Iterator

from ucx_md import cuda, limits
from ucx_md._base import procfs
from ucx_md._base.errors import NoDeviceError
from ucx_md._cli import machine
from ucx_md._cli.finding import Finding
from ucx_md._memory import placement

_SMALL_BAR1 = 256 << 20  # what a GPU gets without Resizable BAR


def _text(path: str) -> str:
    return procfs.read(path).strip()


def _paths(pattern: str) -> list[str]:
    return sorted(path.removeprefix(procfs.ROOT) for path in glob.glob(procfs.ROOT + pattern))


def _usable(path: str, mode: int = os.R_OK | os.W_OK) -> bool:
    return os.access(procfs.ROOT + path, mode)


def _driver() -> Iterator[Finding]:
    bindings = machine.version("cuda-bindings")
    try:
        driver = machine.cuda_driver()
    except NoDeviceError as error:
        advice = (
            "to use a GPU, install NVIDIA's driver, check CUDA_VISIBLE_DEVICES, and give a "
            "container the device (Docker: --gpus all)"
        )
        yield Finding("cuda", "note", f"{error} (cuda-bindings {bindings or 'is absent'})", advice)
        return
    names = ", ".join(f"GPU {gpu.ordinal} is {gpu.name}" for gpu in machine.gpus())
    detail = f"CUDA {driver}, cuda-bindings {bindings}; {names}"
    major = int(driver.partition(".")[0])
    if bindings and int(bindings.partition(".")[0]) > major:
        advice = f"update the driver, or match it: pip install 'cuda-bindings=={major}.*'"
        yield Finding("cuda", "warn", f"{detail}; the bindings are newer than the driver", advice)
    else:
        yield Finding("cuda", "ok", detail)


def _bar1() -> Iterator[Finding]:
    gpus = machine.gpus()
    if not gpus:
        yield Finding("bar1", "note", "there is no GPU")
    for gpu in gpus:
        # The first six lines are the GPU's PCI windows. BAR1 is the largest, and which line it has
        # differs between models.
        lines = _text(f"/sys/bus/pci/devices/{gpu.bus_id}/resource").splitlines()[:6]
        ends = [[int(word, 16) for word in line.split()[:2]] for line in lines]
        size = max((last + 1 - first for first, last in ends if last), default=0)
        detail = f"GPU {gpu.ordinal} can map {limits.format_size(size)} for GDRCopy and RDMA"
        if not size:
            detail = f"sysfs does not show GPU {gpu.ordinal} at {gpu.bus_id}"
            yield Finding("bar1", "note", detail, "read its size from nvidia-smi -q -d MEMORY")
        elif size <= _SMALL_BAR1:
            advice = "enable Resizable BAR and Above 4G Decoding in the firmware"
            yield Finding("bar1", "warn", detail, advice)
        else:
            yield Finding("bar1", "ok", detail)


def _gdrdrv() -> Iterator[Finding]:
    if _usable("/dev/gdrdrv"):
        version = _text("/sys/module/gdrdrv/version")
        yield Finding("gdrdrv", "ok", f"/dev/gdrdrv is usable; version {version or 'unknown'}")
    elif _paths("/dev/gdrdrv"):
        advice = "as root: chmod a+rw /dev/gdrdrv"
        yield Finding("gdrdrv", "warn", "this user may not open /dev/gdrdrv", advice)
    elif _paths("/sys/module/gdrdrv"):
        advice = "make it with GDRCopy's insmod.sh (Docker: --device /dev/gdrdrv)"
        yield Finding("gdrdrv", "warn", "the module is loaded, but /dev/gdrdrv is absent", advice)
    else:
        advice = "for CPU mappings of GPU memory, install GDRCopy and run modprobe gdrdrv"
        yield Finding("gdrdrv", "note", "the module is not loaded", advice)


def _gpu_direct() -> Iterator[Finding]:
    gpus = machine.gpus()
    lacking = [str(g.ordinal) for g in gpus if not cuda.attribute("DMA_BUF_SUPPORTED", g.ordinal)]
    peermem = bool(_paths("/sys/module/nvidia_peermem") or _paths("/sys/kernel/mm/memory_peers/*"))
    # An RDMA device needs either dma-buf or nvidia-peermem to reach GPU memory, so warn only if
    # there is such a device and both are missing.
    needed = bool(lacking and not peermem and _paths("/sys/class/infiniband/*"))
    if not gpus:
        yield Finding("dma-buf", "note", "there is no GPU")
    elif lacking:
        detail = f"GPU {', '.join(lacking)} cannot export its memory to an RDMA device this way"
        advice = "use NVIDIA's open kernel modules on Linux 5.12 or later, or else nvidia-peermem"
        yield Finding("dma-buf", "warn" if needed else "note", detail, advice)
    else:
        yield Finding("dma-buf", "ok", "GPU memory can be exported to an RDMA device")
    if peermem:
        yield Finding("peermem", "ok", "nvidia-peermem is loaded")
    else:
        detail = "nvidia-peermem is not loaded; RDMA needs it for GPU memory without dma-buf"
        load = "as root: modprobe nvidia-peermem" if lacking else None
        yield Finding("peermem", "warn" if needed else "note", detail, load)


def _imex() -> Iterator[Finding]:
    folder = "/dev/nvidia-caps-imex-channels"
    channels = _paths(f"{folder}/channel*")
    usable = [os.path.basename(path) for path in channels if _usable(path, os.R_OK)]
    if usable:
        yield Finding("imex", "ok", f"fabric handles can use {usable[0]}")
        return
    detail = "this user may open no channel" if channels else "there is no channel"
    advice = (
        f"to share GPU memory across NVLink nodes, run nvidia-imex and make {folder}/channel0 "
        "readable"
    )
    yield Finding("imex", "warn" if channels else "note", f"{detail} for fabric handles", advice)


def _rdma() -> Iterator[Finding]:
    devices = _paths("/sys/class/infiniband/*")
    if not devices:
        advice = "for RDMA, load the adapter's driver, or add Soft-RoCE: rdma link add rxe0 "
        yield Finding("rdma", "note", "there is no RDMA device", advice + "type rxe netdev eth0")
    nodes = {
        _text(f"{verbs}/ibdev"): f"/dev/infiniband/{os.path.basename(verbs)}"
        for verbs in _paths("/sys/class/infiniband_verbs/uverbs*")
    }
    for device in devices:
        name = os.path.basename(device)
        active = [
            f"port {os.path.basename(port)} is active: {_text(f'{port}/link_layer')}, "
            + _text(f"{port}/rate")
            for port in _paths(f"{device}/ports/*")
            if _text(f"{port}/state").endswith(": ACTIVE")
        ]
        if name not in nodes:
            yield Finding("rdma", "warn", f"{name} has no verbs", "as root: modprobe ib_uverbs")
        elif not _usable(nodes[name]):
            advice = "as root: chmod a+rw /dev/infiniband/* (Docker: --device /dev/infiniband)"
            yield Finding("rdma", "warn", f"{name}: cannot open {nodes[name]}", advice)
        elif not active:
            advice = "check the cable, and the subnet manager or the interface: rdma link show"
            yield Finding("rdma", "warn", f"{name} has no active port", advice)
        else:
            yield Finding("rdma", "ok", f"{name}: {'; '.join(active)}")


def _numa() -> Iterator[Finding]:
    nodes = placement.nodes()
    if len(nodes) < 2:
        yield Finding("numa", "ok", "there is one node")
        return
    ours = {node for node in nodes if placement.node_cpus(node)}
    folders = {f"GPU {g.ordinal}": f"/sys/bus/pci/devices/{g.bus_id}" for g in machine.gpus()}
    folders |= {os.path.basename(d): f"{d}/device" for d in _paths("/sys/class/infiniband/*")}
    found = {name: procfs.number(f"{folder}/numa_node") for name, folder in folders.items()}
    places = {name: node for name, node in found.items() if node is not None}
    detail = f"of {len(nodes)} nodes, this process runs on {', '.join(map(str, sorted(ours)))}"
    detail += "".join(f"; {name} is on {node}" for name, node in places.items())
    far = [node for node in places.values() if node not in ours]
    if far:
        advice = f"run beside the device that you use: numactl -N {far[0]} -m {far[0]} COMMAND"
        yield Finding("numa", "warn", detail, advice)
    else:
        yield Finding("numa", "ok", detail)


CHECKS = {
    "cuda": _driver,
    "bar1": _bar1,
    "gdrdrv": _gdrdrv,
    "dma-buf": _gpu_direct,
    "imex": _imex,
    "rdma": _rdma,
    "numa": _numa,
}
