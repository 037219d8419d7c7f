/* An AVL interval tree. It allocates nothing, so it can be changed under the table's mutex. */
#include "tree.h"

#include <stddef.h>

static int height(const md_node *node) { return node ? node->height : 0; }

static bool is_in(const md_node *node, int subset) { return (node->subsets | 1) >> subset & 1; }

static md_node *refresh(md_node *node)
{
    node->height = 1;
    for (int subset = 0; subset < MD_SUBSETS; subset++)
        node->reach[subset] = is_in(node, subset) ? node->end : 0;
    for (int side = 0; side < 2; side++) {
        const md_node *child = node->child[side];
        if (child && child->height >= node->height)
            node->height = child->height + 1;
        for (int subset = 0; child && subset < MD_SUBSETS; subset++)
            node->reach[subset] = md_max(node->reach[subset], child->reach[subset]);
    }
    return node;
}

static md_node *lift(md_node *node, int side)
{
    md_node *child = node->child[side];
    node->child[side] = child->child[!side];
    child->child[!side] = refresh(node);
    return refresh(child);
}

static md_node *balance(md_node *node)
{
    int lean = height(node->child[1]) - height(node->child[0]);
    if (lean >= -1 && lean <= 1)
        return refresh(node);
    int side = lean > 0;
    md_node *child = node->child[side];
    if (height(child->child[!side]) > height(child->child[side]))
        node->child[side] = lift(child, !side);
    return lift(node, side);
}

static int side_of(const md_node *node, const md_node *parent)
{
    return md_tree_follows(node, parent->start, (uintptr_t)parent);
}

void md_tree_insert(md_node **root, md_node *node)
{
    if (!*root) {
        node->child[0] = node->child[1] = NULL;
        *root = refresh(node);
        return;
    }
    md_tree_insert(&(*root)->child[side_of(node, *root)], node);
    *root = balance(*root);
}

void md_tree_remove(md_node **root, md_node *node)
{
    if (*root != node) {
        md_tree_remove(&(*root)->child[side_of(node, *root)], node);
        *root = balance(*root);
    } else if (!node->child[1]) {
        *root = node->child[0];
    } else {
        md_node *next = node->child[1];
        while (next->child[0])
            next = next->child[0];
        md_tree_remove(&node->child[1], next);
        next->child[0] = node->child[0];
        next->child[1] = node->child[1];
        *root = balance(next);
    }
}

void md_tree_set_subsets(md_node *root, md_node *node, unsigned subsets)
{
    if (root == node)
        node->subsets = subsets;
    else
        md_tree_set_subsets(root->child[side_of(node, root)], node, subsets);
    refresh(root);
}

md_node *md_tree_walk_subset(md_node *root, int subset, uintptr_t after, uintptr_t before,
                             md_visitor *visit, void *argument)
{
    for (md_node *node = root; node && node->reach[subset] > after; node = node->child[1]) {
        md_node *found =
            md_tree_walk_subset(node->child[0], subset, after, before, visit, argument);
        if (found)
            return found;
        if (node->start >= before)
            break;
        if (node->end > after && is_in(node, subset) && visit(node, argument))
            return node;
    }
    return NULL;
}
