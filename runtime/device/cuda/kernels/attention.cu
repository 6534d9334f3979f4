/* Attention with an online softmax, so that the scores never reach memory.
 *
 * A running result is kept relative to the largest score so far, and is scaled down when a larger
 * one comes. Two such results merge in the same way. */
#include "device/cuda/kernels/attention.cuh"

using namespace dt;

namespace {

struct attention_job {
    operand out, lse, q, k, v;
    attention_options options;
    int64_t queries, depth, width;

    /* A block has one part of one band of the queries of one head. */
    int64_t blocks;
    dt_divider parts, bands, heads, heads_per_group;

    /* For decoding, where a band is one query and a part is some of the keys. */
    int threads_per_key;
    void *partials; /* for each block: its results, its largest score and its total */
};

struct block_place {
    int64_t part, band, head, group, batch;

    DEVICE block_place(const attention_job &job, int64_t block) {
        part = divide(block, job.parts);
        band = divide(block, job.bands);
        group = head = divide(block, job.heads);
        batch = block;
        divide(group, job.heads_per_group);
    }
};

/* Turns scores into weights and adds them to `total`. Returns the factor for earlier results.
 * `threads` neighbours hold other scores of the same query. */
template <class M, int N> DEVICE M to_weights(M (&scores)[N], M &best, M &total, int threads) {
    M before = best;
    UNROLLED for (int i = 0; i < N; i++) {
        best = larger(best, scores[i]);
    }
    best = group_largest(best, threads);
    M shift = shift_for(best);
    M factor = exponential(before - shift);
    total *= factor;
    UNROLLED for (int i = 0; i < N; i++) {
        scores[i] = exponential(scores[i] - shift);
        total += scores[i];
    }
    return factor;
}

template <class M> DEVICE M weighted_mean(M sum, M total) {
    return total == 0 ? 0 : sum / total;
}

template <class M>
DEVICE void store_lse(const attention_job &job, const block_place &at, int64_t query, M largest,
                      M total) {
    *(M *)job.lse.at(at.batch, at.head, query, 0) =
        larger(largest, (M)(is<M, float> ? -FLT_MAX : -DBL_MAX));
    *(M *)job.lse.at(at.batch, at.head, query, 1) = total;
}

/* ---- Few queries: the time goes to reading the keys and values, so blocks share them out ---- */

constexpr int DECODE_BLOCK = 128;
constexpr int MOST_DECODED_QUERIES = 4;
constexpr int64_t FEWEST_KEYS_PER_PART = 256;
constexpr int64_t ENOUGH_DECODE_BLOCKS = 1024;

struct any_mask {
    template <class F> static DEVICE void choose(dt_dtype dtype, F use) {
        return dtype == DT_BOOL ? use(tag<boolean>()) : any_float::choose(dtype, use);
    }
};

/* Scales and masks one query's products with N keys, which are `step` apart from `key` on. Those
 * from `end` on are hidden. */
template <class M, int N>
DEVICE void to_scores(M (&products)[N], const attention_options &options, const block_place &at,
                      int64_t key, int step, int64_t end) {
    const operand &mask = options.mask;
    M scale = (M)options.scale.get();
    int count = 0;
    UNROLLED for (int i = 0; i < N; i++) {
        bool visible = key + i * step < end;
        products[i] = visible ? products[i] * scale : -INFINITY;
        count += visible;
    }
    if (mask.data && count > 0) {
        M terms[N];
        load_some<any_mask>(terms, mask.at(at.batch, at.head, at.band, key), mask.dtype,
                            step * mask.stride[3], count);
        UNROLLED for (int i = 0; i < N; i++) {
            if (mask.dtype == DT_BOOL) {
                products[i] = terms[i] != 0 ? products[i] : -INFINITY;
            } else if (i < count) {
                products[i] += terms[i];
            }
        }
    }
}

/* Joins the results of the block's groups, each of which has seen some of the keys. */
template <class T, class M, int W>
DEVICE void finish_part(const attention_job &job, int64_t block, const block_place &at,
                        const M (&sums)[W], M best, M total) {
    __shared__ M scaled[DECODE_BLOCK * W];
    M largest = group_largest(best, DECODE_BLOCK);
    M factor = exponential(best - shift_for(largest));
    bool leads = (threadIdx.x & (job.threads_per_key - 1)) == 0;
    total = group_sum(leads ? total * factor : 0, DECODE_BLOCK);
    UNROLLED for (int i = 0; i < W; i++) {
        scaled[threadIdx.x * W + i] = sums[i] * factor;
    }
    __syncthreads();
    M *partial = job.partials ? (M *)job.partials + block * (job.width + 2) : nullptr;
    ROLLED for (int column = threadIdx.x; column < job.width; column += DECODE_BLOCK) {
        M sum = 0;
        ROLLED for (int i = column; i < DECODE_BLOCK * W; i += job.threads_per_key * W) {
            sum += scaled[i];
        }
        if (partial) {
            partial[column] = sum;
        } else {
            *(T *)job.out.at(at.batch, at.head, at.band, column) =
                convert<T>(weighted_mean(sum, total));
        }
    }
    if (partial && threadIdx.x == 0) {
        partial[job.width] = largest;
        partial[job.width + 1] = total;
    } else if (threadIdx.x == 0) {
        store_lse(job, at, at.band, largest, total);
    }
}

/* A group of threads takes a key at a time, each with one pack of the query, key and value. */
template <class T> __global__ void __launch_bounds__(DECODE_BLOCK, 4) decode(JOB(attention_job)) {
    using M = math_of<T>;
    constexpr int W = LANES<T>;
    int groups = DECODE_BLOCK / job.threads_per_key;
    int group = threadIdx.x / job.threads_per_key;
    int column = threadIdx.x % job.threads_per_key * W;
    int depth = at_most<W>(job.depth - column);
    int width = at_most<W>(job.width - column);
    job.options.check_length();
    FOR_EACH_BLOCK (block, job.blocks) {
        block_place at(job, block);
        dt_range seen = job.options.keys_seen(at.band);
        int64_t keys_per_part = seen.hi - seen.lo + job.parts.value - 1;
        divide(keys_per_part, job.parts);
        int64_t begin = seen.lo + at.part * keys_per_part;
        int64_t end = dt_min(begin + keys_per_part, seen.hi);
        pack<T> packed;
        M query[W];
        packed.load(job.q.at(at.batch, at.head, at.band, column), job.q.stride[3], depth);
        packed.unpack(query);
        M sums[W] = {};
        M best = -INFINITY;
        M total = 0;
        ROLLED for (int64_t first = begin + group; first - group < end; first += BATCH * groups) {
            pack<T> keys[BATCH] = {};
            pack<T> values[BATCH] = {};
            UNROLLED for (int p = 0; p < BATCH; p++) {
                int64_t key = first + p * groups;
                if (key < end) {
                    keys[p].load(job.k.at(at.batch, at.group, key, column), job.k.stride[3], depth);
                    values[p].load(job.v.at(at.batch, at.group, key, column), job.v.stride[3],
                                   width);
                }
            }
            M scores[BATCH] = {};
            M x[W];
            UNROLLED for (int p = 0; p < BATCH; p++) {
                keys[p].unpack(x);
                UNROLLED for (int i = 0; i < W; i++) {
                    scores[p] = fma(query[i], x[i], scores[p]);
                }
            }
            ROLLED for (int distance = 1; distance < job.threads_per_key; distance *= 2) {
                UNROLLED for (int p = 0; p < BATCH; p++) {
                    scores[p] += exchange(scores[p], distance);
                }
            }
            to_scores(scores, job.options, at, first, groups, end);
            M factor = to_weights(scores, best, total, 1);
            UNROLLED for (int p = 0; p < BATCH; p++) {
                values[p].unpack(x);
                UNROLLED for (int i = 0; i < W; i++) {
                    sums[i] = fma(scores[p], x[i], p == 0 ? sums[i] * factor : sums[i]);
                }
            }
        }
        finish_part<T>(job, block, at, sums, best, total);
    }
}

template <class M> __global__ void __launch_bounds__(BLOCK) merge_parts(JOB(attention_job)) {
    int64_t parts = job.parts.value;
    int64_t size = job.width + 2;
    FOR_EACH_ITEM (item, job.blocks / parts * job.width) {
        int64_t block = item / job.width * parts;
        int64_t column = item % job.width;
        const M *partials = (const M *)job.partials + block * size;
        M largest = -INFINITY;
        for (int64_t part = 0; part < parts; part++) {
            largest = larger(largest, partials[part * size + job.width]);
        }
        M sum = 0;
        M total = 0;
        for (int64_t part = 0; part < parts; part++, partials += size) {
            M factor = exponential(partials[job.width] - shift_for(largest));
            sum = fma(partials[column], factor, sum);
            total = fma(partials[job.width + 1], factor, total);
        }
        block_place at(job, block);
        store_one<any_float>(job.out.at(at.batch, at.head, at.band, column), job.out.dtype,
                             weighted_mean(sum, total));
        if (column == 0) {
            store_lse(job, at, at.band, largest, total);
        }
    }
}

template <class T> dt_status run_decode(attention_job *job, int64_t heads) {
    int64_t rows = heads * job->queries;
    int64_t keys = job->options.length.number;
    keys = job->options.window ? dt_min(keys, job->options.window) : keys;
    int64_t parts = dt_min(dt_ceil_div(dt_max(keys, 1), FEWEST_KEYS_PER_PART),
                           dt_ceil_div(ENOUGH_DECODE_BLOCKS, rows));
    job->threads_per_key =
        power_of_two(dt_ceil_div(dt_max(job->depth, job->width), LANES<T>), WARP);
    job->parts = dt_make_divider(parts);
    job->bands = dt_make_divider(job->queries);
    job->blocks = rows * parts;
    if (parts == 1) {
        return launch("attention", decode<T>, job->blocks, DECODE_BLOCK, *job);
    }
    scratch memory;
    math_of<T> *partials = nullptr;
    DT_TRY(memory.take(job->blocks * (job->width + 2), &partials));
    job->partials = partials;
    DT_TRY(launch("attention", decode<T>, job->blocks, DECODE_BLOCK, *job));
    return launch_items("attention", merge_parts<math_of<T>>, rows * job->width, *job);
}

/* ---- Many queries: square tiles in shared memory, and a smaller square in each thread ---- */

constexpr int SIDE = 16; /* of a block, in threads */
static_assert(SIDE * SIDE == BLOCK);

/* Thread (x, y) has the rows y + SIDE * i of every tile. Of the scores it has the columns
 * x + SIDE * j, and of the results the R columns from R * x. */
template <class M> struct tile {
    static constexpr int R = LANES<M>;
    static constexpr int SIZE = SIDE * R;

    struct alignas(DT_VECTOR_BYTES) vector {
        M at[R];
    };
    vector rows[SIZE][SIDE + 1]; /* padded against bank conflicts */

    /* Reads as much of the tile at `corner` as exists, and makes the rest 0. */
    template <class T>
    DEVICE void load(const operand &array, const char *corner, int64_t height, int64_t width) {
        int x = threadIdx.x % SIDE;
        int y = threadIdx.x / SIDE;
        const char *from = corner + y * array.stride[2] + x * R * array.stride[3];
        pack<T, R> packs[R];
        UNROLLED for (int i = 0; i < R; i++, from += SIDE * array.stride[2]) {
            packs[i].load(from, array.stride[3],
                          y + SIDE * i < height ? at_most<R>(width - x * R) : 0);
        }
        UNROLLED for (int i = 0; i < R; i++) {
            vector values;
            packs[i].unpack(values.at);
            rows[y + SIDE * i][x] = values;
        }
    }
};

/* sums += a times b, or times b's transpose, over the first `length` columns of a. */
template <bool TRANSPOSED, class M, int R>
DEVICE void add_product(M (&sums)[R][R], const tile<M> &a, const tile<M> &b, int64_t length) {
    int x = threadIdx.x % SIDE;
    int y = threadIdx.x / SIDE;
    int steps = (at_most<SIDE * R>(length) + R - 1) / R;
    ROLLED for (int step = 0; step < steps; step++) {
        typename tile<M>::vector left[R], right[R];
        UNROLLED for (int i = 0; i < R; i++) {
            left[i] = a.rows[y + SIDE * i][step];
            right[i] = TRANSPOSED ? b.rows[x + SIDE * i][step] : b.rows[R * step + i][x];
        }
        UNROLLED for (int n = 0; n < R; n++) {
            UNROLLED for (int i = 0; i < R; i++) {
                UNROLLED for (int j = 0; j < R; j++) {
                    M other = TRANSPOSED ? right[j].at[n] : right[n].at[j];
                    sums[i][j] = fma(left[i].at[n], other, sums[i][j]);
                }
            }
        }
    }
}

template <class T> struct band {
    using M = math_of<T>;
    static constexpr int R = tile<M>::R;
    static constexpr int SIZE = tile<M>::SIZE;

    const attention_job &job;
    const block_place &at;
    tile<M> &left;  /* queries, and then weights */
    tile<M> &right; /* keys, and then values */
    int64_t first_query;
    int64_t first_column;
    M sums[R][R] = {};
    M best[R] = {};
    M total[R] = {};

    DEVICE int64_t query(int i) const {
        return first_query + threadIdx.x / SIDE + SIDE * i;
    }

    DEVICE int64_t own_key(int64_t first, int j) const {
        return first + threadIdx.x % SIDE + SIDE * j;
    }

    /* Bit R * i + j says whether this thread's query i sees its key j of a tile. */
    DEVICE unsigned find_visible(int64_t key) const {
        const attention_options &options = job.options;
        unsigned visible = 0;
        ROLLED for (int i = 0; i < R && query(i) < job.queries; i++) {
            dt_range seen = options.keys_seen(query(i));
            ROLLED for (int j = 0; j < R; j++) {
                int64_t own = own_key(key, j);
                bool sees = own >= seen.lo && own < seen.hi &&
                            options.allows(at.batch, at.head, query(i), own);
                visible |= (unsigned)sees << (R * i + j);
            }
        }
        return visible;
    }

    /* Those of the visible weights that dropout keeps. */
    DEVICE unsigned find_kept(int64_t key, unsigned visible) const {
        ROLLED for (int bit = 0; job.options.stream && bit < R * R; bit++) {
            if ((visible >> bit & 1) &&
                !job.options.keeps(at.batch, at.head, query(bit / R), own_key(key, bit % R))) {
                visible ^= 1U << bit;
            }
        }
        return visible;
    }

    /* Leaves the weights of a tile of keys in `left`. */
    DEVICE void weigh(int64_t key, int64_t keys, unsigned visible) {
        unsigned kept = find_kept(key, visible);
        M scores[R][R] = {};
        ROLLED for (int64_t d = 0; d < job.depth; d += SIZE) {
            left.template load<T>(job.q, job.q.at(at.batch, at.head, first_query, d),
                                  job.queries - first_query, job.depth - d);
            right.template load<T>(job.k, job.k.at(at.batch, at.group, key, d), keys,
                                   job.depth - d);
            __syncthreads();
            add_product<true>(scores, left, right, job.depth - d);
            __syncthreads();
        }
        UNROLLED for (int i = 0; i < R; i++) {
            int x = threadIdx.x % SIDE;
            UNROLLED for (int j = 0; j < R; j++) {
                scores[i][j] = visible >> (R * i + j) & 1
                                   ? job.options.score(scores[i][j], at.batch, at.head, query(i),
                                                       own_key(key, j))
                                   : (M)-INFINITY;
            }
            M factor = to_weights(scores[i], best[i], total[i], SIDE);
            UNROLLED for (int j = 0; j < R; j++) {
                int column = x + SIDE * j;
                left.rows[threadIdx.x / SIDE + SIDE * i][column / R].at[column % R] =
                    kept >> (R * i + j) & 1 ? scores[i][j] : 0;
                sums[i][j] *= factor;
            }
        }
    }

    DEVICE void add_values(int64_t key, int64_t keys) {
        right.template load<T>(job.v, job.v.at(at.batch, at.group, key, first_column), keys,
                               job.width - first_column);
        __syncthreads();
        add_product<false>(sums, left, right, keys);
        __syncthreads();
    }

    DEVICE void store() {
        int64_t column = first_column + threadIdx.x % SIDE * R;
        UNROLLED for (int i = 0; i < R; i++) {
            M sum = group_sum(total[i], SIDE);
            M factor = weighted_mean(job.options.stream ? (M)job.options.kept_factor : 1, sum);
            UNROLLED for (int j = 0; j < R; j++) {
                sums[i][j] *= factor;
            }
            char *to = job.out.at(at.batch, at.head, query(i), column);
            int count = query(i) < job.queries ? at_most<R>(job.width - column) : 0;
            if (job.out.dtype == job.lse.dtype) {
                pack<M, R>::of(sums[i]).store(to, sizeof(M), count);
            } else {
                pack<T, R>::of(sums[i]).store(to, sizeof(T), count);
            }
            if (column == 0 && query(i) < job.queries) {
                store_lse(job, at, query(i), best[i], sum);
            }
        }
    }
};

/* A part is one tile of the values' columns. Keeping two would cost more in registers than it saves
 * in scores. */
template <class T> __global__ void __launch_bounds__(BLOCK, 2) attend_tiles(JOB(attention_job)) {
    constexpr int SIZE = band<T>::SIZE;
    __shared__ tile<math_of<T>> left, right;
    job.options.check_length();
    FOR_EACH_BLOCK (block, job.blocks) {
        block_place at(job, block);
        /* Under a causal mask the last bands have the most work, so they go first. */
        band<T> mine = {job,           at, left, right, (job.bands.value - 1 - at.band) * SIZE,
                        at.part * SIZE};
        UNROLLED for (int i = 0; i < band<T>::R; i++) {
            mine.best[i] = -INFINITY;
        }
        const attention_options &options = job.options;
        int64_t begin = options.keys_seen(mine.first_query).lo;
        int64_t end = options.keys_seen(dt_min(mine.first_query + SIZE, job.queries) - 1).hi;
        ROLLED for (int64_t key = begin; key < end; key += SIZE) {
            unsigned visible = mine.find_visible(key);
            if (!options.hides_by_values() || group_sum((int)(visible != 0), BLOCK) > 0) {
                mine.weigh(key, end - key, visible);
                mine.add_values(key, end - key);
            }
        }
        mine.store();
    }
}

template <class T> dt_status run_tiles(attention_job *job, int64_t heads) {
    job->parts = dt_make_divider(dt_ceil_div(dt_max(job->width, 1), band<T>::SIZE));
    job->bands = dt_make_divider(dt_ceil_div(job->queries, band<T>::SIZE));
    job->blocks = heads * job->bands.value * job->parts.value;
    return launch("attention", attend_tiles<T>, job->blocks, BLOCK, *job);
}

/* The decoding kernel takes the plain case of a whole KV cache. */
bool is_decoding(const dt_attention &given, const dt_array *out) {
    return given.q->shape[2] <= MOST_DECODED_QUERIES && !given.documents && !given.stream &&
           given.k->shape[2] == given.keys->global[2] && out->dtype == given.q->dtype &&
           out->shape[3] > 0;
}

} // namespace

static dt_status attention_forward(dt_launch *work) {
    const dt_array *out = work->results;
    dt_attention given = dt_attention_of(work);
    const dt_array *q = given.q;
    int64_t heads = q->shape[0] * q->shape[1];
    scratch memory;
    attention_job job = {};
    job.out = operand::of(out);
    job.lse = operand::of(out + 1);
    job.q = operand::of(q);
    job.k = operand::of(given.k);
    job.v = operand::of(given.v);
    DT_TRY(job.options.init(&memory, work, given));
    job.queries = q->shape[2];
    job.depth = q->shape[3];
    job.width = out->shape[3];
    job.heads = dt_make_divider(q->shape[1]);
    job.heads_per_group = dt_make_divider(q->shape[1] / given.k->shape[1]);
    return with_float_type(q->dtype, [&](auto type) {
        using T = TYPE_OF(type);
        bool fits_warp = dt_max(job.depth, job.width) <= WARP * LANES<T>;
        return fits_warp && is_decoding(given, out) ? run_decode<T>(&job, heads)
                                                    : run_tiles<T>(&job, heads);
    });
}

DT_FAST_KERNEL(cuda, attention_forward, attention_forward, dt_accept_any, 0)
