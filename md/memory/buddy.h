/* A buddy allocator over a range of numbers. It never touches the memory they stand for. */
#pragma once

#include <stdint.h>

typedef struct md_buddy md_buddy;

enum { MD_BUDDY_OK, MD_BUDDY_FULL, MD_BUDDY_NO_MEMORY };

/* Manages the units from `start` up to `end`, which is at most 2**63. NULL without memory. */
md_buddy *md_buddy_create(uint64_t start, uint64_t end);
void md_buddy_destroy(md_buddy *buddy);

/* Takes the lowest `count` free units in a row that start at a multiple of `alignment`,
 * which is a power of two. */
int md_buddy_take(md_buddy *buddy, uint64_t count, uint64_t alignment, uint64_t *start);

/* Gives back exactly what one call took. This needs no memory, and cannot fail. */
void md_buddy_give(md_buddy *buddy, uint64_t start, uint64_t count);

/* The most units that one call could take. */
uint64_t md_buddy_largest(const md_buddy *buddy);
