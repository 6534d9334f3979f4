/* Attention and its derivatives as formulas on one rank's pieces, in the math dtype. They take a
 * band of queries at a time, so that only that band's scores exist. */
#include "dispatch/expression.h"
#include "ops/attention/attention.h"

enum {
    BAND_SCORES = 1 << 22 /* of all heads together, unless one query has more */
};

typedef struct formula {
    const dt_operand *in;
    const dt_launch *launch;
    const dt_piece *queries, *keys;
    dt_sight sight;
    dt_operand scale, length;
    dt_operand k, v;      /* 0 past the length */
    dt_operand positions; /* the global index of each key */
    dt_pattern draw;      /* of dropout */
    dt_operand *results;
} formula;

/* Queries whose global indices are consecutive, and the keys that their positions let them see. */
typedef struct band {
    dt_chain *c;
    const formula *f;
    dt_range rows, keys; /* local */
    int64_t first_query; /* global */
} band;

static dt_spec plain(const formula *f, dt_dtype dtype, int ndim, const int64_t *shape) {
    dt_spec draft = {.device = f->in[Q].tensor->spec->device, .dtype = dtype, .ndim = ndim};
    memcpy(draft.shape, shape, (size_t)ndim * sizeof *shape);
    return draft;
}

static void append_dim(dt_piece *to, const dt_piece *from, int dim) {
    int d = to->ndim++;
    to->global[d] = from->global[dim];
    to->shape[d] = from->shape[dim];
    to->count[d] = from->count[dim];
    to->ranges[d] = from->ranges[dim];
    to->starts[d] = from->starts[dim];
    to->numel = dt_product(to->ndim, to->shape);
}

/* A pattern's values at the global indices of a piece. */
static dt_operand generate(dt_chain *c, const formula *f, dt_dtype dtype, const dt_piece *piece,
                           const dt_pattern *pattern) {
    dt_spec draft = plain(f, dtype, piece->ndim, piece->shape);
    dt_operand values = dt_chain_full(c, &draft, dt_integer(0));
    if (c->status == DT_OK && piece->numel > 0) {
        dt_array array;
        dt_tensor_array(values.tensor, &array);
        c->status = f->launch->device->generate(&array, piece, pattern);
    }
    return values;
}

/* What lies past the length may be anything, even NaN. A number keeps bands away from it. */
static dt_operand filled_part(dt_chain *c, const formula *f, int operand) {
    dt_operand x = dt_chain_widen(c, f->in[operand]);
    if (!f->length.tensor) {
        return x;
    }
    dt_operand filled = DT_DO(c, "lt", DT_DO(c, "unsqueeze", f->positions, dt_whole(1)), f->length);
    return DT_DO(c, "where", filled, x, dt_whole(0));
}

static formula prepare(dt_chain *c, const dt_call *call, const dt_launch *launch,
                       dt_operand *results) {
    const dt_operand *in = call->arguments;
    formula f = {in, launch, launch->pieces[Q], launch->pieces[K], .results = results};
    f.sight = dt_sight_of(in, f.queries->global[2], f.keys->global[2]);
    f.length = in[LENGTH].tensor ? in[LENGTH] : dt_whole(f.sight.length);
    f.scale = in[SCALE].tensor
                  ? in[SCALE]
                  : dt_number(dt_attention_scale(in[SCALE].scalar, f.queries->global[3]));
    dt_piece keys = {0};
    append_dim(&keys, f.keys, 2);
    dt_pattern indices = {DT_PATTERN_ARANGE, .a = dt_integer(0), .b = dt_integer(1)};
    f.positions = generate(c, &f, DT_INT64, &keys, &indices);
    f.k = filled_part(c, &f, K);
    f.v = filled_part(c, &f, V);
    uint64_t state[2] = {0};
    if (in[STREAM].tensor && c->status == DT_OK) {
        c->status = launch->device->download(state, launch->inputs[STREAM].data, sizeof state);
    }
    f.draw = (dt_pattern){DT_PATTERN_UNIFORM, dt_real(0), dt_real(1), .seed = state[0],
                          .offset = state[1]};
    for (int i = 0; i < call->op->result_count; i++) {
        dt_spec draft = plain(&f, launch->math, launch->results[i].ndim, launch->results[i].shape);
        results[i] = dt_chain_full(c, &draft, dt_real(0));
    }
    return f;
}

