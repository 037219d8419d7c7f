/* A circular, intrusive, doubly linked list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct md_link {
    struct md_link *prev, *next;
} md_link;

#define MD_CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

static inline void md_list_init(md_link *list) { list->prev = list->next = list; }

static inline bool md_list_empty(const md_link *list) { return list->next == list; }

static inline void md_list_append(md_link *list, md_link *link)
{
    link->prev = list->prev;
    link->next = list;
    list->prev->next = link;
    list->prev = link;
}

/* Leaves `link` an empty list, so removing it again is harmless. */
static inline void md_list_remove(md_link *link)
{
    link->prev->next = link->next;
    link->next->prev = link->prev;
    md_list_init(link);
}
