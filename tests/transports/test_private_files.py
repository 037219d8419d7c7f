"""A private mapping of a file that is registered for reading, as a loaded checkpoint may be."""

import mmap
import os
import platform
import re
import warnings
from pathlib import Path

import pytest

import ucx_md
from support.pages import address_of
from ucx_md import Access

SIZE = 2 << 20


@pytest.fixture
def map_file(tmp_path):
    (tmp_path / "weights").write_bytes(b"w" * SIZE)
    with open(tmp_path / "weights", "rb") as file:
        yield lambda access=mmap.ACCESS_COPY: mmap.mmap(file.fileno(), SIZE, access=access)


def smaps(mapping, field: str) -> int:
    """Return one of the kernel's figures for a mapping, in bytes."""
    pattern = rf"(?ms)^{address_of(mapping):08x}-.*?^{field}: +(\d+) kB"
    return int(re.search(pattern, Path("/proc/self/smaps").read_text())[1]) * 1024


@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", "")
    or [*map(int, re.findall(r"\d+", platform.release())[:2])] < [5, 14],
    reason="needs a working mlock, and Linux 5.14",
)
def test_host_locks_the_files_own_pages_until_someone_asks_to_write(map_file):
    mapping = map_file()
    with ucx_md.register(mapping, domains="host", access=Access.READ):
        assert (smaps(mapping, "Locked"), smaps(mapping, "Anonymous")) == (SIZE, 0)
        with ucx_md.register(mapping, domains="host"):
            assert (smaps(mapping, "Locked"), smaps(mapping, "Anonymous")) == (SIZE, SIZE)
    assert smaps(mapping, "Locked") == 0


def test_a_cuda_pin_warns_at_the_callers_line_and_still_works(gpu, map_file):
    mapping = map_file()
    with pytest.warns(ucx_md.UsageWarning, match=r"anonymous memory.*ucx_md\.copy") as caught:
        registration = ucx_md.register(mapping, domains="cuda_copy", access=Access.READ)
    with registration:
        assert [each.filename for each in caught] == [__file__]
        assert registration.read(SIZE - 1, 1) == b"w"


def test_the_warning_comes_before_the_copy_and_only_where_it_is_news(gpu, map_file):
    mapping = map_file()
    with warnings.catch_warnings(action="error", category=ucx_md.UsageWarning):
        with pytest.raises(ucx_md.UsageWarning):
            ucx_md.register(mapping, domains="cuda_copy", access=Access.READ)
        assert smaps(mapping, "Anonymous") == 0
        ucx_md.register(mapping, domains="cuda_copy").close()
        ucx_md.register(map_file(mmap.ACCESS_READ), domains="cuda_copy").close()
