/* Finding out which ranks hold which keys, and so who stores what.
 *
 * Each rank lists a claim for each of its keys. Ranks nearly always have equal listings, so only
 * those that differ are sent. The first claim on a key is the one that is stored. Where several
 * ranks hold copies, as with replicas, plain tensors or a sub-mesh for each group of ranks, the key
 * is contested: the copies are hashed, and must be equal. */
#include "io/checkpoint/save_plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "comm/comm.h"
#include "io/agree.h"
#include "io/digest.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"
#include "tensor/transfer.h"

#define OWN_KEYS "give each rank's own a key of its own, as in {[dt.rank()] = ...}"

/* A claim is a JSON list of these. The two numbers are 0 for a plain tensor or a value. */
enum {
    ENTRY,
    LAYOUT,
    IDENTITY,
    TIE,
    HAS_REPLICAS
};

typedef struct summary {
    uint64_t digest;
    uint64_t bytes;
} summary;

typedef struct save_plan {
    const char *what;
    dt_item *items;
    int64_t count;
    char *listing;      /* this rank's, as text */
    summary *summaries; /* by rank, like the rest */
    int32_t *speakers;  /* the first rank with the same listing */
    size_t *sizes;      /* of the listings that are sent */
    json_t **listings;  /* of speakers */
    json_t **claims;    /* on the key in hand */
    int64_t contests;
} save_plan;

static bool is_member(const dt_item *item) {
    return !item->tensor || !item->tensor->spec->mesh || item->tensor->spec->mesh->home >= 0;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const dt_item *)a)->key, ((const dt_item *)b)->key);
}

static int compare_tensors(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const dt_item *)a)->tensor;
    uintptr_t second = (uintptr_t)((const dt_item *)b)->tensor;
    return first == second ? compare_keys(a, b) : first < second ? -1 : 1;
}

static void find_ties(dt_item *items, int64_t count) {
    qsort(items, (size_t)count, sizeof *items, compare_tensors);
    for (int64_t i = 1; i < count; i++) {
        if (items[i].tensor && items[i].tensor == items[i - 1].tensor) {
            items[i].tie = items[i - 1].tie ? items[i - 1].tie : items[i - 1].key;
        }
    }
    qsort(items, (size_t)count, sizeof *items, compare_keys);
}

/* ---- Listings ---- */

static json_int_t layout_of(const dt_item *item) {
    bool distributed = item->tensor && item->tensor->spec->mesh;
    return distributed ? (json_int_t)(dt_facts(item->tensor->spec)->entry.hash | 1) : 0;
}

static json_int_t number_in(const json_t *claim, size_t field) {
    return json_integer_value(json_array_get(claim, field));
}

/* Where every rank has the whole value, the values are compared, so their identities need not be.
 */
static json_int_t identity_of(const dt_item *item) {
    if (!layout_of(item)) {
        return 0;
    }
    const dt_spec *spec = item->tensor->spec;
    bool whole = dt_first_replica(spec, spec->mesh->size - 1) == 0;
    return whole ? 0 : (json_int_t)dt_tensor_identity(item->tensor);
}

/* jansson's constructors accept NULL, and pass it on. */
static json_t *make_entry(const dt_item *item) {
    if (!item->tensor) {
        return json_pack("{s:s, s:s}", "type", item->type, "value", item->text);
    }
    const dt_spec *spec = item->tensor->spec;
    json_t *shape = json_array();
    for (int d = 0; d < spec->ndim; d++) {
        if (json_array_append_new(shape, json_integer(spec->shape[d])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[]}", "dtype", dt_dtype_name(item->dtype), "shape", shape,
                     "pieces");
}

static dt_status make_listing(save_plan *all) {
    json_t *listing = json_object();
    int failed = 0;
    for (const dt_item *item = all->items; item < all->items + all->count; item++) {
        if (is_member(item)) {
            bool has_replicas = layout_of(item) && dt_has_replicas(item->tensor->spec);
            failed |=
                json_object_set_new(listing, item->key,
                                    json_pack("[o, I, I, s?, b]", make_entry(item), layout_of(item),
                                              identity_of(item), item->tie, has_replicas));
        }
    }
    all->listing = failed ? NULL : json_dumps(listing, JSON_COMPACT);
    json_decref(listing);
    return all->listing ? DT_OK : dt_no_memory();
}

static dt_status find_speakers(save_plan *all) {
    size_t bytes = strlen(all->listing);
    summary mine = {dt_hash(all->listing, bytes, 0), bytes};
    DT_TRY(dt_comm_all_gather(NULL, all->what, &mine, sizeof mine, all->summaries));
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        int32_t first = 0;
        while (all->summaries[first].digest != all->summaries[rank].digest) {
            first++;
        }
        all->speakers[rank] = first;
    }
    return DT_OK;
}

