"""share() and multicast(), over a stand-in for MPI, over torch.distributed, and under mpirun."""

import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

import ucx_md
from doubles import sim_cuda
from support import isolated
from support.sharing import CHUNK, KINDS, FileGroup
from support.waiting import eventually
from ucx_md import cuda
from ucx_md._bench.mpi import sample_pairs

pytest_plugins = ["support.peer"]

SHARE = """
    memory = KINDS[kind]()
    write(memory.address + 8, b"rank%d" % rank)
    views = ucx_md.share(memory.span(8, 5), group)
    alive = weakref.ref(memory)
    del memory
    [*map(contents, views)]
"""
MULTICAST = """
    from doubles import sim_cuda
    from ucx_md.experimental import multicast
    team = multicast(1000, group, device=rank % cuda.device_count())
    buffer, address = team
    buffer.length, buffer.device
"""


class Ranks(list):
    def __init__(self, members, folder, *, machines=False):
        super().__init__(members)
        for rank, member in enumerate(members):
            member("group = FileGroup(folder, rank, n)", folder=folder, rank=rank, n=len(members))
            if machines:
                member("from ucx_md._share import tickets; tickets._machine = bytes([rank]) * 16")

    def __call__(self, code, **names):
        """Run code on every rank at once, and list what each returns or raises."""
        for member in self:
            member.start(code, **names)
        return [self._outcome(member) for member in self]

    @staticmethod
    def _outcome(member):
        try:
            return member.finish()
        except (ucx_md.Error, TypeError) as error:
            return error


def all_raise(outcomes, kind, text):
    return all(isinstance(each, kind) and text in str(each) for each in outcomes)


