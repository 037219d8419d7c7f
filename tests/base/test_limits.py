"""The limits are read from files, which these tests lay out as each kind of machine has them."""

import os
import pickle
import resource

import pytest

import ucx_md
from ucx_md import limits
from ucx_md._base import procfs, resources
from ucx_md._memory import placement

MIB, GIB = 1 << 20, 1 << 30
V2_MOUNT = "35 24 0:30 {top} /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "36 25 0:31 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "37 25 0:32 {top} /sys/fs/cgroup/memory rw shared:17 - cgroup cgroup rw,memory\n"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that writes files of /proc and /sys. There are 60 of 64 GiB free."""

    def write(files):
        for name, text in files.items():
            path = tmp_path / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    write({"/proc/meminfo": "MemTotal:  67108864 kB\nMemFree:  1 kB\nMemAvailable:  62914560 kB"})
    return write


def v2(path="/", top="/"):
    return {"/proc/self/cgroup": f"0::{path}", "/proc/self/mountinfo": V2_MOUNT.format(top=top)}


def v2_memory(folder, limit, used, stat=""):
    files = {"max": limit, "current": used, "stat": stat}
    return {f"/sys/fs/cgroup{folder}/memory.{name}": text for name, text in files.items()}


def v1(path="/", top="/"):
    return {
        "/proc/self/cgroup": f"5:memory:{path}\n3:cpu,cpuacct:{path}\n0::/",
        "/proc/self/mountinfo": V1_MOUNTS.format(top=top),
    }


def v1_memory(folder, limit, used, stat=""):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"/sys/fs/cgroup/memory{folder}/memory.{name}": text for name, text in files.items()}


CGROUPS = {
    "v2 container": (v2() | v2_memory("", 4 * GIB, GIB), (3 * GIB, 4 * GIB)),
    "v2 unlimited": (v2() | v2_memory("", "max", GIB), None),
    "v2 over its limit": (v2() | v2_memory("", GIB, 2 * GIB), (0, GIB)),
    "v2 cache is free but tmpfs is not": (
        v2()
        | v2_memory(
            "",
            4 * GIB,
            4 * GIB,
            f"file {3 * GIB}\nshmem {GIB}\ninactive_file {GIB}\nactive_file {GIB - MIB}\n"
            f"slab_reclaimable {MIB}",
        ),
        (2 * GIB, 4 * GIB),
    ),
    "v2 parent is tighter": (
        v2("/pod/box") | v2_memory("/pod/box", 4 * GIB, GIB) | v2_memory("/pod", 8 * GIB, 7 * GIB),
        (GIB, 8 * GIB),
    ),
    "v2 outside the namespace": (v2("/../other") | v2_memory("", GIB, 0), (GIB, GIB)),
    "v1 host": (
        v1("/slurm/job")
        | v1_memory("/slurm/job", 4 * GIB, 3 * GIB, f"cache {2 * GIB}\ntotal_inactive_file {GIB}"),
        (2 * GIB, 4 * GIB),
    ),
    "v1 container told the host's path": (
        v1("/docker/abc", top="/docker/abc") | v1_memory("", 2 * GIB, GIB),
        (GIB, 2 * GIB),
    ),
    "v1 unlimited": (v1() | v1_memory("", 9223372036854771712, GIB), None),
    "v1 hidden parent": (
        v1() | v1_memory("", 9223372036854771712, GIB, f"hierarchical_memory_limit {2 * GIB}"),
        (GIB, 2 * GIB),
    ),
    "none": ({}, None),
    "garbage": (v2() | v2_memory("", "?", "?", "?"), None),
}


@pytest.mark.parametrize(("files", "room"), CGROUPS.values(), ids=CGROUPS)
def test_the_cgroup_limit_is_found(machine, files, room):
    machine(files)
    assert resources.cgroup_room() == room


@pytest.mark.parametrize("make", [ucx_md.alloc, ucx_md.Pool])
@pytest.mark.parametrize(
    "files", [v2() | v2_memory("", GIB, GIB - MIB), v1() | v1_memory("", GIB, GIB - MIB)]
)
def test_the_cgroup_limit_stops_an_allocation(machine, files, make):
    machine(files)
    with pytest.raises(ucx_md.OutOfMemoryError, match=r"of 2 MiB.*cgroup.*--memory") as caught:
        make("2M", domains=())
    error = caught.value
    assert (error.limit, error.requested) == ("cgroup", 2 * MIB)
    assert (error.available, error.total) == (MIB, GIB)
    make("512K", domains=()).close()


def test_the_tighter_of_ram_and_cgroup_is_named(machine):
    machine(v2() | v2_memory("", 100 * GIB, 0))
    limits.check_ram("a test", 59 * GIB)
    with pytest.raises(ucx_md.OutOfMemoryError, match="host RAM") as caught:
        limits.check_ram("a test", 200 * GIB)
    assert (caught.value.limit, caught.value.available) == ("ram", 60 * GIB)


def test_a_drivers_refusal_names_the_tighter_limit(machine):
    assert limits.ram_exceeded("a test", GIB).limit == "ram"
    machine(v2() | v2_memory("", GIB, 0))
    assert limits.ram_exceeded("a test", GIB).limit == "cgroup"


def test_memory_that_runs_out_part_way_stops_an_allocation(machine):
    machine(v2() | v2_memory("", GIB, 0))

    def fill(done, total):
        machine(v2_memory("", GIB, GIB))

    with pytest.raises(ucx_md.OutOfMemoryError, match="the rest of alloc") as caught:
        ucx_md.alloc("3M", domains=(), chunk_size="1M", progress=fill)
    assert caught.value.requested == 2 * MIB


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        (v2() | {"/sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        (v2("/a/b") | {"/sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (v2() | {"/sys/fs/cgroup/cpu.max": "6400000 100000"}, 16),
        *(
            (
                v1()
                | {
                    "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
                },
                count,
            )
            for quota, count in [(50000, 1), (-1, 16)]
        ),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(machine, monkeypatch, files, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    machine(files)
    assert resources.usable_cpus() == count


@pytest.fixture
def two_nodes(machine):
    nodes = "/sys/devices/system/node"
    meminfo = "Node 1 MemTotal: 8192 kB\nNode 1 MemFree: 1024 kB\nNode 1 Inactive(file): 1024 kB"
    machine({f"{nodes}/has_memory": "0-1", f"{nodes}/node1/meminfo": meminfo})


def test_a_full_numa_node_is_named(two_nodes):
    with pytest.raises(ucx_md.OutOfMemoryError, match="NUMA node 1") as caught:
        ucx_md.alloc("4M", numa_node=1, domains=())
    assert (caught.value.available, caught.value.total) == (2 * MIB, 8 * MIB)


def test_pages_that_miss_the_chosen_node_are_an_error(two_nodes):
    with pytest.raises(ucx_md.UnsupportedError, match="NUMA node 1"):
        ucx_md.alloc("1M", numa_node=1, domains=())


def test_the_node_of_a_range_is_read_from_its_mappings(machine, two_nodes):
    machine(
        {
            "/proc/self/maps": "1000-3000 rw-p 0 00:00 0\n3000-5000 rw-p 0 00:00 0",
            "/proc/self/numa_maps": "1000 bind:1 anon=2 N1=2\n3000 default anon=2 N0=1 N1=1",
        }
    )
    assert placement.node_of(0x2000, 0x1000) == 1
    assert placement.node_of(0x2000, 0x2000) is None


@pytest.mark.parametrize(("said", "node"), [("1", 1), ("-1", None)])
def test_the_gpus_node_is_read_from_its_pci_device(machine, said, node):
    from ucx_md import cuda

    with cuda.context() as device:
        bus_id = cuda.call("cuDeviceGetPCIBusId", 32, device).partition(b"\0")[0].decode()
    machine({f"/sys/bus/pci/devices/{bus_id.lower()[-12:]}/numa_node": said})
    assert placement.gpu_node() == node


def test_huge_pages_asked_for_by_name_warn_where_there_are_none(machine):
    machine({"/sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]"})
    with pytest.warns(RuntimeWarning, match="transparent_hugepage/enabled"):
        ucx_md.alloc("4M", huge_pages=True, domains=()).close()


@pytest.mark.parametrize(
    "limit", ["gpu", "bar1", "ram", "cgroup", "memlock", "pool", "fragmentation"]
)
def test_an_error_gives_the_operation_and_the_figures(limit):
    error = pickle.loads(pickle.dumps(limits.exceeded("a test", limit, 3 * GIB, MIB, 4 * GIB)))
    assert isinstance(error, MemoryError)
    assert (error.limit, error.requested, error.available) == (limit, 3 * GIB, MIB)
    for part in ("a test", "3 GiB (3221225472 bytes) requested", "1 MiB", "4 GiB"):
        assert part in str(error)


def test_the_locked_memory_error_says_how_to_raise_the_limit(machine, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (8 * MIB, 8 * MIB))
    machine({"/proc/self/status": "Name:\tpython\nVmLck:\t    2048 kB\nVmPin:\t       0 kB"})
    error = limits.memlock_exceeded("mlock", GIB)
    assert (error.limit, error.available, error.total) == ("memlock", 6 * MIB, 8 * MIB)
    ways = "ulimit -l", "--ulimit memlock=-1", "systemd service: LimitMEMLOCK=infinity"
    for way in *ways, "LimitMEMLOCK=infinity in the node's containerd.service":
        assert way in str(error)


def test_the_descriptor_error_counts_descriptors():
    error = limits.descriptors_exceeded("memfd_create")
    assert error.total == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert f"1 requested, 0 free, {error.total} in total" in str(error)


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (10240, "10 KiB"), (3 * GIB // 2, "1.5 GiB"), (2**64, "16 EiB")],
)
def test_sizes_are_written_for_people(nbytes, text):
    assert limits.format_size(nbytes) == text
