/* Conversions between dtypes, which agree with dt_scalar_pack. */
#include "device/cpu/kernels/vector.h"
#include "device/cpu/move.h"

/* An element seen as a truth value, an integer, a real number and an imaginary part. */
#define TRUTH_EXACT(x) ((x) != 0)
#define WHOLE_EXACT(x) (x)
#define REAL_EXACT(x) (x)
#define IMAG_EXACT(x) 0

#define TRUTH_BOOL TRUTH_EXACT
#define WHOLE_BOOL TRUTH_EXACT
#define REAL_BOOL TRUTH_EXACT
#define IMAG_BOOL IMAG_EXACT

#define TRUTH_FLOAT TRUTH_EXACT
#define WHOLE_FLOAT(x) dt_truncate(x)
#define REAL_FLOAT REAL_EXACT
#define IMAG_FLOAT IMAG_EXACT

#define TRUTH_COMPLEX(x) ((x).real != 0 || (x).imag != 0)
#define WHOLE_COMPLEX(x) dt_truncate((x).real)
#define REAL_COMPLEX(x) (x).real
#define IMAG_COMPLEX(x) (x).imag

/* X(source..., target name, target type, target dtype, the value of x there) */
#define EACH_TARGET(X, from, F, dtype, kind)                               \
    X(from, F, dtype, boolean, uint8_t, DT_BOOL, TRUTH_##kind(x))          \
    X(from, F, dtype, int8, uint8_t, DT_INT8, (uint8_t)WHOLE_##kind(x))    \
    X(from, F, dtype, int16, int16_t, DT_INT16, (int16_t)WHOLE_##kind(x))  \
    X(from, F, dtype, int32, int32_t, DT_INT32, (int32_t)WHOLE_##kind(x))  \
    X(from, F, dtype, int64, int64_t, DT_INT64, (int64_t)WHOLE_##kind(x))  \
    X(from, F, dtype, float32, float, DT_FLOAT32, (float)REAL_##kind(x))   \
    X(from, F, dtype, float64, double, DT_FLOAT64, (double)REAL_##kind(x)) \
    X(from, F, dtype, complex64, dt_complex, DT_COMPLEX64,                 \
      dt_make_complex((float)REAL_##kind(x), IMAG_##kind(x)))

#define EACH_PAIR(X)                                                                    \
    EACH_TARGET(X, boolean, uint8_t, DT_BOOL, BOOL)                                     \
    EACH_TARGET(X, uint8, uint8_t, DT_UINT8, EXACT)                                     \
    EACH_TARGET(X, int8, int8_t, DT_INT8, EXACT)                                        \
    EACH_TARGET(X, int16, int16_t, DT_INT16, EXACT)                                     \
    EACH_TARGET(X, int32, int32_t, DT_INT32, EXACT)                                     \
    EACH_TARGET(X, int64, int64_t, DT_INT64, EXACT)                                     \
    EACH_TARGET(X, float32, float, DT_FLOAT32, FLOAT)                                   \
    EACH_TARGET(X, float64, double, DT_FLOAT64, FLOAT)                                  \
    EACH_TARGET(X, complex64, dt_complex, DT_COMPLEX64, COMPLEX)                        \
    X(bfloat16, uint16_t, DT_BFLOAT16, float32, float, DT_FLOAT32, dt_from_bfloat16(x)) \
    X(float32, float, DT_FLOAT32, bfloat16, uint16_t, DT_BFLOAT16, dt_to_bfloat16(x))

#define CONVERT(from, F, from_dtype, to, T, to_dtype, value)               \
    static void from##_to_##to(void *out, const void *in, int64_t count) { \
        INDEPENDENT for (int64_t i = 0; i < count; i++) {                  \
            F x = ((const F *)in)[i];                                      \
            ((T *)out)[i] = (value);                                       \
        }                                                                  \
    }

EACH_PAIR(CONVERT)

/* The tails are padded because the processor and half.h give different bits for a NaN. */

static void float16_to_float32(void *out, const void *in, int64_t count) {
    const uint16_t *from = in;
    int64_t i = 0;
    for (; i + LANES_floats <= count; i += LANES_floats) {
        store_floats((float *)out + i, load_float16(from + i));
    }
    if (i < count) {
        uint16_t tail[LANES_floats] = {0};
        memcpy(tail, from + i, (size_t)(count - i) * sizeof *tail);
        store_some_floats((float *)out + i, count - i, load_float16(tail));
    }
}

static void float32_to_float16(void *out, const void *in, int64_t count) {
    uint16_t *to = out;
    int64_t i = 0;
    for (; i + LANES_floats <= count; i += LANES_floats) {
        store_float16(to + i, load_floats((const float *)in + i));
    }
    if (i < count) {
        uint16_t tail[LANES_floats];
        store_float16(tail, load_some_floats((const float *)in + i, count - i, 0));
        memcpy(to + i, tail, (size_t)(count - i) * sizeof *tail);
    }
}

static void stream(char *to, const char *from, int64_t lines) {
    for (int64_t i = 0; i < lines * DT_CACHE_LINE; i += VECTOR_BYTES) {
        floats vector;
        memcpy(&vector, from + i, sizeof vector);
        stream_floats((float *)(to + i), vector);
    }
}

#define SET_CONVERT(from, F, from_dtype, to, T, to_dtype, value) \
    kernels->convert[to_dtype][from_dtype] = from##_to_##to;

void INSTALL(convert)(dt_kernels *kernels) {
    EACH_PAIR(SET_CONVERT)
    /* Wrapping to eight bits is the same with and without a sign. */
    memcpy(kernels->convert[DT_UINT8], kernels->convert[DT_INT8], sizeof kernels->convert[0]);
    kernels->convert[DT_FLOAT32][DT_FLOAT16] = float16_to_float32;
    kernels->convert[DT_FLOAT16][DT_FLOAT32] = float32_to_float16;
    kernels->stream = stream;
}
