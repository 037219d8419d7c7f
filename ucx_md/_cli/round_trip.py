"""Move real bytes through a domain, by whichever means its attributes offer."""

import contextlib
import mmap
import os
from collections.abc import Iterator

import ucx_md
from ucx_md import limits
from ucx_md._base.errors import UnsupportedError
from ucx_md._base.types import MdFlag, MemoryType, Span
from ucx_md._bench.measure import check
from ucx_md._cli import worker
from ucx_md._domains import discovery
from ucx_md._domains.uct import MemoryDomain

_WINDOW = 1 << 20  # how much of the memory's end is written and read


def _load(span: Span) -> bytearray:
    data = bytearray(span.length)
    ucx_md.copy(data, span)
    return data


def _window(span: Span) -> Span:
    length = min(span.length, _WINDOW)
    return Span(span.address + span.length - length, length)


@contextlib.contextmanager
def _memory(mem_type: MemoryType, size: int, alignment: int = 1) -> Iterator[Span]:
    """Provide memory for a `with` block, as an application would before it registers that."""
    size = ucx_md.align_ptr_range(0, size, alignment)[1]
    if mem_type is MemoryType.HOST:
        limits.check_ram("the round trip", size)
        memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
        yield Span(-(-ucx_md.query(memory).address // alignment) * alignment, size, owner=memory)
        return
    allocator = discovery.first(lambda attr: mem_type in attr.alloc_mem_types)
    if allocator is None:
        raise UnsupportedError(f"no available domain allocates {mem_type} memory to try it on")
    memh = allocator.mem_alloc(size, mem_type=mem_type, alignment=alignment)
    try:
        yield Span(memh.address, size, owner=memh)
    finally:
        allocator.mem_free(memh)


def _register(domain: MemoryDomain, span: Span, mem_type: MemoryType) -> str:
    window = _window(span)
    offset, data = window.address - span.address, os.urandom(window.length)
    with ucx_md.register(span, domains=[domain]) as registration:
        if mem_type is MemoryType.HOST and MemoryType.CUDA in domain.attr.access_mem_types:
            registration.write(offset, data)
            with _memory(MemoryType.CUDA, window.length) as gpu:
                ucx_md.copy(gpu, window)
                check(_load(gpu) == data, "an upload")
                registration.write(offset, bytes(window.length))
                ucx_md.copy(window, gpu)
            check(registration.read(offset, window.length) == data, "a download")
            return "copied it to the GPU and back"
        if mem_type is MemoryType.HOST or domain._md_defines("cpu_write"):
            registration.write(offset, data)
            check(_load(window) == data, "a write by the CPU")
            check(registration.read(offset, window.length) == data, "a read by the CPU")
            return "wrote and read it by the CPU"
        ucx_md.copy(window, data)
        check(_load(window) == data, "a copy")
        return "copied to it and from it"


def read_as_peer(name: str, key: str) -> Iterator[str]:
    """Yield the bytes that a key names. This runs in a second worker."""
    with ucx_md.open_domain(name) as domain:
        rkey = domain.rkey_unpack(bytes.fromhex(key))
        yield _load(Span(domain.rkey_ptr(rkey), rkey.length)).hex()
        domain.rkey_release(rkey)


def _share(domain: MemoryDomain, memh: ucx_md.MemoryHandle) -> str:
    window = _window(Span(memh.address, memh.length))
    data = os.urandom(window.length)
    ucx_md.copy(window, data)
    if not domain._md_defines("pack"):
        check(_load(window) == data, "a copy")
        return "copied to it and from it"
    key = domain.mkey_pack(memh, window.address, window.length)
    if MdFlag.RKEY_PTR not in domain.attr.flags:
        domain.rkey_release(domain.rkey_unpack(key))
        return "packed and unpacked its key"
    seen = list(worker.results(__name__, "read_as_peer", domain.name, key.hex()))
    check(seen == [data.hex()], "a read by another process")
    return "read it from another process"


def steps(name: str, size: int) -> Iterator[str]:
    """Yield a phrase for each type of memory that passed. This runs in the worker."""
    with ucx_md.open_domain(name) as domain:
        attr = domain.attr
        registers = attr.reg_mem_types if MdFlag.REG in attr.flags else frozenset()
        allocates = attr.alloc_mem_types if MdFlag.ALLOC in attr.flags else frozenset()
        offered = [each for each in MemoryType if each in registers | allocates]
        # Managed memory is left out: too much of it can hang a GPU.
        usual = [each for each in offered if each in (MemoryType.HOST, MemoryType.CUDA)]
        for mem_type in usual or offered[:1]:
            what = f"{limits.format_size(size)} of {mem_type} memory"
            if mem_type in registers:
                with _memory(mem_type, size, attr.reg_alignment) as span:
                    done = [_register(domain, span, mem_type)]
                    if domain._md_defines("pack"):
                        largest = attr.max_reg & -attr.reg_alignment
                        memh = domain.mem_reg(span.address, min(span.length, largest))
                        done.append(_share(domain, memh))
                        domain.mem_dereg(memh)
                yield f"registered {what}, {', '.join(done)}"
            if mem_type in allocates and (mem_type not in registers or domain._md_defines("pack")):
                memh = domain.mem_alloc(size, mem_type=mem_type)
                yield f"allocated {what}, {_share(domain, memh)}"
                domain.mem_free(memh)
