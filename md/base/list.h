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

/* Moves all the links of `list` to just before `place`, which is in another list. */
static inline void md_list_splice(md_link *place, md_link *list)
{
    if (md_list_empty(list))
        return;
    list->next->prev = place->prev;
    place->prev->next = list->next;
    list->prev->next = place;
    place->prev = list->prev;
    md_list_init(list);
}

/* Leaves `link` an empty list, so removing it again is harmless. */
static inline void md_list_remove(md_link *link)
{
    link->prev->next = link->next;
    link->next->prev = link->prev;
    md_list_init(link);
}
