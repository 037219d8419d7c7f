/* What Python calls through cffi, as `ucx_md._native.api`. */
#include "cuda/cuda_api.h"
#include "base/maps.h"
#include "memory/pages.h"
