/* A stress test of the C core with no Python in it, which scripts/sanitize builds and runs. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 4 };

_Noreturn void fail(const char *file, int line, const char *condition);
#define CHECK(condition)                                                                       \
    ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

/* Each thread has its own sequence, the same in every run. */
uint64_t random_below(uint64_t bound);

void in_threads(void (*work)(void));

void stress_tree(void);
void stress_cache(void);
void stress_buddy(void);
void stress_workers(void);
void stress_movers(void);
