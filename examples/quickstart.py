"""Register a NumPy array and copy it: to the GPU where there is one, else within the host."""

import sys
import time

import numpy as np

import ucx_md

gpu = any(domain.name == "cuda_copy" and domain.available for domain in ucx_md.domains())
mebibytes = 256 if gpu and "--small" not in sys.argv else 2  # an ordinary user may mlock only 8
array = np.arange(mebibytes << 18, dtype=np.int32)
back = np.zeros_like(array)

with (
    ucx_md.register(array) as registration,
    ucx_md.alloc(array.nbytes, mem_type="cuda" if gpu else "host") as target,
):
    ucx_md.copy(target, array)  # the first copy also sets things up
    start = time.perf_counter()
    ucx_md.copy(target, array)
    seconds = time.perf_counter() - start
    ucx_md.copy(back, target)
    print(f"registered {registration.length >> 20} MiB in {', '.join(registration.domains)}")
    print(f"copied it to {target.mem_type} memory in {seconds * 1e3:.2f} ms")

assert np.array_equal(back, array)
print("it came back unchanged")
