/* The body of few_rows.c, for a b of type STORED. LOAD reads a VECTOR of it, and WIDEN a SCALAR.
 * The inlined functions get `rows` and `lines` as constants, and so unroll into registers. */
#define V(name) JOIN(name, VECTOR)
#define NAMED(name) JOIN(name, NAME)

/* The dot products of `rows` rows of a with `lines` columns of b. */
INLINE void NAMED(dot_tile)(const dt_few_rows *p, int64_t row, int64_t column, int rows,
                            int lines) {
    const int64_t k = p->k;
    const int64_t a_step = p->a_step;
    const int64_t b_step = p->b_step;
    const SCALAR *a = (const SCALAR *)p->a + row * a_step;
    const STORED *b = (const STORED *)p->b + column * b_step;
    VECTOR sums[MOST_ROWS][LINES] = {0};
    int64_t i = 0;
    for (; i + V(LANES) <= k; i += V(LANES)) {
        UNROLL for (int line = 0; line < lines; line++) {
            VECTOR weights = LOAD(b + line * b_step + i);
            prefetch(b + line * b_step + i, LINES * b_step * (int64_t)sizeof(STORED));
            UNROLL for (int r = 0; r < rows; r++) {
                VECTOR x = V(load)(a + r * a_step + i);
                sums[r][line] = V(dt_multiply_add)(x, weights, sums[r][line]);
            }
        }
    }
    SCALAR *out = (SCALAR *)p->out + row * p->out_step + column;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int line = 0; line < lines; line++) {
            out[r * p->out_step + line] += V(total)(sums[r][line]);
        }
    }
}

static void NAMED(dense_columns)(const dt_few_rows *p) {
    int64_t column = 0;
    for (; column + LINES <= p->n; column += LINES) {
        int64_t row = 0;
        for (; row + MOST_ROWS <= p->m; row += MOST_ROWS) {
            NAMED(dot_tile)(p, row, column, MOST_ROWS, LINES);
        }
        if (p->m - row == 2) {
            NAMED(dot_tile)(p, row, column, 2, LINES);
        } else if (p->m - row == 1) {
            NAMED(dot_tile)(p, row, column, 1, LINES);
        }
    }
    for (; column < p->n; column++) {
        for (int64_t row = 0; row < p->m; row++) {
            NAMED(dot_tile)(p, row, column, 1, 1);
        }
    }
    for (int64_t i = p->k - p->k % V(LANES); i < p->k; i++) {
        for (int64_t row = 0; row < p->m; row++) {
            SCALAR x = ((const SCALAR *)p->a)[row * p->a_step + i];
            SCALAR *out = (SCALAR *)p->out + row * p->out_step;
            for (int64_t j = 0; j < p->n; j++) {
                out[j] += x * WIDEN(((const STORED *)p->b)[j * p->b_step + i]);
            }
        }
    }
}

/* Adds `lines` rows of b, each scaled by an element of a, to one row of out. */
INLINE void NAMED(add_lines)(const dt_few_rows *p, int64_t row, int64_t first, int lines) {
    const int64_t n = p->n;
    const int64_t b_step = p->b_step;
    const SCALAR *a = (const SCALAR *)p->a + row * p->a_step + first;
    const STORED *b = (const STORED *)p->b + first * b_step;
    SCALAR *out = (SCALAR *)p->out + row * p->out_step;
    VECTOR factors[LINES];
    UNROLL for (int line = 0; line < lines; line++) {
        factors[line] = V(splat)(a[line]);
    }
    int64_t j = 0;
    for (; j + V(LANES) <= n; j += V(LANES)) {
        VECTOR sum = V(load)(out + j);
        UNROLL for (int line = 0; line < lines; line++) {
            prefetch(b + line * b_step + j, LINES * b_step * (int64_t)sizeof(STORED));
            sum = V(dt_multiply_add)(factors[line], LOAD(b + line * b_step + j), sum);
        }
        V(store)(out + j, sum);
    }
    for (; j < n; j++) {
        UNROLL for (int line = 0; line < lines; line++) {
            out[j] += a[line] * WIDEN(b[line * b_step + j]);
        }
    }
}

static void NAMED(dense_rows)(const dt_few_rows *p) {
    int64_t first = 0;
    for (; first + LINES <= p->k; first += LINES) {
        for (int64_t row = 0; row < p->m; row++) {
            NAMED(add_lines)(p, row, first, LINES);
        }
    }
    for (; first < p->k; first++) {
        for (int64_t row = 0; row < p->m; row++) {
            NAMED(add_lines)(p, row, first, 1);
        }
    }
}

#undef V
#undef NAMED
#undef NAME
#undef STORED
#undef SCALAR
#undef VECTOR
#undef LOAD
#undef WIDEN
