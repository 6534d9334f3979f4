/* The CPU device's allocator, and the kernels that only move elements: copy, fill and take. */
#include <sys/prctl.h>

#include "cpu_support.h"
#include "device/cpu/cpu.h"

#define MIB ((size_t)1 << 20)

static void blocks_are_aligned_and_reused(void) {
    for (size_t bytes = 1; bytes < 9 * MIB; bytes += bytes / 7 + 1) {
        void *first = NULL;
        void *second = NULL;
        void *again = NULL;
        SUCCEEDS(cpu->allocate(bytes, &first));
        SUCCEEDS(cpu->allocate(bytes, &second));
        uintptr_t low = (uintptr_t)(first < second ? first : second);
        uintptr_t high = (uintptr_t)(first < second ? second : first);
        CHECK(high - low >= bytes, "blocks of %zu bytes overlap", bytes);
        CHECK(low % (bytes >= 2 * MIB ? 2 * MIB : 64) == 0, "%zu bytes are misaligned", bytes);
        SUCCEEDS(cpu->upload((char *)first + bytes - 1, "x", 1));
        size_t before = cpu->cached_bytes();
        cpu->release(first, bytes);
        size_t kept = cpu->cached_bytes() - before;
        CHECK(kept >= bytes && kept <= bytes + bytes / 8 + 63, "%zu bytes took %zu", bytes, kept);
        SUCCEEDS(cpu->allocate(bytes, &again));
        CHECK(again == first && cpu->cached_bytes() == before, "%zu bytes were not reused", bytes);
        cpu->release(again, bytes);
        cpu->release(second, bytes);
    }
}

static void blocks_freed_in_bulk_are_cold(void) {
    void *blocks[40];
    for (int i = 0; i < DT_COUNT(blocks); i++) {
        SUCCEEDS(cpu->allocate(MIB, &blocks[i]));
    }
    for (int i = 0; i < DT_COUNT(blocks); i++) {
        cpu->release(blocks[i], MIB);
    }
    void *block = NULL;
    SUCCEEDS(cpu->allocate(MIB, &block));
    CHECK(dt_cpu_take_cold(block), "a block from a collection is warm");
    CHECK(!dt_cpu_take_cold(block), "a block that has been written is cold");
    cpu->release(block, MIB);
    SUCCEEDS(cpu->allocate(MIB, &block));
    CHECK(!dt_cpu_take_cold(block), "a block that was freed alone is cold");
    cpu->release(block, MIB);
}

static void cache_is_bounded(void) {
    for (size_t bytes = 60 * MIB; bytes < 140 * MIB; bytes += 9 * MIB) {
        void *block = NULL;
        SUCCEEDS(cpu->allocate(bytes, &block));
        cpu->release(block, bytes);
        CHECK(cpu->cached_bytes() >= bytes && cpu->cached_bytes() <= 512 * MIB,
              "the cache holds %zu bytes", cpu->cached_bytes());
    }
    const size_t absurd[] = {(size_t)1 << 46, (size_t)1 << 62, SIZE_MAX};
    for (int i = 0; i < DT_COUNT(absurd); i++) {
        void *block = NULL;
        CHECK(cpu->allocate(absurd[i], &block) == DT_ERROR_MEMORY && !block,
              "%zu bytes were granted", absurd[i]);
        CHECK(cpu->cached_bytes() == 0, "the cache outlived a failure");
    }
}

/* Holds 1 GiB in blocks of one size, and gives what is cached once they are released. */
static size_t take_and_release(size_t bytes) {
    void *blocks[32] = {0};
    size_t count = 1024 * MIB / bytes;
    for (size_t i = 0; i < count; i++) {
        SUCCEEDS(cpu->allocate(bytes, &blocks[i]));
    }
    CHECK(cpu->cached_bytes() <= 512 * MIB, "%zu cached bytes raise the peak", cpu->cached_bytes());
    for (size_t i = 0; i < count; i++) {
        cpu->release(blocks[i], bytes);
    }
    return cpu->cached_bytes();
}

static void cache_grows_for_what_is_taken_again(void) {
    CHECK(take_and_release(32 * MIB) == 512 * MIB, "the cache kept what was used only once");
    CHECK(take_and_release(32 * MIB) == 1024 * MIB, "the cache lost what a loop needs");
    take_and_release(256 * MIB);
}