static dt_status hear_listings(save_plan *all) {
    size_t *sizes = all->sizes;
    size_t total = 0;
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        sizes[rank] = all->speakers[rank] == rank ? all->summaries[rank].bytes : 0;
        total += sizes[rank];
    }
    char *texts = malloc(total + 1);
    dt_status status = dt_agree(NULL, all->what, texts ? DT_OK : dt_no_memory());
    if (status == DT_OK && texts) {
        status = dt_comm_all_gather_uneven(all->what, all->listing, sizes, texts);
    }
    size_t at = 0;
    for (int32_t rank = 0; status == DT_OK && texts && rank < dt_world.size; at += sizes[rank++]) {
        all->listings[rank] = sizes[rank] ? json_loadb(texts + at, sizes[rank], 0, NULL) : NULL;
    }
    free(texts);
    return status;
}

/* ---- Claims ---- */

static void gather_claims(save_plan *all, const char *key) {
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        int32_t speaker = all->speakers[rank];
        all->claims[rank] =
            speaker == rank ? json_object_get(all->listings[rank], key) : all->claims[speaker];
    }
}

static dt_text entry_text(const json_t *entry) {
    dt_text text = {""};
    const json_t *shape = json_object_get(entry, "shape");
    if (!shape) {
        dt_text_add(&text, "the %s %.100s", json_string_value(json_object_get(entry, "type")),
                    json_string_value(json_object_get(entry, "value")));
        return text;
    }
    int64_t sizes[DT_MAX_DIMS];
    for (size_t d = 0; d < json_array_size(shape); d++) {
        sizes[d] = number_in(shape, d);
    }
    dt_text_add(&text, "%s %s", json_string_value(json_object_get(entry, "dtype")),
                dt_shape_text((int)json_array_size(shape), sizes).chars);
    return text;
}

/* Every rank of a tensor's mesh must bring the same tensor, or part of it would be lost. */
static dt_status check_members(const save_plan *all, const dt_item *item) {
    const dt_mesh *mesh = layout_of(item) ? item->tensor->spec->mesh : NULL;
    for (int position = 0; mesh && position < mesh->size; position++) {
        int32_t rank = mesh->ranks[position];
        const json_t *claim = all->claims[rank];
        if (!claim) {
            return dt_invalid("%.200s lies on %s, but rank %d has no piece of it in its state",
                              item->key, dt_mesh_text(mesh).chars, rank);
        }
        if (number_in(claim, LAYOUT) != layout_of(item) ||
            number_in(claim, IDENTITY) != number_in(all->claims[mesh->ranks[0]], IDENTITY)) {
            return dt_invalid("%.200s lies on %s, but rank %d has another tensor under that key, "
                              "or has made or written it differently",
                              item->key, dt_mesh_text(mesh).chars, rank);
        }
    }
    return DT_OK;
}

/* Numbers the ranks that hold the same piece as this one. */
static void count_replicas(const save_plan *all, dt_item *item) {
    const dt_spec *spec = item->tensor->spec;
    item->replicas = spec->mesh != NULL;
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        if (!dt_is_sharded(spec->placements[axis])) {
            int32_t size = spec->mesh->grid.shape[axis];
            item->replica =
                item->replica * size + dt_mesh_coordinate(spec->mesh, spec->mesh->home, axis);
            item->replicas *= size;
        }
    }
    for (int32_t rank = 0; !spec->mesh && rank < dt_world.size; rank++) {
        if (all->claims[rank] && number_in(all->claims[rank], LAYOUT) == 0) {
            item->replica += rank < dt_world.rank;
            item->replicas++;
        }
    }
}

