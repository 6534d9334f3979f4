/* The body of rows.c, for a VECTOR of SCALAR. */
#define V(name) JOIN(name, VECTOR)

/* Passes over NaN, which reaches the result through the sum. */
static SCALAR V(largest)(const SCALAR *in, int64_t count) {
    VECTOR best = V(splat)(-INFINITY);
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR x = V(load_some)(in + i, count - i, -INFINITY);
        best = V(select)(x > best, x, best);
    }
    SCALAR result = best[0];
    for (int i = 1; i < V(LANES); i++) {
        result = best[i] > result ? best[i] : result;
    }
    return result;
}

/* Sums exp(in - shift), and keeps the terms unless `out` is NULL. Terms too small to be normal
 * numbers become 0 here, because masks make them common and the library is slow on them. */
static double V(exponentiate)(SCALAR *out, const SCALAR *in, int64_t count, SCALAR shift) {
    const VECTOR zero = {0};
    double total = 0;
    for (int64_t start = 0; start < count; start += SUM_BLOCK) {
        VECTOR sum = zero;
        for (int64_t i = start; i < dt_min(start + SUM_BLOCK, count); i += V(LANES)) {
            VECTOR x = V(load_some)(in + i, count - i, -INFINITY) - shift;
            JOIN(VECTOR, mask) tiny = x < SMALLEST_EXPONENT;
            VECTOR term = V(select)(tiny, zero, V(dt_exp)(V(select)(tiny, zero, x)));
            sum += term;
            if (out) {
                V(store_some)(out + i, count - i, term);
            }
        }
        total += V(total)(sum);
    }
    return total;
}

static void V(softmax)(void *result, const void *row, int64_t count, bool logarithm,
                       bool zero_if_masked) {
    SCALAR *out = result;
    const SCALAR *in = row;
    SCALAR shift = V(largest)(in, count);
    if (zero_if_masked && shift == -INFINITY) {
        shift = 0;
    }
    double total = V(exponentiate)(logarithm ? NULL : out, in, count, shift);
    if (logarithm) {
        SCALAR log_total = (SCALAR)log(total);
        INDEPENDENT for (int64_t i = 0; i < count; i++) {
            out[i] = in[i] - shift - log_total;
        }
    } else if (total != 0) {
        SCALAR factor = (SCALAR)(1 / total);
        for (int64_t i = 0; i < count; i++) {
            out[i] *= factor;
        }
    }
}

/* The mean of in - center, or of its square. */
INLINE double V(moment)(const SCALAR *in, int64_t count, SCALAR center, bool square) {
    double total = 0;
    for (int64_t start = 0; start < count; start += SUM_BLOCK) {
        VECTOR sum = {0};
        for (int64_t i = start; i < dt_min(start + SUM_BLOCK, count); i += V(LANES)) {
            VECTOR x = V(load_some)(in + i, count - i, center) - center;
            sum += square ? x * x : x;
        }
        total += V(total)(sum);
    }
    return total / (double)count;
}

static void V(normalize)(void *result, const void *row, const void *weights, const void *biases,
                         int64_t count, double epsilon, bool center) {
    SCALAR *out = result;
    const SCALAR *in = row;
    const SCALAR *weight = weights;
    const SCALAR *bias = biases;
    SCALAR mean = center ? (SCALAR)V(moment)(in, count, 0, false) : 0;
    SCALAR factor = (SCALAR)(1 / sqrt(V(moment)(in, count, mean, true) + epsilon));
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR x = (V(load_some)(in + i, count - i, 0) - mean) * factor;
        if (weight) {
            x *= V(load_some)(weight + i, count - i, 0);
        }
        if (bias) {
            x += V(load_some)(bias + i, count - i, 0);
        }
        V(store_some)(out + i, count - i, x);
    }
}

INLINE VECTOR V(weighted)(const SCALAR *grad, const SCALAR *weight, int64_t i, int64_t count) {
    VECTOR g = V(load_some)(grad + i, count - i, 0);
    return weight ? g * V(load_some)(weight + i, count - i, 0) : g;
}

/* With y for the normalized row and g for grad * weight: (g - mean(g) - y mean(g y)) / deviation. */
static void V(normalize_backward)(void *result, const void *grad, const void *row,
                                  const void *weight, int64_t count, double epsilon, bool center) {
    SCALAR *out = result;
    const SCALAR *in = row;
    SCALAR mean = center ? (SCALAR)V(moment)(in, count, 0, false) : 0;
    SCALAR factor = (SCALAR)(1 / sqrt(V(moment)(in, count, mean, true) + epsilon));
    double total = 0;
    double dot = 0;
    for (int64_t start = 0; start < count; start += SUM_BLOCK) {
        VECTOR sum = {0};
        VECTOR products = {0};
        for (int64_t i = start; i < dt_min(start + SUM_BLOCK, count); i += V(LANES)) {
            VECTOR g = V(weighted)(grad, weight, i, count);
            sum += g;
            products += g * ((V(load_some)(in + i, count - i, mean) - mean) * factor);
        }
        total += V(total)(sum);
        dot += V(total)(products);
    }
    SCALAR shift = center ? (SCALAR)(total / (double)count) : 0;
    SCALAR slope = (SCALAR)(dot / (double)count);
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR y = (V(load_some)(in + i, count - i, 0) - mean) * factor;
        VECTOR g = V(weighted)(grad, weight, i, count);
        V(store_some)(out + i, count - i, (g - shift - y * slope) * factor);
    }
}

static void V(rotate)(void *result, const void *row, const void *turns, int64_t pairs,
                      bool inverse) {
    SCALAR *out = result;
    const SCALAR *in = row;
    const SCALAR *cosines = turns;
    SCALAR sign = inverse ? -1 : 1;
    for (int64_t j = 0; j < pairs; j += V(LANES)) {
        VECTOR x = V(load_some)(in + j, pairs - j, 0);
        VECTOR y = V(load_some)(in + pairs + j, pairs - j, 0);
        VECTOR cosine = V(load_some)(cosines + j, pairs - j, 0);
        VECTOR sine = V(load_some)(cosines + pairs + j, pairs - j, 0) * sign;
        V(store_some)(out + j, pairs - j, x * cosine - y * sine);
        V(store_some)(out + pairs + j, pairs - j, y * cosine + x * sine);
    }
}

#undef V
#undef SCALAR
#undef VECTOR
#undef SMALLEST_EXPONENT