static int count_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int lines = 0;
    for (int c; maps && (c = getc(maps)) != EOF;) {
        lines += c == '\n';
    }
    CHECK(maps && fclose(maps) == 0, "the mappings cannot be listed");
    return lines;
}

/* A mapping for each block that is left would use up the 65,530 of a process within 2 GiB. */
static void scattered_blocks_share_mappings(void) {
    static void *blocks[32000];
    const size_t bytes = 32 << 10;
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* so that little of them is ever touched */
    for (int i = 0; i < DT_COUNT(blocks); i++) {
        SUCCEEDS(cpu->allocate(bytes, &blocks[i]));
        CHECK((uintptr_t)blocks[i] % 64 == 0, "block %d is misaligned", i);
    }
    for (int i = 0; i < DT_COUNT(blocks); i += 2) {
        cpu->release(blocks[i], bytes);
    }
    CHECK(cpu->allocate(SIZE_MAX, &blocks[0]) == DT_ERROR_MEMORY && cpu->cached_bytes() == 0,
          "the cache outlived a failure");
    CHECK(count_mappings() < 10000, "16,000 blocks take %d mappings", count_mappings());
    for (int i = 1; i < DT_COUNT(blocks); i += 2) {
        cpu->release(blocks[i], bytes);
    }
}

static void check_copy(dt_dtype to, dt_dtype from, shape of, layout out_layout, layout in_layout) {
    dt_array in = filled_array(from, of, in_layout, awkward_value);
    dt_array out = new_array(to, of, out_layout);
    SUCCEEDS(cpu->copy(&out, &in));
    for (int64_t i = 0; i < numel(&out); i++) {
        expect(dt_dtype_name(from), &out, i, get(&in, i), 0);
    }
    dt_scalar value = cast(plain_value(to), to);
    SUCCEEDS(cpu->fill(&out, dt_scalar_pack(value, to)));
    for (int64_t i = 0; i < numel(&out); i++) {
        expect("fill", &out, i, value, 0);
        if (out_layout == SPREAD && i + 1 < numel(&out)) {
            CHECK(((char *)address(&out, i))[dt_dtype_size(to)] == 0x7f, "a gap was written");
        }
    }
    free_arrays();
}

static void every_half_converts(dt_dtype dtype) {
    shape of = {2, {256, 256}};
    dt_array halves = new_array(dtype, of, DENSE);
    dt_array turned = new_array(dtype, of, TRANSPOSED);
    dt_array singles = new_array(DT_FLOAT32, of, DENSE);
    for (int i = 0; i < 65536; i++) {
        ((uint16_t *)halves.data)[i] = (uint16_t)i;
    }
    SUCCEEDS(cpu->copy(&turned, &halves));
    SUCCEEDS(cpu->copy(&singles, &halves));
    for (int i = 0; i < 65536; i++) {
        CHECK(*(uint16_t *)address(&turned, i) == i, "a copy changed the bits %04x", i);
        expect("widening", &singles, i, get(&halves, i), 0);
        /* Halfway to the next value, which must round to even. */
        set(&singles, i, dt_real((get_real(&halves, i) + get_real(&halves, (i + 1) % 65536)) / 2));
    }
    SUCCEEDS(cpu->copy(&halves, &singles));
    for (int i = 0; i < 65536; i++) {
        expect("rounding", &halves, i, get(&singles, i), 0);
    }
    free_arrays();
}

/* Large blocks are written by other code, which has to mind the cache lines' edges. */
static void check_streaming(int64_t offset, int64_t width) {
    shape of = {2, {90, width}};
    void *block = NULL;
    SUCCEEDS(cpu->allocate(32 * MIB, &block));
    dt_array out = {(float *)block + offset, DT_FLOAT32, 2, false, .shape = {90, width},
                    .stride = {width + 1, 1}};
    dt_array terms[3];
    for (int i = 0; i < 3; i++) {
        terms[i] = filled_array(DT_FLOAT32, of, i == 1 ? PADDED : DENSE, plain_value);
    }
    for (int count = 1; count <= 4; count++) {
        bool average = count == 4;
        memset(block, 0, (size_t)(offset + 90 * (width + 1)) * sizeof(float));
        SUCCEEDS(cpu->combine(average ? DT_AVG : DT_SUM, 3, &out, terms, average ? 3 : count));
        for (int64_t i = 0; i < numel(&out); i++) {
            double sum = 0;
            for (int j = 0; j < count && j < 3; j++) {
                sum += get_real(&terms[j], i);
                sum = average ? sum : (float)sum;
            }
            expect("streaming", &out, i, dt_real(average ? sum / 3 : sum), 0);
            CHECK(i % width != 0 || ((float *)address(&out, i))[width] == 0, "a gap was written");
        }
    }
    cpu->release(block, 32 * MIB);
    free_arrays();
}

