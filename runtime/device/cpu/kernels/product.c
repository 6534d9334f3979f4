/* Products in float32 under AVX2 and AVX-512. OpenBLAS copies both factors and adds to a result
 * that has to be filled first, which costs a tenth of the time at the sizes of a small model, and
 * up to a quarter at those of an attention head. Here only b is copied, a block at a time that
 * stays in the second-level cache, and `out` is written once for each block. A few rows of a stay
 * in the first level while they sweep across that block. Half types are widened on their way there.
 *
 * An element's value depends only on its own row and column, wherever the product is cut. */
#include "device/cpu/kernels/vector.h"

#ifdef INTRINSIC

enum {
    ROWS = 6, /* by two vectors, which with two of b and one of a fill AVX2's registers */
    STRIP = 2 * LANES_floats,
    DEPTH = 256,
    MOST_DEPTH = DEPTH + DEPTH / 4,
    BLOCK_FLOATS = 1 << 16
};

INLINE float *floats_at(dt_matrix matrix, int64_t row, int64_t column) {
    return (float *)matrix.data + row * matrix.row_stride + column;
}

/* Some dense rows in float32: where they lie, or else in `room`, which has a row of MOST_DEPTH for
 * each. They are too short for the processor to foresee the next ones, so those are prefetched. */
INLINE dt_matrix widen(float *room, dt_matrix from, int64_t rows, int64_t columns) {
    if (from.dtype == DT_FLOAT32) {
        return from;
    }
    for (int64_t row = 0; row < rows; row++) {
        const uint16_t *line = (const uint16_t *)from.data + row * from.row_stride;
        dt_cpu_kernels.convert[DT_FLOAT32][from.dtype](room + row * MOST_DEPTH, line, columns);
        for (int64_t i = 0; i < columns; i += DT_CACHE_LINE / sizeof *line) {
            __builtin_prefetch(line + rows * from.row_stride + i, 0, 2);
        }
    }
    return (dt_matrix){(char *)room, DT_FLOAT32, MOST_DEPTH, 1};
}

/* ---- Copying b into strips of STRIP columns, each dense and padded with zeros ---- */

static void pack_row(float *to, const float *row, int64_t k, int64_t n) {
    for (int64_t j = 0; j < n; j += STRIP) {
        store_floats(to + j * k, load_some_floats(row + j, n - j, 0));
        store_floats(to + j * k + LANES_floats,
                     load_some_floats(row + j + LANES_floats, n - j - LANES_floats, 0));
    }
}

/* Four dense columns, of which `present` exist, into a strip. */
static void pack_four_columns(float *to, const float *b, int64_t step, int64_t k, int64_t present) {
    int64_t i = 0;
    for (; present >= 4 && i + 4 <= k; i += 4) {
        __m128 lines[4];
        UNROLL for (int j = 0; j < 4; j++) {
            lines[j] = _mm_loadu_ps(b + j * step + i);
        }
        _MM_TRANSPOSE4_PS(lines[0], lines[1], lines[2], lines[3]);
        UNROLL for (int j = 0; j < 4; j++) {
            _mm_storeu_ps(to + (i + j) * STRIP, lines[j]);
        }
    }
    for (; i < k; i++) {
        for (int j = 0; j < 4; j++) {
            to[i * STRIP + j] = j < present ? b[j * step + i] : 0;
        }
    }
}

static void pack_block(float *block, dt_matrix b, int64_t k, int64_t n) {
    _Alignas(VECTOR_BYTES) float room[4 * MOST_DEPTH];
    for (int64_t i = 0; b.column_stride == 1 && i < k; i++) {
        for (int64_t j = 0; j < n; j += MOST_DEPTH) {
            int64_t count = dt_min(MOST_DEPTH, n - j);
            dt_matrix row = widen(room, dt_matrix_from(b, i, j), 1, count);
            pack_row(block + j * k + i * STRIP, floats_at(row, 0, 0), k, count);
        }
    }
    for (int64_t j = 0; b.column_stride != 1 && j < dt_ceil_div(n, STRIP) * STRIP; j += 4) {
        dt_matrix columns = dt_matrix_transposed(dt_matrix_from(b, 0, dt_min(j, n - 1)));
        columns = widen(room, columns, dt_min(4, n - j), k);
        pack_four_columns(block + (j - j % STRIP) * k + j % STRIP, floats_at(columns, 0, 0),
                          columns.row_stride, k, n - j);
    }
}