/* `first` is the lowest rank that claims the key. A tie holds only if all claims have it. */
static dt_status plan_key(save_plan *all, const char *key, int32_t first, json_t *entries) {
    gather_claims(all, key);
    json_t *entry = json_array_get(all->claims[first], ENTRY);
    json_t *tie = json_array_get(all->claims[first], TIE);
    json_int_t layout = number_in(all->claims[first], LAYOUT);
    bool tied = json_is_string(tie);
    bool contested = json_is_true(json_array_get(all->claims[first], HAS_REPLICAS));
    for (int32_t rank = first + 1; rank < dt_world.size; rank++) {
        const json_t *claim = all->claims[rank];
        if (claim && claim != all->claims[first]) {
            if (!json_equal(json_array_get(claim, ENTRY), entry)) {
                return dt_invalid("%.200s is %s on rank %d, but %s on rank %d; " OWN_KEYS, key,
                                  entry_text(entry).chars, first,
                                  entry_text(json_array_get(claim, ENTRY)).chars, rank);
            }
            tied = tied && json_equal(json_array_get(claim, TIE), tie);
        }
        contested |= claim && (!layout || number_in(claim, LAYOUT) != layout);
    }
    if (json_object_set_new(entries, key,
                            tied ? json_pack("{s:O}", "tied", tie) : json_incref(entry)) != 0) {
        return dt_no_memory();
    }
    if (tied || !json_object_get(entry, "dtype")) {
        return DT_OK;
    }
    all->contests += contested;
    dt_item *item = bsearch(&(dt_item){.key = key}, all->items, (size_t)all->count,
                            sizeof *all->items, compare_keys);
    if (item && is_member(item)) {
        item->contest = contested ? all->contests : 0;
        if (layout_of(item) == layout) {
            count_replicas(all, item);
        }
    }
    return DT_OK;
}

static dt_status plan_keys(save_plan *all, json_t *entries) {
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        if (!all->listings[all->speakers[rank]]) {
            return dt_no_memory();
        }
    }
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        const char *key;
        json_t *claim;
        json_object_foreach(all->listings[rank], key, claim) {
            DT_TRY(json_object_get(entries, key) ? DT_OK : plan_key(all, key, rank, entries));
        }
    }
    for (int64_t i = 0; i < all->count; i++) {
        gather_claims(all, all->items[i].key);
        DT_TRY(check_members(all, &all->items[i]));
    }
    /* In Lua, a misspelt variable is enough to empty a table. */
    return json_object_size(entries) ? DT_OK : dt_invalid("the state holds nothing on any rank");
}

/* ---- Values ---- */

/* This may communicate, in an order that all ranks share. A rank goes on after a failure, so as not
 * to leave those of other meshes waiting. */
static dt_status take_values(save_plan *all) {
    dt_status outcome = DT_OK;
    for (dt_item *item = all->items; item < all->items + all->count; item++) {
        if (!item->replicas && !item->contest) {
            continue;
        }
        const dt_spec *spec = item->tensor->spec;
        dt_spec draft = dt_spec_reduced(spec);
        dt_status status = dt_spec_intern(&draft, &spec);
        if (status == DT_OK) {
            status = dt_tensor_as(item->tensor, spec, &item->value);
        }
        if (status != DT_OK) {
            outcome = dt_fail(status, "%.200s: %s", item->key, dt_last_error());
        }
    }
    return outcome;
}

/* One rank's copy of a contested tensor. All zeros if it has no elements of it. */
typedef struct copy {
    uint64_t ranges;
    uint64_t content;
    uint64_t stored;
} copy;

static dt_status hash_copy(const dt_item *item, copy *result) {
    const dt_piece *piece = dt_tensor_piece(item->value);
    if (piece->numel == 0) {
        return DT_OK;
    }
    *result = (copy){.ranges = 1, .stored = item->replicas > 0};
    for (int d = 0; d < piece->ndim; d++) {
        size_t bytes = (size_t)piece->count[d] * sizeof(dt_range);
        result->ranges = dt_hash(piece->ranges[d], bytes, result->ranges) | 1;
    }
    return dt_digest_piece(item->value, item->dtype, &result->content);
}

