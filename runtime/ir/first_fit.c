/* First fit on a treap whose nodes know the widest gap below them. */
#include "ir/first_fit.h"

#include "base/hash.h"

typedef dt_placed_block node;

static size_t larger(size_t a, size_t b) {
    return a > b ? a : b;
}

static node *summarize(node *n) {
    const node *left = n->left;
    const node *right = n->right;
    n->low = left ? left->low : n->start;
    n->high = right ? right->high : n->end;
    n->widest_gap = larger(left ? larger(left->widest_gap, n->start - left->high) : 0,
                           right ? larger(right->widest_gap, right->low - n->end) : 0);
    return n;
}

/* Parts a tree into the blocks that start below `at`, and the others. */
static void split(node *tree, size_t at, node **below, node **rest) {
    if (!tree) {
        *below = *rest = NULL;
    } else if (tree->start < at) {
        split(tree->right, at, &tree->right, rest);
        *below = summarize(tree);
    } else {
        split(tree->left, at, below, &tree->left);
        *rest = summarize(tree);
    }
}

static node *join(node *below, node *above) {
    if (!below || !above) {
        return below ? below : above;
    }
    if (below->priority > above->priority) {
        below->right = join(below->right, above);
        return summarize(below);
    }
    above->left = join(below, above->left);
    return summarize(above);
}

static size_t lowest_gap(const node *n, size_t bytes) {
    size_t start = 0; /* the end of the last block before n's subtree */
    while (n) {
        const node *left = n->left;
        if (left && larger(left->low - start, left->widest_gap) >= bytes) {
            n = left;
            continue;
        }
        start = left ? left->high : start;
        if (n->start - start >= bytes) {
            break;
        }
        start = n->end;
        n = n->right;
    }
    return start;
}

void dt_first_fit_add(node **root, node *block, size_t bytes) {
    size_t start = lowest_gap(*root, bytes);
    *block =
        (node){.start = start, .end = start + bytes, .priority = dt_hash(&start, sizeof start, 0)};
    node *below;
    node *above;
    split(*root, start, &below, &above);
    *root = join(join(below, summarize(block)), above);
}

void dt_first_fit_remove(node **root, const node *block) {
    if (*root == block) {
        *root = join(block->left, block->right);
        return;
    }
    dt_first_fit_remove(block->start < (*root)->start ? &(*root)->left : &(*root)->right, block);
    summarize(*root);
}
