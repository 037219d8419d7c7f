/* What Python calls through cffi, as `ucx_md._md`. */
#include "copy_api.h"
#include "cuda_api.h"
#include "maps.h"
#include "prefault.h"
