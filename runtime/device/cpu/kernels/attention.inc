/* Attention's steps between its products, for a VECTOR of SCALAR: see dt_attention_kernels. It is a
 * part of rows.inc. */

INLINE void V(scale_row)(SCALAR *values, int64_t count, SCALAR factor) {
    for (int64_t i = 0; i < count; i += V(LANES)) {
        V(store_some)(values + i, count - i, V(load_some)(values + i, count - i, 0) * factor);
    }
}

static void V(scale)(void *row, int64_t count, double factor) {
    V(scale_row)(row, count, (SCALAR)factor);
}

static double V(dot)(const void *a, const void *b, int64_t count) {
    VECTOR sum = {0};
    for (int64_t i = 0; i < count; i += V(LANES)) {
        sum += V(load_some)((const SCALAR *)a + i, count - i, 0) *
               V(load_some)((const SCALAR *)b + i, count - i, 0);
    }
    return V(total)(sum);
}

static void V(hide)(void *row, const uint8_t *allowed, int64_t count) {
    SCALAR *scores = row;
    INDEPENDENT for (int64_t i = 0; i < count; i++) {
        SCALAR score = scores[i];
        scores[i] = allowed[i] ? score : -INFINITY;
    }
}

static void V(drop)(void *row, const uint32_t *words, int64_t count, float p, double factor) {
    SCALAR *values = row;
    INDEPENDENT for (int64_t i = 0; i < count; i++) {
        SCALAR kept = values[i] * (SCALAR)factor;
        values[i] = dt_float_unit(words[i]) >= p ? kept : 0;
    }
}

/* The whole vectors that hold a row's visible scores, and where those lie. Both count from the
 * tile's first key. */
INLINE dt_range V(visible_vectors)(const dt_scores *tile, int64_t row, dt_range *seen) {
    *seen = (dt_range){tile->seen[row].lo - tile->keys.lo, tile->seen[row].hi - tile->keys.lo};
    if (seen->lo >= seen->hi) {
        return (dt_range){0, 0};
    }
    return (dt_range){seen->lo & -V(LANES), (seen->hi + V(LANES) - 1) & -V(LANES)};
}

INLINE void V(fill_hidden_lanes)(SCALAR *values, dt_range vectors, dt_range seen, SCALAR filler) {
    static const SCALAR counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    VECTOR lanes = V(load)(counting);
    int64_t last = vectors.hi - V(LANES);
    if (seen.lo > vectors.lo) {
        VECTOR x = V(load)(values + vectors.lo);
        V(store)(values + vectors.lo, V(select)(lanes < (SCALAR)(seen.lo - vectors.lo), V(splat)(filler), x));
    }
    if (seen.hi < vectors.hi) {
        VECTOR x = V(load)(values + last);
        V(store)(values + last, V(select)(lanes < (SCALAR)(seen.hi - last), x, V(splat)(filler)));
    }
}

/* Written as one loop, since a compiler would turn two into calls of memset, which are slower. */
INLINE void V(clear_around)(SCALAR *values, dt_range vectors, int64_t count) {
    for (int64_t i = vectors.lo > 0 ? 0 : vectors.hi; i < count;) {
        V(store)(values + i, (VECTOR){0});
        i = i + V(LANES) == vectors.lo ? vectors.hi : i + V(LANES);
    }
}

/* The shifts of all rows come first, so that no row waits for its own maximum. */
INLINE void V(raise_shifts)(const dt_scores *tile, SCALAR *results, int64_t width) {
    for (int64_t row = tile->rows.lo; row < tile->rows.hi; row++) {
        SCALAR *scores = (SCALAR *)tile->scores + row * tile->pitch;
        SCALAR *pair = (SCALAR *)tile->lse + 2 * row;
        dt_range seen;
        dt_range vectors = V(visible_vectors)(tile, row, &seen);
        if (vectors.hi == 0) {
            continue;
        }
        V(fill_hidden_lanes)(scores, vectors, seen, -INFINITY);
        SCALAR shift = V(largest)(scores + vectors.lo, vectors.hi - vectors.lo) * (SCALAR)tile->scale;
        if (pair[1] != 0 && shift > pair[0]) {
            SCALAR factor = V(decay)(V(splat)(pair[0] - shift))[0];
            V(scale_row)(results + row * width, width, factor);
            pair[1] *= factor;
        }
        pair[0] = shift > pair[0] ? shift : pair[0];
    }
}

