/* What the kernel has mapped at a range of addresses. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uintptr_t start, end; /* widened to whole mappings */
    bool readable, writable, private_anonymous; /* true of all of them */
    uintptr_t private_file_bytes; /* of the range itself: those that a write would copy */
} md_mapped;

/* 1 if the whole range is mapped, 0 if it has a hole, -1 if /proc does not tell. */
int md_maps_query(uintptr_t start, uintptr_t end, md_mapped *mapped);

/* Whether anything is mapped at an address. Cheaper than a query. */
bool md_maps_exist(uintptr_t address);

/* How many bytes of a range are not in RAM. Holes count as nothing. */
uintptr_t md_maps_absent(uintptr_t start, uintptr_t end);

/* Returns how many mappings the process has, or 0 if /proc does not tell. */
long md_maps_count(void);
/* Returns how many mappings the process may have (vm.max_map_count). */
long md_maps_limit(void);

/* Closes the descriptor that a forked child inherited, which describes the parent's memory. */
void md_maps_after_fork(void);