static void for_each_band(dt_chain *c, const formula *f, void (*run)(const band *b)) {
    const dt_piece *q = f->queries;
    int64_t height =
        dt_max(BAND_SCORES / dt_max(q->shape[0] * q->shape[1] * f->keys->shape[2], 1), 1);
    int64_t row = 0;
    for (const dt_range *held = q->ranges[2]; held < q->ranges[2] + q->count[2]; held++) {
        for (int64_t query = held->lo; c->status == DT_OK && query < held->hi; query += height) {
            int64_t count = dt_min(height, held->hi - query);
            dt_range seen = {f->length.tensor ? 0 : dt_keys_seen(f->sight, query).lo,
                             dt_keys_seen(f->sight, query + count - 1).hi};
            dt_chain own = {0};
            band b = {&own, f, {row, row + count}, dt_keys_held(f->keys, seen), query};
            if (b.keys.lo < b.keys.hi && q->shape[0] * q->shape[1] > 0) {
                run(&b);
            }
            c->status = dt_chain_end(&own, dt_none(), NULL);
            row += count;
        }
    }
}

/* ---- A band's scores ---- */

static dt_operand rows_of(const band *b, dt_operand x) {
    return dt_chain_slice(b->c, x, 2, b->rows.lo, b->rows.hi);
}

static dt_operand keys_of(const band *b, dt_operand x, int dim) {
    return dt_chain_slice(b->c, x, dim, b->keys.lo, b->keys.hi);
}

/* The band's part of a mask or of its gradient, as 4 dims. It keeps all keys. */
static dt_operand mask_rows(const band *b, dt_operand mask) {
    while (mask.tensor && mask.tensor->spec->ndim < 4) {
        mask = DT_DO(b->c, "unsqueeze", mask, dt_whole(0));
    }
    return mask.tensor && mask.tensor->spec->shape[2] > 1 ? rows_of(b, mask) : mask;
}

/* [b, h, t, x] as [b, g, h / g * t, x], so that the heads of a group share a product, or back. */
static dt_operand with_heads(const band *b, dt_operand x, int64_t heads) {
    if (!x.tensor) {
        return x;
    }
    const int64_t *shape = x.tensor->spec->shape;
    return dt_chain_reshape(b->c, x, 4,
                            (int64_t[]){shape[0], heads, shape[1] * shape[2] / heads, shape[3]});
}

static dt_operand times_groups(const band *b, dt_operand by_head, dt_operand by_group) {
    dt_operand rows = with_heads(b, by_head, b->f->keys->shape[1]);
    return with_heads(b, DT_DO(b->c, "matmul", rows, by_group), b->f->queries->shape[1]);
}

static dt_operand scaled_queries(const band *b) {
    return DT_DO(b->c, "mul", dt_chain_widen(b->c, rows_of(b, b->f->in[Q])), b->f->scale);
}

/* Which keys the positions and the documents allow. It broadcasts to the scores. */
static dt_operand find_allowed(const band *b, dt_operand keys) {
    dt_chain *c = b->c;
    const formula *f = b->f;
    dt_spec column = plain(f, DT_INT64, 2, (int64_t[]){b->rows.hi - b->rows.lo, 1});
    dt_operand own = dt_chain_arange(c, &column, 0, b->first_query - f->sight.queries, 1);
    dt_operand length = f->length;
    dt_operand window = dt_whole(f->sight.window);
    own = DT_DO(c, "add", own, length);
    dt_operand allowed = DT_EVALUATE(
        c, "window ? keys <= own & keys > own - window : keys < length", keys, own, window, length);
    dt_operand ids = f->in[DOCUMENTS];
    if (!ids.tensor) {
        return allowed;
    }
    dt_operand last = dt_whole(f->keys->global[2] - 1);
    return DT_EVALUATE(
        c,
        "of_queries = index_select(ids, 1, squeeze(minimum(maximum(own, 0), last), 1));"
        "same = unsqueeze(of_queries, 2) == unsqueeze(index_select(ids, 1, keys), 1);"
        "allowed & own >= 0 & unsqueeze(same, 1)",
        ids, keys, own, last, allowed);
}

