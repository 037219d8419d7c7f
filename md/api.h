/* What Python calls through cffi, as `ucx_md._md`. */
#include "cuda_api.h"
#include "maps.h"
#include "prefault.h"
