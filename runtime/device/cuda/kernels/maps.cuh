/* What single and fused maps share: applying a formula, and moving packs, when the formula and the
 * dtypes are known only at run time. */
#ifndef DT_DEVICE_CUDA_KERNELS_MAPS_CUH
#define DT_DEVICE_CUDA_KERNELS_MAPS_CUH

#include "device/cuda/kernels/packs.cuh"
#include "device/fused.h"

namespace dt {

constexpr int MOST_INPUTS = 3;
constexpr int ANY_INPUTS = 0;

struct operand {
    char *data;       /* NULL for an immediate */
    dt_element value; /* the immediate, in the type that the kernel computes in */
    dt_dtype dtype;
    int bytes;   /* of a pack in memory */
    bool single; /* whether one element stands for the whole pack */
};

template <auto FORMULA, int INPUTS, class M, int N> DEVICE void apply_one(M (&x)[MOST_INPUTS][N]) {
    UNROLLED for (int i = 0; i < N; i++) {
        if constexpr (INPUTS == 1) {
            x[0][i] = FORMULA(x[0][i]);
        } else if constexpr (INPUTS == 2) {
            x[0][i] = FORMULA(x[0][i], x[1][i]);
        } else {
            x[0][i] = FORMULA(x[0][i], x[1][i], x[2][i]);
        }
    }
}

#define APPLY_IN(formula, name, T, dtype)           \
    if constexpr (MATH == dtype) {                  \
        apply_one<dt_##formula##_##name, COUNT>(x); \
    }
#define APPLY_CASE(formula, inputs, dtypes)                       \
    case DT_FORMULA_##formula:                                    \
        if constexpr (INPUTS == inputs || INPUTS == ANY_INPUTS) { \
            constexpr int COUNT = inputs;                         \
            (void)COUNT;                                          \
            DT_EACH_##dtypes(APPLY_IN, formula)                   \
        }                                                         \
        break;

/* Leaves the results in x[0]. */
template <dt_dtype MATH, int INPUTS, class M, int N>
DEVICE void apply(dt_formula formula, M (&x)[MOST_INPUTS][N]) {
    switch (formula) {
        DT_FORMULAS(APPLY_CASE)
    default:
        break;
    }
}

/* A pack of W elements, as it lies in memory: of float32 (if W is 4), a half type or bool. */
using raw = pack<uint32_t>;

inline bool fits_packs(dt_dtype dtype) {
    return dtype == DT_BOOL || dt_math_dtype(dtype) == DT_FLOAT32;
}

template <class Unit, int PACKS>
DEVICE void fetch_units(raw (&packs)[PACKS], const char *from, int64_t jump) {
    UNROLLED for (int i = 0; i < PACKS; i++) {
        Unit unit = *(const Unit *)(from + i * jump);
        if constexpr (sizeof(Unit) <= 4) {
            packs[i] = {{unit}};
        } else if constexpr (sizeof(Unit) == 8) {
            packs[i] = {{unit.x, unit.y}};
        } else {
            packs[i] = {{unit.x, unit.y, unit.z, unit.w}};
        }
    }
}

template <int PACKS>
DEVICE void fetch(raw (&packs)[PACKS], const operand &in, int64_t offset, int64_t jump) {
    if (in.bytes == 16) {
        fetch_units<uint4>(packs, in.data + offset, jump);
    } else if (in.bytes == 0) {
        UNROLLED for (int i = 0; i < PACKS; i++) {
            packs[i] = {{(uint32_t)in.value.aligned}};
        }
    } else if (in.bytes == 8) {
        fetch_units<uint2>(packs, in.data + offset, jump);
    } else if (in.bytes == 4) {
        fetch_units<uint32_t>(packs, in.data + offset, jump);
    } else if (in.bytes == 2) {
        fetch_units<uint16_t>(packs, in.data + offset, jump);
    } else {
        fetch_units<uint8_t>(packs, in.data + offset, jump);
    }
}

template <class F> DEVICE void with_narrow_type(dt_dtype dtype, F use) {
    if (dtype == DT_BFLOAT16) {
        use(tag<bfloat16>());
    } else if (dtype == DT_FLOAT16) {
        use(tag<float16>());
    } else {
        use(tag<boolean>());
    }
}

template <int W>
DEVICE void decode(float (&values)[W], const raw &bits, dt_dtype dtype, bool single) {
    if (dtype == DT_FLOAT32) {
        UNROLLED for (int i = 0; i < W; i++) {
            values[i] = bits_as<float>(bits.words[W == 4 ? i : 0]);
        }
    } else {
        with_narrow_type(dtype,
                         [&](auto type) { bits_as<pack<TYPE_OF(type), W>>(bits).unpack(values); });
    }
    if (single) {
        UNROLLED for (int i = 1; i < W; i++) {
            values[i] = values[0];
        }
    }
}

template <int W> DEVICE void encode(char *to, dt_dtype dtype, const float (&values)[W]) {
    if (W == 4 && dtype == DT_FLOAT32) {
        pack<float, W>::of(values).store_aligned(to);
    } else {
        with_narrow_type(dtype,
                         [&](auto type) { pack<TYPE_OF(type), W>::of(values).store_aligned(to); });
    }
}

} // namespace dt

#endif
