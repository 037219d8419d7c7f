/* Finds entry points by name and by the version that a caller was built for, and names errors.
 *
 * There is no cuGetExportTable, so the CUDA runtime, and with it torch, finds no GPU here. */
#include "sim.h"

#include <dlfcn.h>
#include <stdio.h>

/* Each function's newest revision comes first. Any other function has one ABI, named
 * NAME or NAME_v2. */
static const struct { const char *name; int since; const char *suffix; } revisions[] = {
    {"cuCtxCreate", 12050, "_v4"},        {"cuCtxCreate", 11040, "_v3"},
    {"cuCtxCreate", 0, "_v2"},            {"cuCtxGetDevice", 13000, "_v2"},
    {"cuCtxSynchronize", 13000, "_v2"},   {"cuStreamGetCtx", 12050, "_v2"},
    {"cuMemcpyBatchAsync", 13000, "_v2"}, {"cuGetProcAddress", 12000, "_v2"},
};

static void *exported(const char *name, const char *suffix)
{
    char symbol[128];
    Dl_info self;
    if (strncmp(name, "cu", 2) || !dladdr(revisions, &self))
        return NULL;
    snprintf(symbol, sizeof symbol, "%s%s", name, suffix);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    void *function = dlsym(library, symbol);
    dlclose(library);
    /* dlsym also searches libc, which has names such as cuserid. */
    return name[2] >= 'A' && name[2] <= 'Z' ? function : NULL;
}

void *symbol_find(const char *name, int version)
{
    for (size_t i = 0; i < LENGTH(revisions); i++)
        if (!strcmp(name, revisions[i].name) && version >= revisions[i].since)
            return exported(name, revisions[i].suffix);
    void *function = exported(name, "");
    return function ? function : exported(name, "_v2");
}

EXPORT cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                           int *outcome)
{
    enum { PER_THREAD_DEFAULT_STREAM = 2 };
    REQUIRE(name && function, INVALID_VALUE);
    *function = NULL;
    REQUIRE(version <= DRIVER_VERSION, INVALID_VALUE);
    REQUIRE(flags != PER_THREAD_DEFAULT_STREAM, NOT_SUPPORTED);
    *function = symbol_find(name, version);
    if (outcome)
        *outcome = !*function;
    return OK;
}

EXPORT cuGetErrorName(int error, const char **name)
{
#define NAME(symbol, code) case code: *name = "CUDA_ERROR_" #symbol; return OK;
    switch (error) {
        ERRORS(NAME)
    case OK:
        *name = "CUDA_SUCCESS";
        return OK;
    }
    *name = NULL;
    return INVALID_VALUE;
}

EXPORT cuGetErrorString(int error, const char **text)
{
#define TEXT(symbol, code) case code: *text = "simulated driver: " #symbol; return OK;
    switch (error) {
        ERRORS(TEXT)
    case OK:
        *text = "no error";
        return OK;
    }
    *text = NULL;
    return INVALID_VALUE;
}