/* ---- The same for the patches of a convolution, straight from the image ---- */

enum {
    PATCH_VECTORS = DT_PATCH_COLUMNS / LANES_floats
};

_Static_assert(DT_PATCH_COLUMNS *DEPTH <= BLOCK_FLOATS, "the patches of a call fit one block");

#if VECTOR_BYTES == 64
#define LANE_BITS(mask) _mm512_movepi32_mask((__m512i)(mask))
#define LOAD_WHERE(mask, from) _mm512_maskz_loadu_ps(LANE_BITS(mask), from)
#define GATHER_WHERE(mask, from, offsets) \
    _mm512_mask_i32gather_ps((floats){0}, LANE_BITS(mask), (__m512i)(offsets), from, 4)
#else
#define LOAD_WHERE(mask, from) _mm256_maskload_ps(from, (__m256i)(mask))
#define GATHER_WHERE(mask, from, offsets) \
    _mm256_mask_i32gather_ps((floats){0}, from, (__m256i)(offsets), (floats)(mask), 4)
#endif

INLINE floats_mask load_integers(const int32_t *from) {
    floats_mask vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

/* Finds the columns in which a tap is inside the image. Gives its offset from a window's start. */
static int64_t locate_tap(const dt_patches *p, int64_t tap, int64_t vectors, floats_mask *inside) {
    int64_t offset = 0;
    memset(inside, -1, (size_t)vectors * sizeof *inside);
    for (int d = 2; d >= 0; tap /= p->kernel[d--]) {
        int32_t shift = (int32_t)(tap % p->kernel[d]) * p->dilation[d];
        offset += (int64_t)shift * p->stride[d];
        for (int64_t v = 0; v < vectors; v++) {
            floats_mask at = load_integers(p->start[d] + v * LANES_floats) + shift;
            inside[v] &= (at >= 0) & (at < p->size[d]);
        }
    }
    return offset;
}

/* Rows [first, first + k). A bit of `dense` is set for each vector of neighbouring windows. */
static void pack_patches(float *block, const dt_patches *p, int64_t first, int64_t k,
                         int64_t vectors, uint64_t dense) {
    int64_t taps = (int64_t)p->kernel[0] * p->kernel[1] * p->kernel[2];
    floats_mask inside[PATCH_VECTORS];
    for (int64_t row = 0; row < dt_min(taps, k); row++) {
        const float *from = p->data + locate_tap(p, (first + row) % taps, vectors, inside) +
                            (first + row) / taps * p->channel_stride;
        for (int64_t i = row; i < k; i += taps, from += p->channel_stride) {
            for (int64_t v = 0; v < vectors; v++) {
                const int32_t *offsets = p->offset + v * LANES_floats;
                store_floats(block + (v / 2 * k + i) * STRIP + v % 2 * LANES_floats,
                             dense >> v & 1
                                 ? LOAD_WHERE(inside[v], from + offsets[0])
                                 : GATHER_WHERE(inside[v], from, load_integers(offsets)));
            }
        }
    }
}

/* ---- Multiplying. With `rows` as a constant, these unroll into registers. ---- */

INLINE void store_tile(dt_float_product p, int rows, floats sums[ROWS][2], int64_t column,
                       int64_t width) {
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int64_t j = 0; j < STRIP; j += LANES_floats) {
            floats sum = sums[r][j / LANES_floats];
            if (p.addend.data) {
                sum += load_some_floats(floats_at(p.addend, r, column + j), width - j, 0);
            }
            store_some_floats(floats_at(p.out, r, column + j), width - j, sum);
        }
    }
}

