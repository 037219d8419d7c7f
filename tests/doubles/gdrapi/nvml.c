/* The part of NVML that reports on BAR1, for tests that name this library in its place. */
#include "gdr.h"

EXPORT int nvmlInit_v2(void) { return 0; }
EXPORT int nvmlShutdown(void) { return 0; }

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device)
{
    unsigned part;
    *device = &bar1_total;
    return sscanf(bus_id, "%*x:%*x:%*x.%x", &part) == 1 ? 0 : 2;
}

EXPORT int nvmlDeviceGetBAR1MemoryInfo(void *device, uint64_t figures[3])
{
    DEMAND(device == &bar1_total, "unknown device");
    memcpy(figures, (uint64_t[]){bar1_total, bar1_total - bar1_used, bar1_used}, 24);
    return 0;
}
