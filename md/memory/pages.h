/* Host pages, from mapping them to faulting them in. An `int` result is 0 or an errno. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Maps private pages at a multiple of `alignment`. Both sizes are multiples of the page's. */
int md_pages_map(size_t length, size_t alignment, uintptr_t *address);
/* Unmaps what md_pages_map made, and sets `*address` to 0. It does nothing if that is 0 already. */
void md_pages_unmap(uintptr_t *address, size_t length);

/* Asks for transparent huge pages, or for none. */
int md_pages_huge(uintptr_t address, size_t length, bool wanted);

/* Places untouched pages on a NUMA node: only there if `strict`, else there first. */
int md_pages_place(uintptr_t address, size_t length, unsigned node, bool strict);

/* Has this thread's later faults take their pages from a NUMA node while it has room. */
int md_pages_prefer_node(unsigned node);

/* prefault.c. Both calls use up to `threads` threads, which end before the call returns. */

/* Faults new pages in for writing. Unless `collapse_size` is 0, it makes huge pages of that size
 * where the kernel can, whatever the settings for transparent huge pages say. */
int md_pages_prefault(uintptr_t address, size_t length, size_t collapse_size, unsigned threads);
/* Faults in pages that may have data, on the NUMA node that this thread's own faults would use. It
 * changes no byte, and gives EINVAL before Linux 5.14. */
int md_pages_bring_in(uintptr_t address, size_t length, bool write, unsigned threads);

/* withheld.c */

/* Leaves a mapping of ours out of forked children. Call `md_pages_forget` before it is unmapped. */
int md_pages_withhold(uintptr_t address, size_t length);
/* Drops the record that md_pages_withhold made for this address, if there is one. */
void md_pages_forget(uintptr_t address);
