/* A profiler as NVTX 3 loads one. It prints each range that is pushed and popped. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { CALLBACK_TABLES = 1, CORE_MODULE = 1, RANGE_PUSH_ASCII = 9, RANGE_POP = 11 };

typedef void (*function)(void);
typedef struct {
    size_t size;
    int (*get_module)(int module, function ***table, unsigned *size);
} callback_tables;

static int push(const char *text) { return printf("push %s\n", text); }

static int pop(void) { return printf("pop\n"); }

__attribute__((visibility("default"))) int InitializeInjectionNvtx2(const void *(*get)(uint32_t))
{
    const callback_tables *tables = get(CALLBACK_TABLES);
    function **table;
    unsigned size;
    if (!tables || !tables->get_module(CORE_MODULE, &table, &size) || size <= RANGE_POP)
        return 0;
    *table[RANGE_PUSH_ASCII] = (function)push;
    *table[RANGE_POP] = (function)pop;
    return 1;
}