static void V(weigh)(const dt_scores *tile, void *results, int64_t width) {
    SCALAR scale = (SCALAR)tile->scale;
    V(raise_shifts)(tile, results, width);
    for (int64_t row = tile->rows.lo; row < tile->rows.hi; row++) {
        SCALAR *scores = (SCALAR *)tile->scores + row * tile->pitch;
        SCALAR *pair = (SCALAR *)tile->lse + 2 * row;
        SCALAR shift = pair[0];
        dt_range seen;
        dt_range vectors = V(visible_vectors)(tile, row, &seen);
        VECTOR sum = {0};
        for (int64_t i = vectors.lo; i < vectors.hi; i += V(LANES)) {
            VECTOR term = V(decay)(V(load)(scores + i) * scale - shift);
            V(store)(scores + i, term);
            sum += term;
        }
        pair[1] += V(total)(sum);
        V(clear_around)(scores, vectors, tile->keys.hi - tile->keys.lo);
    }
}

static void V(start)(void *results, int64_t rows, int64_t width, void *lse, double lowest) {
    SCALAR *pairs = lse;
    for (int64_t row = 0; row < rows; row++) {
        pairs[2 * row] = (SCALAR)lowest;
        pairs[2 * row + 1] = 0;
    }
    memset(results, 0, (size_t)(rows * width) * sizeof *pairs);
}

static void V(finish)(void *results, int64_t rows, int64_t width, const void *lse) {
    for (int64_t row = 0; row < rows; row++) {
        SCALAR sum = ((const SCALAR *)lse)[2 * row + 1];
        SCALAR *values = (SCALAR *)results + row * width;
        if (sum == 0) {
            memset(values, 0, (size_t)width * sizeof sum);
        } else {
            V(scale_row)(values, width, 1 / sum);
        }
    }
}

static void V(derive)(const dt_scores *tile, void *grads, const double *usual, double factor) {
    SCALAR scale = (SCALAR)tile->scale;
    for (int64_t row = tile->rows.lo; row < tile->rows.hi; row++) {
        SCALAR *scores = (SCALAR *)tile->scores + row * tile->pitch;
        SCALAR *slopes = (SCALAR *)grads + row * tile->pitch;
        const SCALAR *pair = (const SCALAR *)tile->lse + 2 * row;
        SCALAR shift = pair[0];
        SCALAR share = pair[1] == 0 ? 0 : 1 / pair[1];
        SCALAR center = (SCALAR)usual[row];
        dt_range seen;
        dt_range vectors = V(visible_vectors)(tile, row, &seen);
        if (vectors.hi > 0) {
            V(fill_hidden_lanes)(scores, vectors, seen, -INFINITY);
            V(fill_hidden_lanes)(slopes, vectors, seen, 0);
        }
        for (int64_t i = vectors.lo; i < vectors.hi; i += V(LANES)) {
            VECTOR weight = V(decay)(V(load)(scores + i) * scale - shift) * share;
            V(store)(scores + i, weight);
            V(store)(slopes + i, (V(load)(slopes + i) - center) * (SCALAR)factor * weight);
        }
        V(clear_around)(scores, vectors, tile->keys.hi - tile->keys.lo);
        V(clear_around)(slopes, vectors, tile->keys.hi - tile->keys.lo);
    }
}

static const dt_attention_kernels V(attention) = {V(scale), V(dot),   V(hide),   V(drop),
                                                  V(start), V(weigh), V(finish), V(derive)};
