/* Loads libibverbs at run time, and wraps the calls that register memory. */
#include "api.h"

#include "../base/descriptors.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "abi.h"

enum { RETRIES = 100 };

/* Each row has the result, the name without "ibv_", whether the function is required (older
 * releases lack the last five), and the parameters. */
#define FUNCTIONS(F)                                                                               \
    F(int, fork_init, true, void)                                                                  \
    F(md_ibv_device **, get_device_list, true, int *)                                              \
    F(void, free_device_list, true, md_ibv_device **)                                              \
    F(const char *, get_device_name, true, md_ibv_device *)                                        \
    F(md_ibv_context *, open_device, true, md_ibv_device *)                                        \
    F(int, close_device, true, md_ibv_context *)                                                   \
    F(int, query_device, true, md_ibv_context *, md_ibv_device_attr *)                             \
    F(int, query_port, true, md_ibv_context *, uint8_t, md_ibv_port_attr *)                        \
    F(md_ibv_pd *, alloc_pd, true, md_ibv_context *)                                               \
    F(int, dealloc_pd, true, md_ibv_pd *)                                                          \
    F(md_ibv_mr *, reg_mr, true, md_ibv_pd *, void *, size_t, int)                                 \
    F(int, dereg_mr, true, md_ibv_mr *)                                                            \
    F(md_ibv_mr *, reg_mr_iova2, false, md_ibv_pd *, void *, size_t, uint64_t, unsigned)           \
    F(md_ibv_context *, import_device, false, int)                                                 \
    F(md_ibv_pd *, import_pd, false, md_ibv_context *, uint32_t)                                   \
    F(void, unimport_pd, false, md_ibv_pd *)                                                       \
    F(md_ibv_mr *, reg_dmabuf_mr, false, md_ibv_pd *, uint64_t, size_t, uint64_t, int, int)

#define MEMBER(result, name, required, ...) result (*name)(__VA_ARGS__);
static struct { FUNCTIONS(MEMBER) } ibv;

static char problem[512];

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    if (!library) {
        snprintf(problem, sizeof problem, "%s", dlerror());
        return;
    }
#define FIND(result, name, required, ...)                                                          \
    if (!(ibv.name = dlsym(library, "ibv_" #name)) && required)                                    \
        snprintf(problem, sizeof problem, "libibverbs.so.1 has no ibv_" #name);
    FUNCTIONS(FIND)
}

const char *md_verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *problem ? problem : NULL;
}

/* Stores what a constructor returns, and gives its status. Not every provider sets errno. */
#define MAKE(result, call) (errno = 0, (*(result) = (call)) ? 0 : errno ? errno : EIO)

int md_verbs_fork_init(void)
{
    return ibv.fork_init();
}

int md_verbs_get_devices(md_ibv_device ***list)
{
    return MAKE(list, ibv.get_device_list(NULL));
}

void md_verbs_free_devices(md_ibv_device **list)
{
    ibv.free_device_list(list);
}

const char *md_verbs_device_name(md_ibv_device *device)
{
    return ibv.get_device_name(device);
}

int md_verbs_open(md_ibv_device *device, md_ibv_context **context)
{
    md_fill_standard_descriptors();
    return MAKE(context, ibv.open_device(device));
}

int md_verbs_close(md_ibv_context *context)
{
    return ibv.close_device(context) ? errno : 0;
}

int md_verbs_query(md_ibv_context *context, uint64_t *max_mr_size, bool *active)
{
    md_ibv_device_attr device;
    int status = ibv.query_device(context, &device);
    if (status)
        return status;
    *max_mr_size = device.max_mr_size;
    *active = false;
    for (unsigned number = 1; number <= device.phys_port_cnt && !*active; number++) {
        md_ibv_port_attr port = {0};
        *active = !ibv.query_port(context, number, &port) && port.state == MD_IBV_PORT_ACTIVE;
    }
    return 0;
}

int md_verbs_alloc_pd(md_ibv_context *context, md_ibv_pd **pd)
{
    return MAKE(pd, ibv.alloc_pd(context));
}

int md_verbs_dealloc_pd(md_ibv_pd *pd)
{
    return ibv.dealloc_pd(pd);
}

int md_verbs_import_pd(int cmd_fd, uint32_t handle, md_ibv_context **context, md_ibv_pd **pd)
{
    if (!ibv.import_device || !ibv.import_pd || !ibv.unimport_pd)
        return EOPNOTSUPP;
    md_fill_standard_descriptors();
    int copy = fcntl(cmd_fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return errno;
    int status = MAKE(context, ibv.import_device(copy));
    if (status) {
        /* The library closes the descriptor after some failures, and not after others. */
        struct stat given, left;
        if (!fstat(cmd_fd, &given) && !fstat(copy, &left) && given.st_dev == left.st_dev &&
            given.st_ino == left.st_ino)
            close(copy);
        return status;
    }
    status = MAKE(pd, ibv.import_pd(*context, handle));
    if (status) {
        ibv.close_device(*context);
        *context = NULL;
    }
    return status;
}

void md_verbs_unimport_pd(md_ibv_pd *pd)
{
    ibv.unimport_pd(pd);
}

int md_verbs_device_of(uintptr_t pd, md_ibv_device **device)
{
    /* Follow the pointers from pd to context to device, each the first field of its structure. They
     * are read through a pipe, so that a wild pointer gives an error and not a crash. */
    int ends[2];
    md_fill_standard_descriptors();
    if (pipe2(ends, O_CLOEXEC))
        return errno;
    void *link = (void *)pd;
    bool readable = true;
    for (int step = 0; step < 2 && readable; step++)
        readable = write(ends[1], link, sizeof link) == sizeof link &&
                   read(ends[0], &link, sizeof link) == sizeof link;
    close(ends[0]);
    close(ends[1]);
    if (!readable)
        return EFAULT;
    *device = link;
    return 0;
}

bool md_verbs_has_optional_access(void)
{
    return ibv.reg_mr_iova2;
}

/* Only ibv_reg_mr_iova2 promises to drop an optional flag that the kernel does not know. */
static md_ibv_mr *reg_mr(md_ibv_pd *pd, uintptr_t address, size_t length, int access)
{
    if (access & MD_IBV_ACCESS_RELAXED_ORDERING)
        return ibv.reg_mr_iova2(pd, (void *)address, length, address, access);
    return ibv.reg_mr(pd, (void *)address, length, access);
}

int md_verbs_reg_mr(md_ibv_pd *pd, uintptr_t address, size_t length, int access, md_ibv_mr **mr)
{
    /* EAGAIN: the kernel was moving some of the pages. */
    int status = EAGAIN;
    for (int attempt = 0; attempt < RETRIES && status == EAGAIN; attempt++)
        status = MAKE(mr, reg_mr(pd, address, length, access));
    return status;
}

int md_verbs_reg_dmabuf_mr(md_ibv_pd *pd, uintptr_t address, size_t length, int access, int fd,
                           uint64_t offset, md_ibv_mr **mr)
{
    if (!ibv.reg_dmabuf_mr)
        return EOPNOTSUPP;
    return MAKE(mr, ibv.reg_dmabuf_mr(pd, offset, length, address, fd, access));
}

int md_verbs_dereg_mr(md_ibv_mr *mr)
{
    return ibv.dereg_mr(mr);
}
