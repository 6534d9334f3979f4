/* What attention's kernels share: which keys a query sees, and which weights dropout keeps. */
#ifndef DT_DEVICE_CUDA_KERNELS_ATTENTION_CUH
#define DT_DEVICE_CUDA_KERNELS_ATTENTION_CUH

#include "device/cuda/kernels/groups.cuh"

#include <curand_kernel.h>

extern "C" {
#include "device/attention.h"
#include "device/patterns.h"
}

namespace dt {

struct operand {
    char *data; /* NULL if there is none */
    int64_t stride[4];
    dt_dtype dtype;

    static operand of(const dt_array *array) {
        operand result = {};
        for (int d = 0; array && d < array->ndim; d++) {
            result.data = (char *)array->data;
            result.stride[d] = byte_stride(array, d);
            result.dtype = array->dtype;
        }
        return result;
    }

    DEVICE char *at(int64_t batch, int64_t head, int64_t row, int64_t column) const {
        return data + batch * stride[0] + head * stride[1] + row * stride[2] + column * stride[3];
    }
};

/* The global indices that a piece holds along a dim. */
struct indices {
    const int64_t *listed; /* NULL if they are consecutive */
    int64_t first, count, global;

    dt_status init(scratch *memory, const dt_piece *piece, int dim) {
        *this = {nullptr, piece->count[dim] ? piece->ranges[dim]->lo : 0, piece->shape[dim],
                 piece->global[dim]};
        if (piece->count[dim] <= 1) {
            return DT_OK;
        }
        dt_piece line = {1,  count, {global}, {count}, {piece->count[dim]}, {piece->ranges[dim]},
                         {}, {}};
        dt_array list = {nullptr, DT_INT64, 1, false, {count}, {1}, nullptr};
        dt_pattern steps = {DT_PATTERN_ARANGE, dt_integer(0), dt_integer(1), 0, 0, 0, nullptr};
        DT_TRY(dt_scratch_array(memory, &list, DT_INT64));
        listed = (const int64_t *)list.data;
        return dt_cuda_generate(&list, &line, &steps);
    }

    DEVICE int64_t at(int64_t local) const {
        return listed ? listed[local] : first + local;
    }

    DEVICE int64_t count_below(int64_t index) const {
        int64_t lo = 0;
        int64_t hi = listed ? count : 0;
        ROLLED while (lo < hi) {
            int64_t middle = (lo + hi) / 2;
            bool is_below = listed[middle] < index;
            lo = is_below ? middle + 1 : lo;
            hi = is_below ? hi : middle;
        }
        return listed ? lo : dt_min(dt_max(index - first, 0), count);
    }
};

/* Its functions take local indices. */
struct attention_options {
    indices batches, heads, queries, keys;
    operand mask, documents;
    attribute<int64_t> length;
    attribute<double> scale;
    int64_t window;
    const uint64_t *stream; /* NULL without dropout */
    float dropout;
    double kept_factor;

    dt_status init(scratch *memory, const dt_launch *work, const dt_attention &given) {
        mask = operand::of(given.mask);
        documents = operand::of(given.documents);
        window = given.sight.window;
        stream = given.stream ? (const uint64_t *)given.stream->data : nullptr;
        dropout = (float)given.dropout;
        kept_factor = dt_dropout_factor(given.dropout);
        DT_TRY(length.init(memory, work, DT_ATTENTION_LENGTH, given.sight.length));
        DT_TRY(scale.init(memory, work, DT_ATTENTION_SCALE, given.scale));
        DT_TRY(stream ? batches.init(memory, given.queries, 0) : (dt_status)DT_OK);
        DT_TRY(stream ? heads.init(memory, given.queries, 1) : (dt_status)DT_OK);
        DT_TRY(queries.init(memory, given.queries, 2));
        return keys.init(memory, given.keys, 2);
    }

    /* A length that is out of range is reported, and meanwhile must not lead outside the arrays. */
    DEVICE dt_sight sight() const {
        return {queries.global, dt_min(dt_max(length.get(), 0), keys.global), window};
    }

    DEVICE void check_length() const {
        if (length.is_mine_to_check() && length.get() != sight().length) {
            report(length.fault, DT_CUDA_BAD_LENGTH, length.get(), keys.global);
        }
    }

    DEVICE dt_range keys_seen(int64_t query) const {
        dt_range seen = dt_keys_seen(sight(), queries.at(query));
        return {keys.count_below(seen.lo), keys.count_below(seen.hi)};
    }

    DEVICE bool hides_by_values() const {
        return documents.data || (mask.data && mask.dtype == DT_BOOL);
    }

    DEVICE int64_t document(int64_t batch, int64_t position) const {
        return load_one<int64_t>(documents.at(batch, position, 0, 0), documents.dtype);
    }

    /* Whether the documents and a bool mask let a query see a key that its position allows. */
    DEVICE bool allows(int64_t batch, int64_t head, int64_t query, int64_t key) const {
        if (mask.data && mask.dtype == DT_BOOL && !*mask.at(batch, head, query, keys.at(key))) {
            return false;
        }
        int64_t own = documents.data ? dt_query_position(sight(), queries.at(query)) : 0;
        return !documents.data ||
               (own >= 0 && document(batch, own) == document(batch, keys.at(key)));
    }

    template <class M>
    DEVICE M score(M product, int64_t batch, int64_t head, int64_t query, int64_t key) const {
        product *= (M)scale.get();
        if (mask.data && mask.dtype != DT_BOOL) {
            product +=
                load_one<M, any_float>(mask.at(batch, head, query, keys.at(key)), mask.dtype);
        }
        return product;
    }

    /* Whether dropout keeps a weight. Call it only if there is a stream. */
    DEVICE bool keeps(int64_t batch, int64_t head, int64_t query, int64_t key) const {
        uint64_t index = (uint64_t)(batches.at(batch) * heads.global + heads.at(head));
        index = (index * queries.global + queries.at(query)) * keys.global + keys.at(key);
        uint4 counter = make_uint4((uint32_t)stream[1], (uint32_t)(stream[1] >> 32),
                                   (uint32_t)(index / 4), (uint32_t)(index / 4 >> 32));
        uint4 bits = curand_Philox4x32_10(
            counter, make_uint2((uint32_t)stream[0], (uint32_t)(stream[0] >> 32)));
        uint32_t word = index & 2 ? (index & 1 ? bits.w : bits.z) : (index & 1 ? bits.y : bits.x);
        return dt_float_unit(word) >= dropout;
    }
};

} // namespace dt

#endif
