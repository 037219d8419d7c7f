/* Showing each copy to a profiler as an NVTX range, and naming paths.
 *
 * NVTX has no library to link. A profiler names its own library in an environment variable, and
 * that library fills in a table of functions which it gets from us. */
#include "engine.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NVTX 3's numbers for its export tables, for its core module and for that module's functions. */
enum { CALLBACKS = 1, VERSION_INFO = 3 };
enum { CORE = 1, MODULES = 7 };
enum { RANGE_PUSH = 9, RANGE_POP = 11, FUNCTIONS = 16 };

typedef void (*function)(void);
static function functions[MODULES][FUNCTIONS], *tables[MODULES][FUNCTIONS + 1];

static int get_table(int module, function ***table, unsigned *size)
{
    if (module < CORE || module >= MODULES)
        return 0;
    for (int i = 1; i < FUNCTIONS; i++)
        tables[module][i] = &functions[module][i];
    if (table)
        *table = tables[module];
    if (size)
        *size = FUNCTIONS;
    return 1;
}

static void note_version(uint32_t version) { (void)version; }

static const void *get_export(uint32_t which)
{
    static const struct {
        size_t size;
        int (*get)(int, function ***, unsigned *);
    } callbacks = {sizeof callbacks, get_table};
    static const struct {
        size_t size;
        uint32_t version, reserved;
        void (*note)(uint32_t);
    } version = {sizeof version, 3, 0, note_version};
    return which == CALLBACKS ? (const void *)&callbacks : which == VERSION_INFO ? &version : NULL;
}

static void attach(void)
{
    const char *path = getenv("NVTX_INJECTION64_PATH");
    void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
    int (*start)(const void *(*)(uint32_t)) = NULL;
    if (library)
        *(void **)&start = dlsym(library, "InitializeInjectionNvtx2");
    if (!start || !start(get_export) || !functions[CORE][RANGE_POP] || !functions[CORE][RANGE_PUSH])
        memset(functions, 0, sizeof functions);
}

void md_name_paths(unsigned paths, char *text)
{
    static const char *const names[] = {"memmove", "direct", "driver-staged", "staged", "kernel"};
    strcpy(text, paths ? "" : "none");
    for (unsigned i = 0; paths >> i; i++)
        if (paths >> i & 1)
            strcat(strcat(text, *text ? "+" : ""), names[i]);
}

void md_range_begin(const md_copy_request *request)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, attach);
    if (!functions[CORE][RANGE_PUSH])
        return;
    char paths[MD_PATH_TEXT], text[MD_PATH_TEXT + 48];
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < request->routed_count; i++)
        bytes += md_pair_bytes(&request->routed[i]);
    md_name_paths(request->paths, paths);
    snprintf(text, sizeof text, "ucx_md %s %" PRIu64 " B", paths, bytes);
    ((int (*)(const char *))functions[CORE][RANGE_PUSH])(text);
}

void md_range_end(void)
{
    if (functions[CORE][RANGE_POP])
        ((int (*)(void))functions[CORE][RANGE_POP])();
}
