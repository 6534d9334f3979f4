/* Integer dot products of quantized weights and inputs, and quantizing both.
 *
 * A lane is one row of a tile, so nothing is ever summed across lanes. A block's sum is exact, and
 * the blocks are added in order. So a result does not depend on the other rows of the input. */
#include "device/cpu/quantized.h"
#include "device/cpu/kernels/vector.h"

typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t half_words __attribute__((vector_size(VECTOR_BYTES)));

enum {
    LANES = LANES_floats,
    TILE_VECTORS = DT_TILE_ROWS / LANES,
    MOST_ROWS = 4, /* of the input, at a time */
    STREAMS = 4
};

/* ---- What differs between instruction sets ----
 *
 * add_products adds to each lane the products of its four weights with its four inputs. After a
 * whole block, block_sums gives the 32-bit sums, as if each weight were OFFSET more than its code.
 */
#if VECTOR_BYTES == 64

#define OFFSET(bits) ((bits) == 4 ? DT_INT4_OFFSET : 128)

INLINE ints add_products(ints sums, ints weights, ints inputs, int bits) {
    ints positive = bits == 4 ? weights : (ints)((words)weights ^ 0x80808080U);
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)positive, (__m512i)inputs);
}

INLINE ints block_sums(ints sums, int bits) {
    (void)bits;
    return sums;
}

#else

#define OFFSET(bits) ((bits) == 4 ? DT_INT4_OFFSET : 0)

