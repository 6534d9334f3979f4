/* The body of few_rows.c, for a b of type STORED. LOAD reads a VECTOR of it, and WIDEN a SCALAR.
 * The inlined functions get `rows` and `lines` as constants, and so unroll into registers. */
#define V(name) JOIN(name, VECTOR)
#define NAMED(name) JOIN(name, NAME)

/* What does not fill a vector: the part of b from a row and a column on, given b's strides. */
static void NAMED(add_rest)(const dt_few_rows *p, int64_t first_row, int64_t first_column,
                            int64_t row_stride, int64_t column_stride) {
    for (int64_t j = first_column; j < p->n && first_row < p->k; j++) {
        const STORED *b = (const STORED *)p->b + j * column_stride;
        for (int64_t row = 0; row < p->m; row++) {
            const SCALAR *a = (const SCALAR *)p->a + row * p->a_step;
            SCALAR sum = 0;
            for (int64_t i = first_row; i < p->k; i++) {
                sum += a[i] * WIDEN(b[i * row_stride]);
            }
            ((SCALAR *)p->out)[row * p->out_step + j] += sum;
        }
    }
}

/* The dot products of `rows` rows of a with `lines` columns of b that are `apart` apart. */
INLINE void NAMED(dot_tile)(const dt_few_rows *p, int64_t row, int64_t column, int64_t apart,
                            int rows, int lines) {
    const int64_t k = p->k;
    const int64_t a_step = p->a_step;
    const int64_t b_step = p->b_step;
    const SCALAR *a = (const SCALAR *)p->a + row * a_step;
    const STORED *b = (const STORED *)p->b + column * b_step;
    VECTOR sums[MOST_ROWS][LINES] = {0};
    UNROLL_BY(4) for (int64_t i = 0; i < k - k % V(LANES); i += V(LANES)) {
        UNROLL for (int line = 0; line < lines; line++) {
            VECTOR weights = LOAD(b + line * apart * b_step + i);
            UNROLL for (int r = 0; r < rows; r++) {
                VECTOR x = V(load)(a + r * a_step + i);
                sums[r][line] = V(dt_multiply_add)(x, weights, sums[r][line]);
            }
        }
    }
    SCALAR *out = (SCALAR *)p->out + row * p->out_step + column;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int line = 0; line < lines; line++) {
            out[r * p->out_step + line * apart] += V(total)(sums[r][line]);
        }
    }
}

static void NAMED(dense_columns)(const dt_few_rows *p) {
    int64_t apart = p->n / LINES;
    for (int64_t column = 0; column < apart; column++) {
        int64_t row = 0;
        for (; row + MOST_ROWS <= p->m; row += MOST_ROWS) {
            NAMED(dot_tile)(p, row, column, apart, MOST_ROWS, LINES);
        }
        if (p->m - row == 2) {
            NAMED(dot_tile)(p, row, column, apart, 2, LINES);
        } else if (p->m - row == 1) {
            NAMED(dot_tile)(p, row, column, apart, 1, LINES);
        }
    }
    for (int64_t column = apart * LINES; column < p->n; column++) {
        for (int64_t row = 0; row < p->m; row++) {
            NAMED(dot_tile)(p, row, column, apart, 1, 1);
        }
    }
    NAMED(add_rest)(p, p->k - p->k % V(LANES), 0, 1, p->b_step);
}

/* Adds `lines` rows of b that are `apart` apart, scaled by elements of a, to `rows` rows of out. */
INLINE void NAMED(add_lines)(const dt_few_rows *p, int64_t row, int64_t first, int64_t apart,
                             int rows, int lines) {
    const int64_t n = p->n;
    const int64_t b_step = apart * p->b_step;
    const int64_t out_step = p->out_step;
    const SCALAR *a = (const SCALAR *)p->a + row * p->a_step + first;
    const STORED *b = (const STORED *)p->b + first * p->b_step;
    SCALAR *out = (SCALAR *)p->out + row * out_step;
    VECTOR factors[MOST_ROWS][LINES];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int line = 0; line < lines; line++) {
            factors[r][line] = V(splat)(a[r * p->a_step + line * apart]);
        }
    }
    for (int64_t j = 0; j + V(LANES) <= n; j += V(LANES)) {
        VECTOR sums[MOST_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r] = V(load)(out + r * out_step + j);
        }
        UNROLL for (int line = 0; line < lines; line++) {
            VECTOR weights = LOAD(b + line * b_step + j);
            UNROLL for (int r = 0; r < rows; r++) {
                sums[r] = V(dt_multiply_add)(factors[r][line], weights, sums[r]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            V(store)(out + r * out_step + j, sums[r]);
        }
    }
}

static void NAMED(dense_rows)(const dt_few_rows *p) {
    int64_t apart = p->k / LINES;
    for (int64_t first = 0; first < apart; first++) {
        int64_t row = 0;
        for (; row + MOST_ROWS <= p->m; row += MOST_ROWS) {
            NAMED(add_lines)(p, row, first, apart, MOST_ROWS, LINES);
        }
        if (p->m - row == 2) {
            NAMED(add_lines)(p, row, first, apart, 2, LINES);
        } else if (p->m - row == 1) {
            NAMED(add_lines)(p, row, first, apart, 1, LINES);
        }
    }
    for (int64_t first = apart * LINES; first < p->k; first++) {
        for (int64_t row = 0; row < p->m; row++) {
            NAMED(add_lines)(p, row, first, apart, 1, 1);
        }
    }
    NAMED(add_rest)(p, 0, p->n - p->n % V(LANES), p->b_step, 1);
}

#undef V
#undef NAMED
#undef NAME
#undef STORED
#undef SCALAR
#undef VECTOR
#undef LOAD
#undef WIDEN