static dt_operand find_scores(const band *b, dt_operand q) {
    dt_chain *c = b->c;
    dt_operand keys = keys_of(b, b->f->positions, 0);
    dt_operand scores = times_groups(b, q, dt_chain_transpose(c, keys_of(b, b->f->k, 2)));
    dt_operand allowed = find_allowed(b, keys);
    dt_operand mask = mask_rows(b, b->f->in[MASK]);
    if (mask.tensor && mask.tensor->spec->shape[3] > 1) {
        mask = DT_DO(c, "index_select", mask, dt_whole(3), keys);
    }
    if (mask.tensor && mask.tensor->spec->dtype == DT_BOOL) {
        allowed = DT_DO(c, "logical_and", allowed, mask);
    } else if (mask.tensor) {
        scores = DT_DO(c, "add", scores, dt_chain_cast(c, mask, b->f->launch->math));
    }
    return DT_DO(c, "where", allowed, scores, dt_number(-INFINITY));
}

/* It has no tensor without dropout. */
static dt_operand find_kept(const band *b) {
    const formula *f = b->f;
    if (!f->in[STREAM].tensor) {
        return dt_none();
    }
    int64_t count = b->rows.hi - b->rows.lo;
    dt_piece piece = {0};
    for (int d = 0; d < 3; d++) {
        append_dim(&piece, f->queries, d);
    }
    piece.single[2] = (dt_range){b->first_query, b->first_query + count};
    piece.ranges[2] = &piece.single[2];
    piece.starts[2] = NULL;
    piece.count[2] = 1;
    piece.shape[2] = count;
    append_dim(&piece, f->keys, 2);
    dt_operand draws = generate(b->c, f, DT_FLOAT32, &piece, &f->draw);
    return DT_DO(b->c, "ge", keys_of(b, draws, 3), f->in[DROPOUT]);
}

static dt_operand drop(const band *b, dt_operand x, dt_operand kept) {
    if (!kept.tensor) {
        return x;
    }
    dt_operand factor = dt_number(dt_dropout_factor(dt_scalar_real(b->f->in[DROPOUT].scalar)));
    return DT_DO(b->c, "where", kept, DT_DO(b->c, "mul", x, factor), dt_whole(0));
}

/* ---- Forward ---- */

static void attend_band(const band *b) {
    dt_chain *c = b->c;
    const formula *f = b->f;
    dt_operand scores = find_scores(b, scaled_queries(b));
    dt_operand lse = rows_of(b, f->results[1]);
    dt_operand shift = dt_lse_shift(c, lse);
    DT_DO_IN_PLACE(c, "maximum", shift, DT_DO(c, "max", scores, DT_INTS(3), dt_whole(true)));
    dt_operand terms = DT_DO(c, "exp", DT_DO(c, "sub", scores, shift));
    dt_operand sum = DT_DO(c, "sum", terms, DT_INTS(3), dt_whole(true));
    dt_operand values = times_groups(b, drop(b, terms, find_kept(b)), keys_of(b, f->v, 2));
    DT_DO_IN_PLACE(c, "add", dt_lse_sum(c, lse), sum);
    DT_DO_IN_PLACE(c, "add", rows_of(b, f->results[0]), dt_divide_by_sum(c, values, sum));
}

void dt_attention_fallback(dt_chain *c, const dt_call *call, const dt_launch *launch,
                           dt_operand *results) {
    formula f = prepare(c, call, launch, results);
    DT_DO_IN_PLACE(c, "add", dt_lse_shift(c, results[1]), dt_number(dt_lowest_shift(launch->math)));
    for_each_band(c, &f, attend_band);
}

/* ---- Backward ---- */

typedef struct slopes {
    dt_operand q, grad;
    dt_operand weights; /* after dropout */
    dt_operand of_scores;
} slopes;

