/* The part of libibverbs that registers memory, loaded at run time.
 *
 * A function that returns int gives 0 or an errno value, and sets its result only on success.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct md_ibv_device md_ibv_device;

/* The leading fields of libibverbs' structures, which its ABI fixes. */
typedef struct {
    md_ibv_device *device;
    void *ops[32];
    int cmd_fd;
} md_ibv_context;

typedef struct {
    md_ibv_context *context;
    uint32_t handle;
} md_ibv_pd;

typedef struct {
    md_ibv_context *context;
    md_ibv_pd *pd;
    void *addr;
    size_t length;
    uint32_t handle;
    uint32_t lkey;
    uint32_t rkey;
} md_ibv_mr;

/* Loads the library, which must come before any other call. Returns NULL, or why it cannot be
 * used. */
const char *md_verbs_load(void);
int md_verbs_fork_init(void);

/* The list ends with NULL. */
int md_verbs_get_devices(md_ibv_device ***list);
void md_verbs_free_devices(md_ibv_device **list);
const char *md_verbs_device_name(md_ibv_device *device);

int md_verbs_open(md_ibv_device *device, md_ibv_context **context);
int md_verbs_close(md_ibv_context *context);
/* Reads the device's largest region size, and whether any of its ports is active. */
int md_verbs_query(md_ibv_context *context, uint64_t *max_mr_size, bool *active);

int md_verbs_alloc_pd(md_ibv_context *context, md_ibv_pd **pd);
int md_verbs_dealloc_pd(md_ibv_pd *pd);
/* Imports a protection domain through a duplicate of `cmd_fd`. Undo this with md_verbs_unimport_pd,
 * and then md_verbs_close. */
int md_verbs_import_pd(int cmd_fd, uint32_t handle, md_ibv_context **context, md_ibv_pd **pd);
void md_verbs_unimport_pd(md_ibv_pd *pd);
/* Finds the device of what is claimed to be an ibv_pd. A wild pointer gives EFAULT. */
int md_verbs_device_of(uintptr_t pd, md_ibv_device **device);

/* An optional access flag, which a device may ignore. Pass it only if the library has such flags. */
enum { MD_IBV_ACCESS_RELAXED_ORDERING = 0x100000 };
bool md_verbs_has_optional_access(void);

int md_verbs_reg_mr(md_ibv_pd *pd, uintptr_t address, size_t length, int access, md_ibv_mr **mr);
int md_verbs_reg_dmabuf_mr(md_ibv_pd *pd, uintptr_t address, size_t length, int access, int fd,
                           uint64_t offset, md_ibv_mr **mr);
int md_verbs_dereg_mr(md_ibv_mr *mr);