static dt_status refuse_copy(const dt_item *item, int32_t other) {
    const dt_mesh *mesh = item->tensor->spec->mesh;
    if (mesh && mesh->positions[other] >= 0) {
        return dt_invalid("%.200s " DT_REPLICAS_DIFFER "; to keep each rank's values, save its "
                          "to_local() and " OWN_KEYS,
                          item->key, other, dt_world.rank);
    }
    return dt_invalid("%.200s has different values on ranks %d and %d; " OWN_KEYS, item->key, other,
                      dt_world.rank);
}

/* `copies` has the key's copy on each rank, `step` apart. */
static dt_status check_copy(const dt_item *item, const copy *copies, int64_t step) {
    const copy *mine = &copies[dt_world.rank * step];
    for (int32_t rank = 0; mine->ranges && rank < dt_world.size; rank++) {
        const copy *other = &copies[rank * step];
        if (other->stored && other->ranges == mine->ranges) {
            return other->content == mine->content ? DT_OK : refuse_copy(item, rank);
        }
    }
    return mine->ranges ? dt_invalid("%.200s has another mesh and layout on rank %d than on lower "
                                     "ranks; " OWN_KEYS,
                                     item->key, dt_world.rank)
                        : DT_OK;
}

static dt_status compare_copies(const save_plan *all) {
    size_t contests = (size_t)all->contests;
    copy *mine = calloc(contests * ((size_t)dt_world.size + 1), sizeof *mine);
    dt_status status = mine ? DT_OK : dt_no_memory();
    const dt_item *end = all->items + all->count;
    for (const dt_item *item = all->items; status == DT_OK && item < end; item++) {
        status = item->contest ? hash_copy(item, &mine[item->contest - 1]) : DT_OK;
    }
    status = dt_agree(NULL, all->what, status);
    if (status == DT_OK && mine) {
        const copy *copies = mine + contests;
        status =
            dt_comm_all_gather(NULL, all->what, mine, contests * sizeof *mine, mine + contests);
        for (const dt_item *item = all->items; status == DT_OK && item < end; item++) {
            status =
                item->contest ? check_copy(item, copies + item->contest - 1, all->contests) : DT_OK;
        }
        status = dt_agree(NULL, all->what, status);
    }
    free(mine);
    return status;
}

static dt_status make_plan(save_plan *all, json_t *entries) {
    bool ready =
        entries && all->summaries && all->speakers && all->sizes && all->listings && all->claims;
    DT_TRY(dt_agree(NULL, all->what, ready ? make_listing(all) : dt_no_memory()));
    if (!ready || !all->listing) {
        return DT_ERROR_MEMORY;
    }
    DT_TRY(find_speakers(all));
    DT_TRY(hear_listings(all));
    DT_TRY(dt_agree(NULL, all->what, plan_keys(all, entries)));
    DT_TRY(dt_agree(NULL, all->what, take_values(all)));
    return all->contests ? compare_copies(all) : DT_OK;
}

dt_status dt_plan_save(const char *what, dt_item *items, int64_t count, json_t *entries) {
    size_t ranks = (size_t)dt_world.size;
    save_plan all = {.what = what,
                     .items = items,
                     .count = count,
                     .summaries = calloc(ranks, sizeof(summary)),
                     .speakers = calloc(ranks, sizeof(int32_t)),
                     .sizes = calloc(ranks, sizeof(size_t)),
                     .listings = (json_t **)calloc(ranks, sizeof(json_t *)),
                     .claims = (json_t **)calloc(ranks, sizeof(json_t *))};
    find_ties(items, count);
    dt_status status = make_plan(&all, entries);
    for (size_t rank = 0; all.listings && rank < ranks; rank++) {
        json_decref(all.listings[rank]);
    }
    free(all.listing);
    free(all.summaries);
    free(all.speakers);
    free(all.sizes);
    free((void *)all.listings);
    free((void *)all.claims);
    return status;
}
