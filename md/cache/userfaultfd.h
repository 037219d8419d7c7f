/* The kernel's userfaultfd, as the watcher uses it, and a test of what this kernel's can do. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What keeps the watcher from proving regions fresh. */
typedef struct {
    const char *reason; /* NULL if nothing does */
    bool temporary;     /* the process was short of threads, descriptors or memory */
} md_watcher_problem;

/* Opens a userfaultfd that reports unmaps and returns it, or returns -1 and sets `*problem`. On a
 * kernel whose reports are too late to rely on, it returns the descriptor and sets `*problem`. */
int md_uffd_open(md_watcher_problem *problem);

/* Asks for the events of a range. Returns whether the kernel agreed. */
bool md_uffd_subscribe(int fd, uintptr_t start, uintptr_t end);

/* Returns EAGAIN while an unmap is in progress, and otherwise another errno. */
int md_uffd_probe(int fd);

/* Works as md_uffd_probe does, but with no unmap in progress it returns EINVAL only if these whole
 * pages lie in one subscribed, anonymous mapping. Its cost does not grow with the range. */
int md_uffd_probe_range(int fd, uintptr_t start, uintptr_t end);
