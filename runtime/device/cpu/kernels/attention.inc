/* Attention's steps on one row, for a VECTOR of SCALAR: see dt_attention_kernels. It is a part of
 * rows.inc. */

static void V(scale)(void *row, int64_t count, double factor) {
    SCALAR *values = row;
    for (int64_t i = 0; i < count; i += V(LANES)) {
        V(store_some)(values + i, count - i, V(load_some)(values + i, count - i, 0) * (SCALAR)factor);
    }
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

static void V(weigh)(void *row, int64_t count, void *lse, void *results, int64_t width) {
    SCALAR *scores = row;
    SCALAR *pair = lse;
    SCALAR shift = V(largest)(scores, count);
    if (shift > pair[0] && pair[1] != 0) {
        SCALAR factor = V(decay)(V(splat)(pair[0] - shift))[0];
        V(scale)(results, width, factor);
        pair[1] *= factor;
    }
    shift = pair[0] = shift > pair[0] ? shift : pair[0];
    VECTOR sum = {0};
    int64_t i = 0;
    UNROLL_BY(2) for (; i + V(LANES) <= count; i += V(LANES)) {
        VECTOR term = V(decay)(V(load)(scores + i) - shift);
        V(store)(scores + i, term);
        sum += term;
    }
    if (i < count) {
        VECTOR term = V(decay)(V(load_some)(scores + i, count - i, -INFINITY) - shift);
        V(store)(scores + i, term);
        sum += term;
    }
    pair[1] += V(total)(sum);
}

static void V(finish)(void *results, int64_t width, const void *lse) {
    SCALAR sum = ((const SCALAR *)lse)[1];
    if (sum == 0) {
        memset(results, 0, (size_t)width * sizeof sum);
    } else {
        V(scale)(results, width, 1 / sum);
    }
}

static void V(derive)(void *row, void *grads, int64_t count, const void *lse, int64_t stride,
                      double usual) {
    SCALAR *scores = row;
    SCALAR *slopes = grads;
    SCALAR shift = *(const SCALAR *)lse;
    SCALAR sum = ((const SCALAR *)lse)[stride];
    SCALAR factor = sum == 0 ? 0 : 1 / sum;
    int64_t i = 0;
    UNROLL_BY(2) for (; i + V(LANES) <= count; i += V(LANES)) {
        VECTOR weight = V(decay)(V(load)(scores + i) - shift) * factor;
        V(store)(scores + i, weight);
        V(store)(slopes + i, (V(load)(slopes + i) - (SCALAR)usual) * weight);
    }
    if (i < count) {
        VECTOR weight = V(decay)(V(load_some)(scores + i, count - i, -INFINITY) - shift) * factor;
        V(store)(scores + i, weight);
        V(store)(slopes + i, (V(load_some)(slopes + i, count - i, 0) - (SCALAR)usual) * weight);
    }
}

static const dt_attention_kernels V(attention) = {V(scale), V(dot),    V(hide),  V(drop),
                                                  V(weigh), V(finish), V(derive)};
