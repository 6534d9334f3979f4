/* Packs: the elements that a thread moves with one vector access.
 *
 * A pack keeps its elements as they lie in memory, and they are converted only when used. So a
 * thread can ask for several packs before it has to wait for the first. */
#ifndef DT_DEVICE_CUDA_KERNELS_PACKS_CUH
#define DT_DEVICE_CUDA_KERNELS_PACKS_CUH

#include "device/cuda/kernels/elements.cuh"

namespace dt {

template <class T> constexpr int LANES = sizeof(T) == 1 ? 8 : DT_VECTOR_BYTES / (int)sizeof(T);

template <class T, int N = LANES<T>> struct pack {
    static constexpr int WORDS = N * (int)sizeof(T) / 4;
    static constexpr int ALIGNMENT = WORDS < 4 ? 4 * WORDS : DT_VECTOR_BYTES;
    static constexpr int PER_WORD = sizeof(T) < 4 ? 4 / (int)sizeof(T) : 1;
    using unit = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;

    uint32_t words[WORDS];

    DEVICE T operator[](int i) const {
        if constexpr (sizeof(T) < 4) {
            return bits_as<T>((unit)(words[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(T)));
        } else if constexpr (sizeof(T) == 4) {
            return bits_as<T>(words[i]);
        } else {
            return bits_as<T>((uint64_t)words[2 * i + 1] << 32 | words[2 * i]);
        }
    }

    /* Elements must be set in ascending order. */
    DEVICE void set(int i, T value) {
        if constexpr (sizeof(T) < 4) {
            uint32_t bits = (uint32_t)bits_as<unit>(value) << i % PER_WORD * 8 * sizeof(T);
            words[i / PER_WORD] = i % PER_WORD == 0 ? bits : words[i / PER_WORD] | bits;
        } else if constexpr (sizeof(T) == 4) {
            words[i] = bits_as<uint32_t>(value);
        } else {
            uint64_t bits = bits_as<uint64_t>(value);
            words[2 * i] = (uint32_t)bits;
            words[2 * i + 1] = (uint32_t)(bits >> 32);
        }
    }

    template <class M> DEVICE void unpack(M (&values)[N]) const {
        UNROLLED for (int i = 0; i < N; i++) {
            if constexpr (is<T, bfloat16>) { /* one instruction each */
                uint32_t word = words[i / 2];
                values[i] = bits_as<float>(i % 2 ? word & 0xffff0000U : word << 16);
            } else {
                values[i] = convert<M>((*this)[i]);
            }
        }
    }

    template <class M> static DEVICE pack of(const M (&values)[N]) {
        pack result;
        UNROLLED for (int i = 0; i < N; i += is_half<T> ? 2 : 1) {
            if constexpr (is<T, float16>) {
                result.words[i / 2] =
                    bits_as<uint32_t>(__floats2half2_rn((float)values[i], (float)values[i + 1]));
            } else if constexpr (is<T, bfloat16>) {
                result.words[i / 2] = bits_as<uint32_t>(
                    __floats2bfloat162_rn((float)values[i], (float)values[i + 1]));
            } else {
                result.set(i, convert<T>(values[i]));
            }
        }
        return result;
    }

    DEVICE void load_aligned(const char *from) {
        if constexpr (WORDS == 1) {
            words[0] = *(const uint32_t *)from;
        } else if constexpr (WORDS == 2) {
            uint2 vector = *(const uint2 *)from;
            words[0] = vector.x;
            words[1] = vector.y;
        } else {
            UNROLLED for (int i = 0; i < WORDS; i += 4) {
                uint4 vector = *(const uint4 *)(from + 4 * i);
                words[i] = vector.x;
                words[i + 1] = vector.y;
                words[i + 2] = vector.z;
                words[i + 3] = vector.w;
            }
        }
    }

    DEVICE void store_aligned(char *to) const {
        if constexpr (WORDS == 1) {
            *(uint32_t *)to = words[0];
        } else if constexpr (WORDS == 2) {
            *(uint2 *)to = make_uint2(words[0], words[1]);
        } else {
            UNROLLED for (int i = 0; i < WORDS; i += 4) {
                *(uint4 *)(to + 4 * i) =
                    make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
            }
        }
    }

    static DEVICE bool is_vector(const char *address, int64_t step, int count) {
        return count >= N && step == sizeof(T) && (uintptr_t)address % ALIGNMENT == 0;
    }

    /* Reads up to `count` elements that lie `step` bytes apart; the rest become `filler`. */
    DEVICE void load_each(const char *from, int64_t step, int count, T filler) {
        T elements[N];
        UNROLLED for (int i = 0; i < N; i++, from += step) {
            elements[i] = i < count ? *(const T *)from : filler;
        }
        UNROLLED for (int i = 0; i < N; i++) {
            set(i, elements[i]);
        }
    }

    DEVICE void store_each(char *to, int64_t step, int count) const {
        UNROLLED for (int i = 0; i < N; i++, to += step) {
            if (i < count) {
                *(T *)to = (*this)[i];
            }
        }
    }

    /* These take one access if they can, but a thread has the same elements either way. That is why
     * sums do not depend on addresses. */

    DEVICE void load(const char *from, int64_t step, int count) {
        if (is_vector(from, step, count)) {
            load_aligned(from);
        } else {
            load_each(from, step, count, T());
        }
    }

    DEVICE void store(char *to, int64_t step, int count) const {
        if (is_vector(to, step, count)) {
            store_aligned(to);
        } else {
            store_each(to, step, count);
        }
    }
};

/* How many of a pack's N elements exist, when `left` remain. */
template <int N> DEVICE int at_most(int64_t left) {
    return left >= N ? N : left > 0 ? (int)left : 0;
}

} // namespace dt

#endif
