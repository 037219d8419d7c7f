"""Call real UCX 1.22, from the libucx-cu12 wheel. It patches libc, so load it in a subprocess."""

import functools
import importlib.util
import re
from pathlib import Path

import cffi

from support import isolated

# No module is loaded, so UCX touches no GPU or RDMA device. Nothing here makes a worker or an
# interface, so it opens no socket either.
VARIABLES = {"UCX_MODULES": "^cuda,cma,ib", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "fatal"}

ffi = cffi.FFI()
# The wheel ships no header for md_attr, which is uct_md_attr_v2_t. Its layout is that of the
# library's debugging information. Every status is a packed enumeration of one byte.
ffi.cdef("""
typedef struct {
    uint64_t field_mask, max_alloc, max_reg, flags, reg_mem_types, reg_nonblock_mem_types,
        cache_mem_types, gva_mem_types, detect_mem_types, alloc_mem_types, access_mem_types,
        dmabuf_mem_types;
    double reg_cost[2];
    char component_name[16];
    size_t rkey_packed_size;
    char local_cpus[128];
    size_t exported_mkey_packed_size;
    char global_id[256];
    size_t reg_alignment;
    uint8_t required_mem_flags;
} md_attr;
typedef struct { uint64_t field_mask; char name[16]; char rest[64]; } component_attr;
typedef struct {
    uint64_t field_mask; unsigned flags; void *address; int mem_type;
    struct { void **mds; unsigned count; } mds; const char *name; uint8_t sys_device;
} alloc_params;
typedef struct {
    uintptr_t address; size_t length; int method, mem_type; void *md, *memh; uint8_t sys_device;
} allocation;
typedef struct { uintptr_t rkey; void *handle, *type; } rkey_bundle;

int8_t uct_query_components(void ***, unsigned *);
int8_t uct_component_query(void *, component_attr *);
int8_t uct_md_config_read(void *, const char *, const char *, void **);
int8_t uct_md_open(void *, const char *, void *, void **);
int8_t uct_md_query_v2(void *, md_attr *);
int8_t uct_md_mem_reg(void *, uintptr_t, size_t, unsigned, void **);
int8_t uct_mem_alloc(size_t, int *, unsigned, alloc_params *, allocation *);
int8_t uct_mem_free(allocation *);
int8_t uct_md_mkey_pack(void *, void *, char *);
int8_t uct_rkey_unpack(void *, const char *, rkey_bundle *);
int8_t uct_rkey_ptr(void *, rkey_bundle *, uint64_t, uintptr_t *);
int8_t uct_rkey_compare(void *, uintptr_t, uintptr_t, uint64_t *, int *);
int8_t ucp_init_version(unsigned, unsigned, uint64_t *, void *, void **);
extern const char *ucs_memory_type_names[11];
""")


def need() -> None:
    if importlib.util.find_spec("libucx") is None:
        isolated.missing("ucx", "the libucx-cu12 package is not installed")
    if not (version := read("UCX_WHEEL_VERSION.txt").strip()).startswith("1.22."):
        isolated.missing("ucx", f"libucx is {version}, and the tests know the structures of 1.22")


def _path(name: str) -> Path:
    return Path(importlib.util.find_spec("libucx").origin).parent / name


def read(name: str) -> str:
    return _path(name).read_text(encoding="latin-1")


@functools.cache
def library():
    """Load UCX as its wheel does. The symbols of all its libraries are found through libucp."""
    importlib.import_module("libucx").load_library()
    return ffi.dlopen(str(_path("lib/libucp.so")))


@functools.cache
def statuses() -> dict[int, str]:
    found = re.findall(r"(UCS_OK|UCS_ERR_\w+) *= *(-?\d+)", read("include/ucs/type/status.h"))
    return {int(number): name for name, number in found}


class StatusError(Exception):
    def __init__(self, number):
        self.status = statuses()[number]
        super().__init__(self.status)


def call(function: str, *arguments, result: str | None = None):
    """Call UCX, and return what it stores through a last argument of the type `result`."""
    stored = [ffi.new(f"{result} *")] if result else []
    if status := getattr(library(), function)(*arguments, *stored):
        raise StatusError(status)
    return stored[0][0] if stored else None


def start_hooks() -> None:
    """Make a UCP context, as any user of UCX does. Its cache installs the memory hooks."""
    features_field, rma = 1, 2
    params = ffi.new("uint64_t[32]", [features_field, rma])
    call("ucp_init_version", 1, 22, params, ffi.NULL, result="void *")


def _component(name: bytes):
    found = ffi.new("void ***")
    for index in range(call("uct_query_components", found, result="unsigned")):
        attr = ffi.new("component_attr *", {"field_mask": 1})
        call("uct_component_query", found[0][index], attr)
        if ffi.string(attr.name) == name:
            return found[0][index]
    raise LookupError(name)


class Domain:
    """One of UCT's memory domains, under our method names. It stays open until the process ends."""

    def __init__(self, name: str):
        self._component = _component(name.encode())
        config = call("uct_md_config_read", self._component, ffi.NULL, ffi.NULL, result="void *")
        self._md = call("uct_md_open", self._component, name.encode(), config, result="void *")
        self.attr = ffi.new("md_attr *", {"field_mask": (1 << 19) - 1})
        call("uct_md_query_v2", self._md, self.attr)
        assert ffi.string(self.attr.component_name) == name.encode()

    def mem_reg(self, address, length):
        return call("uct_md_mem_reg", self._md, address, length, 0x3E0, result="void *")

    def mem_alloc(self, length, mem_type="host"):
        types_and_mds, by_md = 4 | 8, ffi.new("int *", 1)
        mds = ffi.new("void *[]", [self._md])
        params = {"field_mask": types_and_mds, "mds": (mds, 1)}
        params["mem_type"] = memory_types().index(mem_type)
        memory = ffi.new("allocation *")
        call("uct_mem_alloc", length, by_md, 1, ffi.new("alloc_params *", params), memory)
        return memory

    def mem_free(self, memory):
        call("uct_mem_free", memory)

    def mkey_pack(self, memory):
        key = ffi.new("char[]", self.attr.rkey_packed_size)
        call("uct_md_mkey_pack", self._md, memory.memh, key)
        return ffi.buffer(key)[:]

    def rkey_unpack(self, key):
        bundle = ffi.new("rkey_bundle *")
        call("uct_rkey_unpack", self._component, key, bundle)
        return bundle

    def rkey_ptr(self, bundle, address):
        return call("uct_rkey_ptr", self._component, bundle, address, result="uintptr_t")

    def rkey_compare(self, first, second):
        keys, params = (first.rkey, second.rkey), ffi.new("uint64_t *")
        return call("uct_rkey_compare", self._component, *keys, params, result="int")


def memory_types() -> list[str]:
    return [ffi.string(name).decode() for name in library().ucs_memory_type_names]