INLINE void multiply_tile(const dt_float_product *p, int rows, const float *strip, int64_t column) {
    floats sums[ROWS][2] = {0};
    const float *a = floats_at(p->a, 0, 0);
    UNROLL for (int r = 0; r < rows; r++) { /* since the last block, `out` has left the caches */
        __builtin_prefetch(floats_at(p->out, r, column + STRIP - 1));
    }
    UNROLL_BY(4) for (int64_t i = p->k; i > 0; i--, a += p->a.column_stride, strip += STRIP) {
        floats left = load_floats(strip);
        floats right = load_floats(strip + LANES_floats);
        UNROLL for (int r = 0; r < rows; r++) {
            floats factor = splat_floats(a[r * p->a.row_stride]);
            sums[r][0] = dt_multiply_add_floats(factor, left, sums[r][0]);
            sums[r][1] = dt_multiply_add_floats(factor, right, sums[r][1]);
        }
    }
    if (p->n - column >= STRIP) {
        store_tile(*p, rows, sums, column, STRIP);
    } else {
        store_tile(*p, rows, sums, column, p->n - column);
    }
}

/* Inlined into the loops around them, these would run out of registers for their addresses. */
#define TILE(rows)                                                                          \
    static __attribute__((noinline)) void tile_##rows(const dt_float_product *p,            \
                                                      const float *strip, int64_t column) { \
        multiply_tile(p, rows, strip, column);                                              \
    }
TILE(6)
TILE(4)
TILE(1)

static dt_matrix from(dt_matrix matrix, int64_t row, int64_t column) {
    return matrix.data ? dt_matrix_from(matrix, row, column) : matrix;
}

static void multiply_block(dt_float_product p, const float *block) {
    _Alignas(VECTOR_BYTES) float room[ROWS * MOST_DEPTH];
    for (dt_matrix a = p.a; p.m > 0;) {
        /* Eight rows go as two fours, since fewer sums than eight wait for each other. */
        int rows = p.m >= ROWS && p.m != 8 ? ROWS : p.m >= 4 ? 4 : 1;
        p.a = widen(room, a, rows, p.k);
        for (int64_t j = 0; j < p.n; j += STRIP) {
            (rows == ROWS ? tile_6 : rows == 4 ? tile_4 : tile_1)(&p, block + j * p.k, j);
        }
        p.m -= rows;
        a = from(a, rows, 0);
        p.out = from(p.out, rows, 0);
        p.addend = from(p.addend, rows, 0);
    }
}

/* The blocks are about equal, since a thin last one would cost a whole pass over `out` or a. */
static void multiply(const dt_float_product *whole, void *workspace) {
    int64_t depth = dt_even_cut(whole->k, MOST_DEPTH, 16);
    int64_t width = dt_even_cut(whole->n, BLOCK_FLOATS / depth / STRIP * STRIP, STRIP);
    for (int64_t j = 0; j < whole->n; j += width) {
        dt_float_product part = *whole;
        part.out = from(whole->out, 0, j);
        part.addend = from(whole->addend, 0, j);
        part.n = dt_min(width, whole->n - j);
        for (int64_t i = 0; i < whole->k; i += depth) {
            part.a = from(whole->a, 0, i);
            part.k = dt_min(depth, whole->k - i);
            pack_block(workspace, from(whole->b, i, j), part.k, part.n);
            multiply_block(part, workspace);
            part.addend = part.out;
        }
    }
}

static void multiply_patches(const dt_float_product *whole, const dt_patches *patches,
                             void *workspace) {
    int64_t vectors = 2 * dt_ceil_div(whole->n, STRIP);
    uint64_t dense = UINT64_MAX;
    for (int64_t j = 1; j < whole->n; j++) {
        bool follows = j % LANES_floats == 0 || patches->offset[j] == patches->offset[j - 1] + 1;
        dense &= ~((uint64_t)!follows << j / LANES_floats);
    }
    dt_float_product part = *whole;
    for (int64_t i = 0; i < whole->k; i += DEPTH) {
        part.a = from(whole->a, 0, i);
        part.k = dt_min(DEPTH, whole->k - i);
        pack_patches(workspace, patches, i, part.k, vectors, dense);
        multiply_block(part, workspace);
        part.addend = part.out;
    }
}

void INSTALL(product)(dt_kernels *kernels) {
    kernels->float_product = multiply;
    kernels->patch_product = multiply_patches;
}

#else

/* OpenBLAS knows other processors. */
void INSTALL(product)(dt_kernels *kernels) {
    kernels->float_product = NULL;
    kernels->patch_product = NULL;
}

#endif
