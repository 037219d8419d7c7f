/* Opening and closing the library, and its versions and attributes. */
#include "gdr.h"

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 0) : otherwise;
}

static bool dmabuf_starts(void)
{
    return MINOR >= 6 && setting("SIM_GDRAPI_LIBCUDA_SO", 1) && !CUDA(cuInit, 0);
}

EXPORT struct context *gdr_open(void)
{
    CONTROL;
    bool forced = MINOR >= 6 && setting("GDRCOPY_USE_DMABUF_MMAP", 0) == 1;
    if (injected("open"))
        return NULL;
    bool module = !forced && setting("SIM_GDRAPI_MODULE", 1);
    int fd = module ? open("/dev/null", O_RDWR | O_CLOEXEC) : -1;
    bool dmabuf = fd < 0;
    if (dmabuf && !dmabuf_starts())
        return NULL;
    int minor = dmabuf ? -1 : (int)setting("SIM_GDRAPI_MODULE_MINOR", MINOR);
    bool persistent = dmabuf || (minor >= 4 && setting("SIM_GDRAPI_PERSISTENT", minor >= 5));
    struct context *context = malloc(sizeof *context);
    *context = (struct context){
        .magic = CONTEXT_MAGIC,
        .pid = owner,
        .dmabuf = dmabuf,
        .persistent = persistent,
        .coherent = setting("SIM_GDRAPI_COHERENT", 0),
        .force_pcie = dmabuf || (minor >= 5 && persistent && setting("SIM_GDRAPI_FORCE_PCIE", 1)),
        .module_minor = minor,
        .fd = fd,
    };
    return context;
}

EXPORT int gdr_close(struct context *context)
{
    CONTROL;
    check_not_forked(context);
    DEMAND(!context->pins, "pins are still live");
    if (context->fd >= 0)
        close(context->fd);
    context->magic = 0;
    return 0;
}

EXPORT void gdr_runtime_get_version(int *major, int *minor)
{
    *major = 2;
    *minor = MINOR;
}

EXPORT int gdr_driver_get_version(struct context *context, int *major, int *minor)
{
    check_context(context);
    DEMAND(!context->dmabuf, "there is no module on dma-buf");
    DEMAND(context->fd > 0, "the module's descriptor is 0");
    *major = 2;
    *minor = context->module_minor;
    return 0;
}

#if MINOR >= 5
EXPORT int gdr_get_attribute(struct context *context, int attribute, int *value)
{
    check_context(context);
    if (attribute < 1 || attribute > (MINOR >= 6 ? 3 : 2))
        return EINVAL;
    /* A module before 2.5 cannot be asked, and the library then answers 0. */
    bool answers = context->dmabuf || context->module_minor >= 5;
    *value = attribute == 3   ? context->dmabuf
             : attribute == 2 ? context->force_pcie
                              : answers && context->persistent;
    return 0;
}
#endif
