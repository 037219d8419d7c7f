/* A libibverbs that records calls and moves no data. It covers what Soft-RoCE cannot: several
 * devices, dma-buf, imports, a small max_mr_size and failures. Tests set and read `sim_verbs`. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "abi.h"
#include "api.h"

struct {
    /* Settings. `active` has a bit for each device. */
    int64_t devices, active, max_mr_size, dmabuf, imports, reg_errno, reg_failures, dmabuf_errno;
    int64_t fork_safe; /* set by ibv_fork_init */
    /* What is open. */
    int64_t contexts, pds, mrs;
    /* The latest registration. `dmabuf_size` is 0 if it was by address. */
    int64_t address, length, access, pd_handle, dmabuf_size, dmabuf_offset;
} sim_verbs;

struct md_ibv_device {
    const char *name, *file;
};

static md_ibv_device devices[] = {{"sim0", "/dev/null"}, {"sim1", "/dev/zero"}};
static uint32_t last_handle;

static void *fail(int code)
{
    errno = code;
    return NULL;
}

static void *make(size_t size, int64_t *count)
{
    ++*count;
    return calloc(1, size);
}

static int destroy(void *object, int64_t *count)
{
    --*count;
    free(object);
    return 0;
}

int ibv_fork_init(void)
{
    sim_verbs.fork_safe = 1;
    return 0;
}

/* Acts as the library does after ibv_fork_init on an old kernel, but does not count overlaps. */
static void advise_fork(const md_ibv_mr *mr, int advice)
{
    uintptr_t start = (uintptr_t)mr->addr & -(uintptr_t)getpagesize();
    if (sim_verbs.fork_safe)
        madvise((void *)start, (uintptr_t)mr->addr + mr->length - start, advice);
}

md_ibv_device **ibv_get_device_list(int *count __attribute__((unused)))
{
    md_ibv_device **list = calloc(sim_verbs.devices + 1, sizeof *list);
    for (int index = 0; index < sim_verbs.devices; index++)
        list[index] = &devices[index];
    return list;
}

void ibv_free_device_list(md_ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(md_ibv_device *device)
{
    return device->name;
}

static md_ibv_context *new_context(md_ibv_device *device, int fd)
{
    md_ibv_context *context = make(sizeof *context, &sim_verbs.contexts);
    *context = (md_ibv_context){.device = device, .cmd_fd = fd};
    return context;
}

md_ibv_context *ibv_open_device(md_ibv_device *device)
{
    return new_context(device, open(device->file, O_RDWR | O_CLOEXEC));
}

md_ibv_context *ibv_import_device(int fd)
{
    struct stat given, file;
    if (fstat(fd, &given))
        return fail(EINVAL);
    for (int index = 0; index < sim_verbs.devices; index++)
        if (!stat(devices[index].file, &file) && given.st_rdev == file.st_rdev)
            return sim_verbs.imports ? new_context(&devices[index], fd) : fail(EOPNOTSUPP);
    return fail(ENODEV);
}

int ibv_close_device(md_ibv_context *context)
{
    close(context->cmd_fd);
    return destroy(context, &sim_verbs.contexts);
}

int ibv_query_device(md_ibv_context *context __attribute__((unused)), md_ibv_device_attr *attr)
{
    *attr = (md_ibv_device_attr){.max_mr_size = sim_verbs.max_mr_size, .phys_port_cnt = 2};
    return 0;
}

int ibv_query_port(md_ibv_context *context, uint8_t port, md_ibv_port_attr *attr)
{
    bool active = port == 2 && sim_verbs.active >> (context->device - devices) & 1;
    attr->state = active ? MD_IBV_PORT_ACTIVE : 1;
    return 0;
}

md_ibv_pd *ibv_import_pd(md_ibv_context *context, uint32_t handle)
{
    if (handle > last_handle)
        return fail(ENOENT);
    md_ibv_pd *pd = make(sizeof *pd, &sim_verbs.pds);
    *pd = (md_ibv_pd){context, handle};
    return pd;
}

md_ibv_pd *ibv_alloc_pd(md_ibv_context *context)
{
    return ibv_import_pd(context, ++last_handle);
}

int ibv_dealloc_pd(md_ibv_pd *pd)
{
    return destroy(pd, &sim_verbs.pds);
}

void ibv_unimport_pd(md_ibv_pd *pd)
{
    ibv_dealloc_pd(pd);
}

md_ibv_mr *ibv_reg_mr_iova2(md_ibv_pd *pd, void *address, size_t length, uint64_t iova,
                            unsigned access)
{
    if (sim_verbs.reg_failures > 0 && sim_verbs.reg_failures--)
        return fail(sim_verbs.reg_errno);
    if (length > (uint64_t)sim_verbs.max_mr_size || pd->handle > last_handle)
        return fail(EINVAL);
    sim_verbs.address = iova;
    sim_verbs.length = length;
    sim_verbs.access = access;
    sim_verbs.pd_handle = pd->handle;
    sim_verbs.dmabuf_size = sim_verbs.dmabuf_offset = 0;
    uint32_t key = ++last_handle;
    md_ibv_mr *mr = make(sizeof *mr, &sim_verbs.mrs);
    *mr = (md_ibv_mr){pd->context, pd, address, length, key, key, ~key};
    advise_fork(mr, MADV_DONTFORK);
    return mr;
}

/* On a kernel that lacks optional access flags, older releases fail if one comes this way. */
md_ibv_mr *ibv_reg_mr(md_ibv_pd *pd, void *address, size_t length, int access)
{
    if (access & MD_IBV_ACCESS_RELAXED_ORDERING)
        return fail(EINVAL);
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

md_ibv_mr *ibv_reg_dmabuf_mr(md_ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                             int access)
{
    if (!sim_verbs.dmabuf)
        return fail(EOPNOTSUPP);
    if ((offset ^ iova) % getpagesize())
        return fail(EINVAL);
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0)
        return NULL;
    if (sim_verbs.dmabuf_errno)
        return fail(sim_verbs.dmabuf_errno);
    if (offset + length > (uint64_t)size)
        return fail(EINVAL);
    md_ibv_mr *mr = ibv_reg_mr_iova2(pd, (void *)iova, length, iova, access);
    sim_verbs.dmabuf_size = size;
    sim_verbs.dmabuf_offset = offset;
    return mr;
}

int ibv_dereg_mr(md_ibv_mr *mr)
{
    advise_fork(mr, MADV_DOFORK);
    return destroy(mr, &sim_verbs.mrs);
}