static void check_take(shape of, int dim, shape ids_shape) {
    dt_piece piece;
    dt_range ranges[2];
    whole_piece(&piece, of);
    if (of.size[dim] == 0 || random_below(2)) {
        scatter_dim(&piece, dim, ranges);
    }
    dt_array table = filled_array(random_below(DT_DTYPE_COUNT), of, any_layout(), plain_value);
    dt_array ids = new_array(DT_UINT8 + random_below(5), ids_shape, any_layout());
    int64_t count = numel(&ids);
    for (int64_t i = 0; i < count; i++) {
        set(&ids, i, dt_integer(random_below((int)dt_min(piece.global[dim], 127))));
    }
    shape result = {0};
    for (int d = 0; d < of.ndim; d++) {
        for (int i = 0; i < (d == dim ? ids_shape.ndim : 1); i++) {
            result.size[result.ndim++] = d == dim ? ids_shape.size[i] : of.size[d];
        }
    }
    dt_array out = new_array(table.dtype, result, DENSE);
    SUCCEEDS(cpu->take(&out, &table, &ids, dim, &piece));
    int64_t inner = dt_product(of.ndim - dim - 1, of.size + dim + 1);
    for (int64_t i = 0; i < numel(&out); i++) {
        int64_t id = get(&ids, i / inner % count).integer;
        dt_scalar value = dt_real(-0.0);
        for (int64_t j = 0; j < dt_min(of.size[dim], id + 1); j++) {
            if (scattered_index(&piece, dim, j) == id) {
                value = get(&table, (i / inner / count * of.size[dim] + j) * inner + i % inner);
            }
        }
        expect("take", &out, i, value, 0);
        CHECK(value.kind != DT_KIND_FLOAT || dt_dtype_kind(out.dtype) < DT_KIND_FLOAT ||
                  !signbit(get(&out, i).real) == !signbit(value.real),
              "take lost a sign");
    }
    if (ids.dtype >= DT_INT16) {
        set(&ids, count - 1, dt_integer(random_below(2) ? -1 : piece.global[dim]));
        CHECK(cpu->take(&out, &table, &ids, dim, &piece) == DT_ERROR_ARGUMENT,
              "an id outside the table was accepted");
    }
    free_arrays();
}

static void test(void) {
    blocks_are_aligned_and_reused();
    blocks_freed_in_bulk_are_cold();
    cache_is_bounded();
    cache_grows_for_what_is_taken_again();
    for (dt_dtype to = 0; to < DT_DTYPE_COUNT; to++) {
        for (dt_dtype from = 0; from < DT_DTYPE_COUNT; from++) {
            check_copy(to, from, (shape){1, {601}}, DENSE, DENSE);
            for (int trial = 0; trial < trials(from == to ? 12 : 2); trial++) {
                check_copy(to, from, random_shape(3000), writable_layout(), any_layout());
            }
        }
        check_copy(to, to, (shape){3, {2, 70, 67}}, DENSE, TRANSPOSED);
    }
    check_copy(DT_FLOAT64, DT_FLOAT32, (shape){3, {3, 130, 141}}, TRANSPOSED, PADDED);
    check_copy(DT_INT64, DT_INT64, (shape){2, {170, 411}}, PADDED, DENSE);
    check_streaming(0, 256);
    check_streaming(3, 1101);
    every_half_converts(DT_FLOAT16);
    every_half_converts(DT_BFLOAT16);
    for (int trial = 0; trial < trials(100); trial++) {
        shape of = random_shape(300);
        if (of.ndim > 0) {
            check_take(of, random_below(of.ndim), random_shape(20));
        }
    }
    check_take((shape){2, {0, 4}}, 0, (shape){1, {3}});
    check_take((shape){3, {3, 5, 2}}, 1, (shape){2, {50, 70}});
}

int main(void) {
    int status = run_everywhere(test);
    scattered_blocks_share_mappings();
    return status || failures > 0;
}
