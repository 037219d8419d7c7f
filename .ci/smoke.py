"""Load every compiled module, and check the host copies, whose C differs between processors."""

import importlib.metadata
import platform

import numpy as np

import ucx_md

compiled = [path for path in importlib.metadata.files("ucx_md") if path.suffix == ".so"]
assert compiled
for path in compiled:
    importlib.import_module(str(path).partition(".")[0].replace("/", "."))
importlib.import_module("cuda.bindings.driver")

data = np.frombuffer(np.random.default_rng(0).bytes(8 << 20), np.uint8)  # enough to use threads
for dtype in np.uint8, np.uint16, np.uint32, np.uint64:
    matrix = data.view(dtype).reshape(1024, -1)
    for source in matrix, matrix.T, matrix[1:, 3:].T, matrix[::-1, 5:77], matrix[:, ::3]:
        target = np.zeros(source.shape, dtype)
        ucx_md.copy(target, source)
        assert np.array_equal(target, source), (dtype, source.strides)

with ucx_md.alloc(8192, shared=True) as shared, ucx_md.attach(shared.export()) as view:
    ucx_md.copy_blocks(shared, data, dst_blocks=[1, 0], src_blocks=[0, 9], block_bytes=4096)
    assert bytes(view) == bytes(data[9 * 4096 : 10 * 4096]) + bytes(data[:4096])

print(f"copies are right on {platform.machine()}, Python {platform.python_version()}")