@pytest.fixture
def pair(peer, other, tmp_path):
    return Ranks([peer, other], tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_every_rank_sees_every_buffer_and_keeps_it_alive(pair, kind):
    assert pair(SHARE, kind=kind) == [[b"rank0", b"rank1"]] * 2
    pair[0]("write(views[1].address, b'R'); del views")
    assert pair[1]("contents(views[1]), contents(views[0])") == (b"Rank1", b"rank0")
    assert pair[0]("alive() is not None")
    pair[1]("del views")
    assert eventually(lambda: all(pair("alive() is None")))


def test_closing_the_views_is_collective_and_idempotent(pair):
    pair(SHARE, kind="vmm")
    assert pair("views.close(); views.close(); [*map(repr, views)]")[0][1].endswith("(closed)>")
    assert eventually(lambda: all(pair("alive() is None")))


def test_when_one_rank_cannot_export_all_raise_and_the_group_stays_usable(pair):
    outcomes = pair("ucx_md.share(bytearray(8) if rank else Shared().span(), group)")
    assert all_raise(outcomes, ucx_md.UnsupportedError, "private host memory")
    assert "rank 1 failed" in str(outcomes[0])
    outcomes = pair("ucx_md.share(Shared().span() if rank else None, group)")
    assert [type(each) for each in outcomes] == [TypeError, ucx_md.Error]
    assert pair(SHARE, kind="host") == [[b"rank0", b"rank1"]] * 2


@pytest.mark.sim_gpu
def test_when_one_rank_cannot_attach_all_raise_and_keep_nothing(pair):
    pair("memory = Malloc(); alive = weakref.ref(memory)")
    pair[0]("from doubles import sim_cuda; sim_cuda.fail('cuIpcOpenMemHandle', 999, times=-1)")
    outcomes = pair("ucx_md.share(memory.span(), group)")
    pair[0]("sim_cuda.clear_failures()")
    assert all_raise(outcomes, ucx_md.UnreachableError, "cuIpcOpenMemHandle")
    assert eventually(lambda: all(pair("memory = None; gc.collect(); alive() is None")))


def test_what_is_no_group_is_a_type_error():
    with pytest.raises(TypeError, match="mpi4py communicator"):
        ucx_md.share(b"", None)


@pytest.mark.sim_gpu
def test_views_are_for_each_ranks_own_gpu(spawn, tmp_path):
    ranks = Ranks([spawn(), spawn()], tmp_path)
    code = """
        views = ucx_md.share(Malloc(device=rank).span(), group)
        [view.device for view in views], cuda.call("cuDevicePrimaryCtxGetState", 1 - rank)[1]
    """
    assert ranks(code) == [([0, 0], 0), ([1, 1], 0)]


@pytest.mark.sim_gpu
def test_across_machines_only_fabric_handles_work(spawn, tmp_path):
    members = [spawn(SIM_CUDA_FABRIC="1", CUDA_VISIBLE_DEVICES=str(rank % 2)) for rank in range(3)]
    ranks = Ranks(members, tmp_path, machines=True)
    for kind in "host", "malloc", "vmm":
        assert all_raise(ranks(SHARE, kind=kind), ucx_md.UnreachableError, "another machine")
    assert ranks(SHARE, kind="own-vmm") == [[b"rank0", b"rank1", b"rank2"]] * 3
    ranks[0]("for view in views: view.close()")
    assert not eventually(lambda: ranks[0]("alive() is None"), 0.2)
    ranks("views.close()")
    assert eventually(lambda: all(ranks("alive() is None")))


@pytest.mark.sim_gpu
@pytest.mark.parametrize("machines", [False, True])
def test_a_multicast_write_reaches_every_rank(spawn, tmp_path, machines):
    env = {"SIM_CUDA_MULTICAST": "1", "SIM_CUDA_DEVICES": "3", "SIM_CUDA_FABRIC": str(+machines)}
    ranks = Ranks([spawn(**env) for _ in range(3)], tmp_path, machines=machines)
    assert ranks(MULTICAST) == [(1000, 0), (1000, 1), (1000, 2)]
    code = """
        with cuda.context(rank):
            cuda.call("cuMemcpyHtoD", address + 10, b"all", 3)
            cuda.call("cuCtxSynchronize")
        write(buffer.address + 13, b"!")
    """
    ranks[1](code)
    assert ranks("read(buffer.address + 10, 4)") == [b"all\0", b"all!", b"all\0"]
    code = "team.close(); is_mapped(address), sim_cuda.device_bytes_used(rank)"
    assert ranks(code) == [(False, 0)] * 3


@pytest.mark.sim_gpu
def test_whichever_multicast_step_fails_all_ranks_raise_and_keep_nothing(spawn, tmp_path):
    ranks = Ranks([spawn(SIM_CUDA_MULTICAST="1") for _ in range(2)], tmp_path)
    ranks("from doubles import sim_cuda; from ucx_md.experimental import multicast")
    for rank, call in [
        (0, "cuMulticastCreate"),
        (1, "cuMemImportFromShareableHandle"),
        (1, "cuMulticastAddDevice"),
        (0, "cuMulticastBindAddr"),
        (1, "cuMemSetAccess"),
    ]:
        ranks[rank]("sim_cuda.fail(call, 999)", call=call)
        assert all_raise(ranks(MULTICAST), ucx_md.Error, call)
        assert ranks("sim_cuda.device_bytes_used(rank)") == [0, 0]
    outcomes = ranks("multicast(1 + rank, group, device=rank)")
    assert all_raise(outcomes, ucx_md.InvalidParamError, "one size")
    outcomes = ranks("multicast(1, group, device=0)")
    assert all_raise(outcomes, ucx_md.InvalidParamError, "GPU of its own")
    ranks("from ucx_md._share import tickets; tickets._machine = bytes([rank]) * 16")
    assert all_raise(ranks(MULTICAST), ucx_md.UnsupportedError, "IMEX")


def test_multicast_without_the_hardware_is_refused_on_every_rank(pair):
    if not sim_cuda.active() and cuda.device_count() > 1:
        pytest.skip("this machine may support multicast")
    outcomes = pair(MULTICAST)
    assert all_raise(outcomes, ucx_md.UnsupportedError, "NVSwitch"), outcomes


def test_a_group_of_one_gets_its_own_buffer(tmp_path):
    buffer = ucx_md.alloc(CHUNK, shared=True, domains=())
    with ucx_md.share(buffer.view((2, -1), "int16"), FileGroup(tmp_path, 0, 1)) as (view,):
        assert (view.address, view.shape, view.dtype) == (buffer.address, (2, CHUNK // 4), "int16")


def test_a_torch_distributed_group_serves(pair, tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
        group = dist.group.WORLD
    """
    pair(code, path=tmp_path / "store")
    assert pair(SHARE, kind="malloc") == [[b"rank0", b"rank1"]] * 2
    assert pair("views.close(); dist.destroy_process_group()") == [None, None]


@pytest.mark.parametrize(("ranks", "most"), [(2, None), (5, 99), (8, 4), (8, 16), (7, 10), (72, 1)])
def test_sampled_pairs_are_spread_evenly(ranks, most):
    pairs = sample_pairs(ranks, most)
    assert len(set(pairs)) == len(pairs) == min(most or ranks**2, ranks * (ranks - 1))
    assert all(reader != owner for reader, owner in pairs)
    for role in zip(*pairs, strict=True):
        turns = [collections.Counter(role)[rank] for rank in range(ranks)]
        assert max(turns) - min(turns) <= 1


def mpirun(ranks, *arguments, **env):
    if not shutil.which("mpirun") or not importlib.util.find_spec("mpi4py"):
        isolated.missing("mpi", "mpirun or mpi4py is not installed")
    # Open MPI's switches, as variables so that other launchers ignore them.
    allowances = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^tcp,openib,ofi,uct,smcuda",
    }
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", "ucx_md", "bench", "--mpi"]
    result = subprocess.run(
        [*command, "--quick", *arguments],
        env={**os.environ, **allowances, **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_mpirun_measures_sampled_pairs_of_host_memory():
    report = json.loads(mpirun(3, "--json", "--pairs", "3", CUDA_VISIBLE_DEVICES=""))
    measured = [[rate is not None and rate > 0 for rate in row] for row in report["matrix"]]
    assert report["mem_type"] == "host"
    assert measured == [[False, True, False], [False, False, True], [True, False, False]]


def test_mpirun_prints_a_matrix_for_two_ranks_on_the_gpu():
    title, head, first, second = mpirun(2).splitlines()[-4:]
    assert "cuda memory" in title
    assert head.split() == ["0", "1"]
    assert first.split()[:2] == ["0", "-"]
    assert float(second.split()[1]) >= 0


LEAVE = """
    try:
        with {block}:
            if rank == 1:
                raise KeyError("mine")
    except KeyError:
        pass
"""


@pytest.mark.parametrize("kind", ["host", "vmm"])
def test_a_rank_that_raises_in_the_block_makes_the_others_raise(pair, kind):
    pair(SHARE, kind=kind)
    other, failed = pair(LEAVE.format(block="views"))
    assert failed is None
    assert all_raise([other], ucx_md.Error, "rank 1 failed")
    assert eventually(lambda: all(pair("alive() is None")))
    assert pair(SHARE) == [[b"rank0", b"rank1"]] * 2


def test_a_rank_that_raises_does_not_wait_and_one_that_closes_does(pair):
    pair(SHARE, kind="host")
    pair[1](LEAVE.format(block="views"))
    with pytest.raises(ucx_md.Error, match="rank 1 failed"):
        pair[0]("views.close()")
    pair(SHARE)
    pair[0].start("mine = views[0].view(5, 'uint8'); views.close(); contents(mine)")
    pair[1]("time.sleep(0.2); write(views[0].address, b'late!'); views.close()")
    assert pair[0].finish() == b"late!"


@pytest.mark.parametrize("closes", [False, True])
def test_a_rank_that_dies_is_an_error_only_if_it_had_not_left(peer, spawn, tmp_path, closes):
    ranks = Ranks([peer, spawn()], tmp_path)
    ranks(SHARE, kind="host")
    peer.start("views.close()")
    ranks[1].start("closes and (time.sleep(0.1), views.close()); os._exit(0)", closes=closes)
    if closes:
        peer.finish()
    else:
        with pytest.raises(ucx_md.UnreachableError, match="rank 1 exited"):
            peer.finish()


@pytest.mark.sim_gpu
def test_a_rank_that_raises_in_a_multicast_block_makes_the_others_raise(spawn, tmp_path):
    ranks = Ranks([spawn(SIM_CUDA_MULTICAST="1") for _ in range(2)], tmp_path)
    ranks(MULTICAST)
    assert all_raise(ranks(LEAVE.format(block="team"))[:1], ucx_md.Error, "rank 1 failed")
