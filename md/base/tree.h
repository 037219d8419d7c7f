/* An intrusive interval tree (AVL). Intervals are half open, and may overlap or repeat. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A node may be in some of a tree's subsets. A walk of one subset costs nothing for the nodes
 * outside it. Subset 0 has every node. */
enum { MD_SUBSETS = 4 };

typedef struct md_node {
    uintptr_t start, end;
    uintptr_t reach[MD_SUBSETS]; /* for each subset, the greatest end in this subtree */
    struct md_node *child[2];
    int height;
    unsigned subsets; /* bit n is set if the node is in subset n; bit 0 is not read */
} md_node;

static inline uintptr_t md_min(uintptr_t a, uintptr_t b) { return a < b ? a : b; }
static inline uintptr_t md_max(uintptr_t a, uintptr_t b) { return a > b ? a : b; }

/* Whether `node` sorts after a node with this start and this address, which may have been removed
 * since. Equal starts are ordered by the nodes' own addresses, so that the order is total. */
static inline bool md_tree_follows(const md_node *node, uintptr_t start, uintptr_t address)
{
    return node->start != start ? node->start > start : (uintptr_t)node > address;
}

/* Returns true to stop the walk. It may change subsets, but must not insert or remove. */
typedef bool md_visitor(md_node *node, void *argument);

void md_tree_insert(md_node **root, md_node *node);
void md_tree_remove(md_node **root, md_node *node);
/* Changes the subsets of a node that is in the tree. */
void md_tree_set_subsets(md_node *root, md_node *node, unsigned subsets);

/* Visits, by rising start, a subset's nodes that start before `before` and end after `after`.
 * Returns the one that stopped the walk. */
md_node *md_tree_walk_subset(md_node *root, int subset, uintptr_t after, uintptr_t before,
                             md_visitor *visit, void *argument);

static inline md_node *md_tree_walk(md_node *root, uintptr_t after, uintptr_t before,
                                    md_visitor *visit, void *argument)
{
    return md_tree_walk_subset(root, 0, after, before, visit, argument);
}
