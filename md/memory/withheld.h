/* Host ranges that are left out of forked children, where touching them faults. */
#pragma once

#include "base/list.h"
#include "base/tree.h"

typedef struct {
    uintptr_t start, end;
} md_page_range;

/* Whole pages of the program's own memory, which it may unmap at any time. */
typedef struct md_withheld {
    md_link link;
    /* Tells whether the ranges still have the memory that was meant. It is called during a fork, on
     * any thread, and must not call the functions below. */
    bool (*is_current)(void *holder);
    void *holder;
    size_t hidden; /* how many of the ranges the fork in progress leaves out */
    size_t count;
    struct {
        md_page_range range;
        int undo; /* the advice that ends the hiding after the fork */
    } items[];
} md_withheld;

/* Installs the fork handlers. A child runs those of all libraries in the order of installation. */
void md_withheld_set_up(void);
/* Leaves the ranges out of every fork until `md_withheld_remove`. A child starts with none. */
void md_withheld_add(md_withheld *ranges);
void md_withheld_remove(md_withheld *ranges);
/* Copies up to `room` of the ranges that a fork would leave out now, those of md_pages_withhold
 * included. Returns how many there are. */
size_t md_withheld_list(md_page_range *found, size_t room);