/* Softmax's derivative needs each row's sum of weights times their gradients. That equals the sum
 * of the result times its gradient, which needs no other rank's keys. */
static slopes find_slopes(const band *b) {
    dt_chain *c = b->c;
    const dt_operand *in = b->f->in;
    slopes s = {.q = scaled_queries(b), .grad = dt_chain_widen(c, rows_of(b, in[GRAD]))};
    dt_operand lse = rows_of(b, in[LSE]);
    dt_operand terms = DT_DO(c, "exp", DT_DO(c, "sub", find_scores(b, s.q), dt_lse_shift(c, lse)));
    dt_operand weights = dt_divide_by_sum(c, terms, dt_lse_sum(c, lse));
    dt_operand kept = find_kept(b);
    dt_operand products = DT_DO(c, "mul", s.grad, rows_of(b, in[OUT]));
    dt_operand usual = DT_DO(c, "sum", products, DT_INTS(3), dt_whole(true));
    dt_operand of_weights = times_groups(b, s.grad, dt_chain_transpose(c, keys_of(b, b->f->v, 2)));
    s.of_scores = DT_DO(c, "mul", weights, DT_DO(c, "sub", drop(b, of_weights, kept), usual));
    s.weights = drop(b, weights, kept);
    return s;
}

static void add_by_key(const band *b, dt_operand sums, dt_operand weights, dt_operand rows) {
    int64_t groups = b->f->keys->shape[1];
    dt_operand terms =
        DT_DO(b->c, "matmul", dt_chain_transpose(b->c, with_heads(b, weights, groups)),
              with_heads(b, rows, groups));
    DT_DO_IN_PLACE(b->c, "add", keys_of(b, sums, 2), terms);
}

static void derive_band(const band *b) {
    const formula *f = b->f;
    slopes s = find_slopes(b);
    dt_operand of_q = times_groups(b, s.of_scores, keys_of(b, f->k, 2));
    DT_DO_IN_PLACE(b->c, "add", rows_of(b, f->results[Q]), DT_DO(b->c, "mul", of_q, f->scale));
    add_by_key(b, f->results[K], s.of_scores, s.q);
    add_by_key(b, f->results[V], s.weights, s.grad);
}

static void derive_mask_band(const band *b) {
    dt_chain *c = b->c;
    dt_operand terms = find_slopes(b).of_scores;
    dt_operand sums = mask_rows(b, b->f->results[0]);
    for (int d = 0; c->status == DT_OK && d < 4; d++) {
        if (sums.tensor->spec->shape[d] == 1) {
            terms = DT_DO(c, "sum", terms, DT_INTS(d), dt_whole(true));
        }
    }
    if (c->status != DT_OK || sums.tensor->spec->shape[3] == 1) {
        DT_DO_IN_PLACE(c, "add", sums, terms);
        return;
    }
    const dt_piece *keys = b->f->keys;
    int64_t start = -b->keys.lo; /* of a range, among the terms */
    for (const dt_range *held = keys->ranges[2]; held < keys->ranges[2] + keys->count[2]; held++) {
        int64_t lo = dt_max(start, 0);
        int64_t hi = dt_min(start + held->hi - held->lo, b->keys.hi - b->keys.lo);
        if (lo < hi) {
            DT_DO_IN_PLACE(c, "add",
                           dt_chain_slice(c, sums, 3, held->lo + lo - start, held->lo + hi - start),
                           dt_chain_slice(c, terms, 3, lo, hi));
        }
        start += held->hi - held->lo;
    }
}

void dt_attention_backward_fallback(dt_chain *c, const dt_call *call, const dt_launch *launch,
                                    dt_operand *results) {
    formula f = prepare(c, call, launch, results);
    bool of_mask = call->op->result_count == 1;
    if (c->status == DT_OK && !of_mask && f.in[ACCUMULATE].scalar.integer &&
        launch->results[Q].data) {
        dt_array of_q;
        dt_tensor_array(results[Q].tensor, &of_q);
        c->status = launch->device->copy(&of_q, &launch->results[Q]);
    }
    for_each_band(c, &f, of_mask ? derive_mask_band : derive_band);
}
