/* Each rank gives a row of words: the largest norm, and a hash of the gradients on each mesh. */
#include "autograd/compare.h"

#include "autograd/leaves.h"
#include "base/context.h"
#include "comm/comm.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"

typedef struct row {
    int count;
    uint64_t *words;
    const dt_mesh **meshes; /* of each word but the first; NULL for the plain gradients */
} row;

static dt_status add_leaf(row *mine, const dt_mesh *group, const dt_tensor *leaf) {
    int column = 1;
    while (column < mine->count && mine->meshes[column] != leaf->spec->mesh) {
        column++;
    }
    mine->meshes[column] = leaf->spec->mesh;
    mine->count += column == mine->count;
    dt_tensor *grad = dt_grad_of(leaf);
    uint64_t word = 0;
    if (grad) {
        DT_TRY(dt_tensor_read(grad));
        word = dt_tensor_identity(grad);
        DT_TRY(grad->spec->mesh ? DT_OK : dt_fingerprint(grad, word, group, &word));
    }
    mine->words[column] = dt_mix(mine->words[column] + 1, word);
    return DT_OK;
}

static dt_status disagree(const row *mine, int column, int32_t a, int32_t b) {
    const char *how =
        column == 0
            ? "they gave different largest norms or norm types; give all ranks the same numbers"
        : mine->meshes[column]
            ? "they have different gradients; every rank must make the same calls of backward and "
              "zero_grad, and assign the same tensors to grad"
            : "their plain parameters have different gradients, so there is no joint norm. To sum "
              "those over the ranks, replicate the parameters on a mesh, as dt.distribute_module "
              "does; to keep them apart, clip them in a call of their own";
    return dt_invalid("ranks %d and %d disagree: %s", a, b, how);
}

/* A rank outside a mesh may have skipped its calls, so its word for that mesh does not count. */
static dt_status compare_column(const row *mine, int column, const dt_mesh *group,
                                const uint64_t *all) {
    const dt_mesh *mesh = mine->meshes[column] ? mine->meshes[column] : group;
    const uint64_t *words = all + column;
    size_t first = (size_t)group->positions[mesh->ranks[0]];
    for (int position = 1; position < mesh->size; position++) {
        size_t other = (size_t)group->positions[mesh->ranks[position]];
        if (words[other * (size_t)mine->count] != words[first * (size_t)mine->count]) {
            return disagree(mine, column, mesh->ranks[0], mesh->ranks[position]);
        }
    }
    return DT_OK;
}

static dt_status meet(const row *mine, const dt_mesh *group) {
    size_t bytes = (size_t)mine->count * sizeof *mine->words;
    uint64_t *all = malloc((size_t)group->size * bytes);
    if (!all) {
        return dt_no_memory();
    }
    dt_context.effects++;
    dt_status status = dt_comm_all_gather(group, "comparing gradients", mine->words, bytes, all);
    for (int column = 0; status == DT_OK && column < mine->count; column++) {
        status = compare_column(mine, column, group, all);
    }
    free(all);
    return status;
}

dt_status dt_compare_gradients(const dt_mesh *group, dt_tensor *const *leaves, int count,
                               double max_norm, double norm_type) {
    if (group->size == 1 || group->home < 0) {
        return DT_OK;
    }
    row mine = {1, calloc((size_t)count + 1, sizeof(uint64_t)),
                (const dt_mesh **)calloc((size_t)count + 1, sizeof(dt_mesh *))};
    dt_status status = mine.words && mine.meshes ? DT_OK : dt_no_memory();
    if (mine.words && mine.meshes) {
        mine.words[0] = dt_mix_scalar(dt_mix_scalar(0, dt_real(max_norm)), dt_real(norm_type));
        for (int i = 0; status == DT_OK && i < count; i++) {
            status = add_leaf(&mine, group, leaves[i]);
        }
        status = status == DT_OK ? meet(&mine, group) : status;
    }
    free(mine.words);
    free((void *)mine.meshes);
    return status;
}