#if VECTOR_BYTES == 32
/* The instruction wants one side unsigned, so 8-bit weights hand their signs to the inputs. */
INLINE shorts multiply_pairs(ints weights, ints inputs, int bits) {
    __m256i w = (__m256i)weights;
    __m256i x = (__m256i)inputs;
    return (shorts)(bits == 4 ? _mm256_maddubs_epi16(w, x)
                              : _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
}

INLINE ints add_pairs(shorts pairs) {
    return (ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#else
INLINE shorts multiply_pairs(ints weights, ints inputs, int bits) {
    (void)bits;
    return ((shorts)((half_words)weights << 8) >> 8) * ((shorts)((half_words)inputs << 8) >> 8) +
           ((shorts)weights >> 8) * ((shorts)inputs >> 8);
}

INLINE ints add_pairs(shorts pairs) {
    return ((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16);
}
#endif

/* With 4-bit weights, half a block's sum fits in 16 bits: it is at most 16 * 15 * 127. */
INLINE ints add_products(ints sums, ints weights, ints inputs, int bits) {
    shorts pairs = multiply_pairs(weights, inputs, bits);
    return bits == 4 ? (ints)((shorts)sums + pairs) : sums + add_pairs(pairs);
}

INLINE ints block_sums(ints sums, int bits) {
    return bits == 4 ? add_pairs((shorts)sums) : sums;
}

#endif

/* Stops GCC from making all of a block's products before it adds any, which spills them. */
#ifdef __AVX2__
#define KEEP_IN_ORDER(vector) __asm__("" : "+v"(vector))
#else
#define KEEP_IN_ORDER(vector)
#endif

/* ---- Products ---- */

INLINE ints load_weights(const uint8_t *block, int group, int bits) {
    words stored;
    memcpy(&stored, block + (ptrdiff_t)(group % bits) * DT_GROUP_BYTES, sizeof stored);
    return (ints)(bits == 8 ? stored : (group < 4 ? stored : stored >> 4) & 0x0f0f0f0fU);
}

INLINE ints spread_inputs(const dt_input_block *inputs, int group) {
    int32_t four;
    memcpy(&four, inputs->codes + (ptrdiff_t)group * DT_GROUP_COLUMNS, sizeof four);
    return four + (ints){0};
}

/* Adds one block to `height` rows of `width` vectors. Both are constants, so the integer sums stay
 * in registers. */
INLINE void add_block(floats totals[][TILE_VECTORS], const dt_input_block *inputs, int64_t step,
                      const uint8_t *codes, const uint16_t *scales, int height, int width,
                      int bits) {
    ints sums[MOST_ROWS][TILE_VECTORS] = {0};
    UNROLL for (int i = 0; i < DT_BLOCK_GROUPS; i++) {
        int group = bits == 4 ? i / 2 + i % 2 * 4 : i; /* the halves of a byte in turn */
        UNROLL for (int r = 0; r < height; r++) {
            ints x = spread_inputs(inputs + r * step, group);
            UNROLL for (int v = 0; v < width; v++) {
                ints weights = load_weights(codes + (ptrdiff_t)v * VECTOR_BYTES, group, bits);
                sums[r][v] = add_products(sums[r][v], weights, x, bits);
                KEEP_IN_ORDER(sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < height; r++) {
        const dt_input_block *x = inputs + r * step;
        UNROLL for (int v = 0; v < width; v++) {
            ints exact = block_sums(sums[r][v], bits) - (OFFSET(bits) ? x->excess : 0);
            floats scale = load_float16(scales + (ptrdiff_t)v * LANES) * x->scale;
            totals[r][v] =
                dt_multiply_add_floats(__builtin_convertvector(exact, floats), scale, totals[r][v]);
        }
    }
}

/* Takes every `apart`th tile from the first on, which are at most STREAMS, a block of each in turn.
 * As in few_rows.c, several streams are read much faster than one. */
INLINE void multiply_rows(const dt_tile_product *p, int64_t row, int64_t first, int64_t apart,
                          int height, int width, int bits) {
    const int64_t block_bytes = (int64_t)bits * DT_GROUP_BYTES;
    const int64_t streams = height == 1 ? dt_ceil_div(p->tiles - first, apart) : 1;
    const dt_input_block *inputs = p->inputs + row * p->blocks;
    for (int64_t lane = 0; lane < DT_TILE_ROWS; lane += (int64_t)width * LANES) {
        floats totals[STREAMS][MOST_ROWS][TILE_VECTORS];
        for (int64_t s = 0; s < streams; s++) {
            UNROLL for (int i = 0; i < height * width; i++) {
                int64_t column = (first + s * apart) * DT_TILE_ROWS + lane + i % width * LANES;
                totals[s][i / width][i % width] =
                    p->bias ? load_floats(p->bias + column) : (floats){0};
            }
        }
        for (int64_t b = 0; b < p->blocks; b++) {
            for (int64_t s = 0; s < streams; s++) {
                int64_t block = (first + s * apart) * p->blocks + b;
                add_block(totals[s], inputs + b, p->blocks,
                          p->codes + block * block_bytes + lane * DT_GROUP_COLUMNS,
                          p->scales + block * DT_TILE_ROWS + lane, height, width, bits);
            }
        }
        for (int64_t s = 0; s < streams; s++) {
            UNROLL for (int i = 0; i < height * width; i++) {
                int64_t column = (first + s * apart) * DT_TILE_ROWS + lane + i % width * LANES;
                store_floats(p->out + (row + i / width) * p->out_step + column,
                             totals[s][i / width][i % width]);
            }
        }
    }
}

INLINE void multiply_all(const dt_tile_product *p, int bits) {
    int64_t together = p->rows - p->rows % MOST_ROWS;
    for (int64_t tile = 0; tile < p->tiles; tile++) {
        for (int64_t row = 0; row < together; row += MOST_ROWS) {
            multiply_rows(p, row, tile, 0, MOST_ROWS, 2, bits);
        }
    }
    int64_t apart = dt_ceil_div(p->tiles, STREAMS);
    for (int64_t first = 0; first < apart; first++) {
        for (int64_t row = together; row < p->rows; row++) {
            multiply_rows(p, row, first, apart, 1, TILE_VECTORS, bits);
        }
    }
}

static void multiply(const dt_tile_product *product) {
    if (product->bits == 4) {
        multiply_all(product, 4);
    } else {
        multiply_all(product, 8);
    }
}

/* ---- Quantizing ---- */

/* Floats from 2^23 on have no fraction, so adding this rounds to even. The low 16 bits of the sum
 * then hold the integer. */
#define ROUNDER 0x1.8p23F

INLINE floats nearest(floats x, float lowest, float highest) {
    return confine_floats(x, lowest, highest) + ROUNDER - ROUNDER;
}

/* As integers, magnitudes keep their order, and NaN is above them all. */
INLINE float largest_in_block(const float *x) {
    int32_t most = (int32_t)dt_float_bits(DT_LEAST_MAGNITUDE);
    for (int i = 0; i < DT_BLOCK_COLUMNS; i++) {
        int32_t magnitude = (int32_t)(dt_float_bits(x[i]) & INT32_MAX);
        most = magnitude > most ? magnitude : most;
    }
    return dt_bits_float((uint32_t)most);
}

/* In one loop, each block would be too long a chain of steps for the next to overlap it. */
static void round_inputs(dt_input_block *restrict out, const float *x, int64_t count, int bits) {
    for (int64_t b = 0; b < count; b++) {
        out[b].scale = largest_in_block(x + b * DT_BLOCK_COLUMNS);
    }
    for (int64_t b = 0; b < count; b++, x += DT_BLOCK_COLUMNS) {
        float largest = out[b].scale;
        uint32_t total = 0;
        for (int i = 0; i < DT_BLOCK_COLUMNS; i++) {
            uint32_t code = dt_float_bits(x[i] / largest * 127 + ROUNDER);
            out[b].codes[i] = (int8_t)code;
            total += code;
        }
        out[b].scale = largest < INFINITY ? largest / 127 : NAN;
        out[b].excess = (int16_t)total * OFFSET(bits);
    }
}

/* For the rows whose weights start at `w`. A row with a weight that is not finite gets NaN. */
static floats search_scales(const float *w, const dt_scale_search *search) {
    floats high = splat_floats(DT_LEAST_MAGNITUDE);
    floats low = {0};
    for (int64_t i = 0; i < DT_BLOCK_COLUMNS; i++) {
        floats column = load_floats(w + i * DT_TILE_ROWS);
        high = select_floats(column > high, column, high);
        low = select_floats(column < low, column, low);
    }
    floats peak = select_floats(high >= -low, high, low);
    floats best = splat_floats(NAN);
    floats best_gain = splat_floats(-1);
    for (int try = 0; try < search->tries; try++) {
        floats inverse = (search->first_reach + (float)try * search->step) / peak;
        floats fit = {0};
        floats squares = {0};
        for (int64_t i = 0; i < DT_BLOCK_COLUMNS; i++) {
            floats column = load_floats(w + i * DT_TILE_ROWS);
            floats q = nearest(column * inverse, search->lowest, search->highest);
            fit += column * q;
            squares += q * q;
        }
        floats scale = fit / confine_floats(squares, 1, INFINITY);
        floats gain = fit * scale;
        floats_mask better = (gain > best_gain) & (gain < INFINITY);
        best = select_floats(better, scale, best);
        best_gain = select_floats(better, gain, best_gain);
    }
    uint16_t rounded[LANES];
    store_float16(rounded, best);
    return load_float16(rounded);
}

static void pack(uint8_t *codes, float *scales, const float *weights, int bits) {
    dt_scale_search search = dt_scale_search_for(bits);
    for (int64_t row = 0; row < DT_TILE_ROWS; row += LANES) {
        floats scale = search_scales(weights + row, &search);
        floats_mask usable = (scale > 0) | (scale < 0);
        words groups[DT_BLOCK_GROUPS] = {0};
        for (int64_t i = 0; i < DT_BLOCK_COLUMNS; i++) {
            floats exact = load_floats(weights + i * DT_TILE_ROWS + row) / scale;
            floats q =
                nearest(select_floats(usable, exact, (floats){0}), search.lowest, search.highest);
            ints code = __builtin_convertvector(q, ints) + (bits == 4 ? DT_INT4_OFFSET : 0);
            int64_t group = i / DT_GROUP_COLUMNS;
            int shift = (int)(i % DT_GROUP_COLUMNS * 8 + group / bits * 4);
            groups[group % bits] |= (words)(code & 0xff) << shift;
        }
        for (int64_t group = 0; group < bits; group++) {
            memcpy(codes + group * DT_GROUP_BYTES + row * DT_GROUP_COLUMNS, &groups[group],
                   sizeof *groups);
        }
        store_floats(scales + row, scale);
    }
}

void INSTALL(quantized)(dt_kernels *kernels) {
    static const dt_quantized_kernels these = {round_inputs, multiply, pack};
    kernels->quantized = &these;
#if VECTOR_BYTES == 64
    if (!__builtin_cpu_supports("avx512vnni")) {
        dt_install_quantized_avx2(kernels);
    }
#endif
}
