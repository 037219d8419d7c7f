/* The tree and the buddy allocator, each against a plain array. */
#include "stress.h"

#include "memory/buddy.h"
#include "base/tree.h"

#include <string.h>

enum { NODES = 300, UNITS = 1000, FIRST_UNIT = 37, BLOCKS = 64, ROUNDS = 10000 };

static bool is_in(const md_node *node, int subset) { return !subset || node->subsets >> subset & 1; }

static int check_shape(const md_node *node)
{
    if (!node)
        return 0;
    int left = check_shape(node->child[0]), right = check_shape(node->child[1]);
    CHECK(abs(left - right) <= 1 && node->height == 1 + (left > right ? left : right));
    for (int subset = 0; subset < MD_SUBSETS; subset++) {
        uintptr_t reach = is_in(node, subset) ? node->end : 0;
        for (int side = 0; side < 2; side++)
            reach = node->child[side] ? md_max(reach, node->child[side]->reach[subset]) : reach;
        CHECK(node->reach[subset] == reach);
    }
    return node->height;
}

typedef struct {
    uintptr_t start, end;
    const md_node *last;
    int count;
} query;

static bool count_node(md_node *node, void *argument)
{
    query *seen = argument;
    CHECK(node->start < seen->end && seen->start < node->end);
    CHECK(!seen->last || md_tree_follows(node, seen->last->start, (uintptr_t)seen->last));
    seen->last = node;
    seen->count++;
    return false;
}

void stress_tree(void)
{
    md_node *root = NULL, *nodes[NODES] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        md_node **node = &nodes[random_below(NODES)];
        unsigned subsets = (unsigned)random_below(1 << MD_SUBSETS);
        if (*node && random_below(2)) {
            md_tree_set_subsets(root, *node, subsets);
        } else if (*node) {
            md_tree_remove(&root, *node);
            free(*node);
            *node = NULL;
        } else {
            CHECK(*node = malloc(sizeof **node));
            (*node)->start = random_below(200);
            (*node)->end = (*node)->start + 1 + random_below(random_below(8) ? 4 : 100);
            (*node)->subsets = subsets;
            md_tree_insert(&root, *node);
        }
        check_shape(root);
        query seen = {.start = random_below(300)};
        seen.end = seen.start + 1 + random_below(20);
        int subset = (int)random_below(MD_SUBSETS);
        md_tree_walk_subset(root, subset, seen.start, seen.end, count_node, &seen);
        for (int i = 0; i < NODES; i++)
            seen.count -= nodes[i] && is_in(nodes[i], subset) && nodes[i]->start < seen.end &&
                          seen.start < nodes[i]->end;
        CHECK(!seen.count);
    }
    for (int i = 0; i < NODES; i++)
        free(nodes[i]);
}

static uint64_t longest_free(const char *taken)
{
    uint64_t longest = 0;
    for (uint64_t unit = FIRST_UNIT, run = 0; unit < UNITS; unit++)
        longest = md_max(longest, run = taken[unit] ? 0 : run + 1);
    return longest;
}

void stress_buddy(void)
{
    char taken[UNITS] = {0};
    struct {
        uint64_t start, count;
    } blocks[BLOCKS] = {0};
    md_buddy *buddy = md_buddy_create(FIRST_UNIT, UNITS);
    CHECK(buddy);
    for (int round = 0; round < ROUNDS; round++) {
        __auto_type block = &blocks[random_below(BLOCKS)];
        uint64_t count = 1 + random_below(60), alignment = 1u << random_below(6);
        if (block->count) {
            md_buddy_give(buddy, block->start, block->count);
            memset(taken + block->start, 0, block->count);
            block->count = 0;
        } else if (md_buddy_take(buddy, count, alignment, &block->start) == MD_BUDDY_OK) {
            CHECK(block->start >= FIRST_UNIT && block->start + count <= UNITS);
            CHECK(!(block->start % alignment) && !memchr(taken + block->start, 1, count));
            memset(taken + block->start, 1, block->count = count);
        } else {
            CHECK(longest_free(taken) < count + alignment - 1);
        }
        CHECK(md_buddy_largest(buddy) == longest_free(taken));
    }
    md_buddy_destroy(buddy);
}
