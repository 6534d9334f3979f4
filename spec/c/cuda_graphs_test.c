/* Graphs on the CUDA device: replays, their scratch memory, their faults, and failed recordings. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/devices.h"
#include "device/graphs.h"
#include "layout/spec.h"

#define REQUIRE(condition)                                                                    \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            printf("line %d: %s\n  last error: %s\n", __LINE__, #condition, dt_last_error()); \
            exit(1);                                                                          \
        }                                                                                     \
    } while (0)

enum {
    LENGTH = 100,
    BYTES = LENGTH * sizeof(int64_t)
};

static const dt_device *cuda;

static dt_status fill(const dt_array *array, int64_t value) {
    return cuda->fill(array, (dt_element){.aligned = value});
}

static dt_array vector(int64_t value) {
    dt_array array = {.dtype = DT_INT64, .ndim = 1, .shape = {LENGTH}, .stride = {1}};
    REQUIRE(cuda->allocate(BYTES, &array.data) == DT_OK && fill(&array, value) == DT_OK);
    return array;
}

static dt_status add(const dt_array *out, const dt_array *a, const dt_array *b) {
    return cuda->map(DT_FORMULA_add, DT_INT64, out, (dt_array[]){*a, *b});
}

static bool holds(const dt_array *array, int64_t value) {
    int64_t host[LENGTH];
    REQUIRE(cuda->download(host, array->data, BYTES) == DT_OK);
    return host[0] == value && memcmp(host, host + 1, BYTES - sizeof *host) == 0;
}

/* x += 2 * step, through scratch that is taken and released as a kernel entry does it. */
static dt_status advance(const dt_array *x, const dt_array *step, void **scratch_used) {
    dt_array twice = *x;
    DT_TRY(cuda->allocate(BYTES, &twice.data));
    *scratch_used = twice.data;
    dt_status status = add(&twice, step, step);
    status = status == DT_OK ? add(x, x, &twice) : status;
    cuda->release(twice.data, BYTES);
    return status;
}

static void check_replays(void) {
    dt_array x = vector(1);
    dt_array step = vector(10);
    void *first;
    void *second;
    REQUIRE(advance(&x, &step, &first) == DT_OK);
    REQUIRE(cuda->graphs->begin() == DT_OK);
    REQUIRE(advance(&x, &step, &first) == DT_OK);
    dt_graph *graph = cuda->graphs->end(advance(&x, &step, &second));
    REQUIRE(graph && first == second && holds(&x, 21));

    dt_array bystander = vector(7); /* would get the scratch, if the graph did not keep it */
    REQUIRE(cuda->graphs->launch(graph) == DT_OK);
    REQUIRE(fill(&step, 100) == DT_OK && cuda->graphs->launch(graph) == DT_OK);
    size_t cached = cuda->cached_bytes();
    cuda->graphs->destroy(graph);
    REQUIRE(cuda->cached_bytes() >= cached + BYTES);
    dt_array heir = vector(8);
    REQUIRE(holds(&x, 461) && holds(&bystander, 7) && holds(&heir, 8));
}

static void check_faults(void) {
    const dt_spec *spec;
    REQUIRE(dt_spec_create(NULL, NULL, DT_DEVICE_CUDA, DT_INT64, 1, (int64_t[]){LENGTH}, &spec) ==
            DT_OK);
    const dt_piece *piece = &dt_facts(spec)->local;
    dt_array table = vector(5);
    dt_array ids = vector(3);
    dt_array out = vector(0);
    REQUIRE(cuda->take(&out, &table, &ids, 0, piece) == DT_OK && cuda->graphs->begin() == DT_OK);
    dt_graph *graph = cuda->graphs->end(cuda->take(&out, &table, &ids, 0, piece));
    REQUIRE(graph && holds(&out, 5));
    REQUIRE(fill(&ids, 123) == DT_OK && cuda->graphs->launch(graph) == DT_OK);
    REQUIRE(cuda->synchronize() == DT_ERROR_ARGUMENT && strstr(dt_last_error(), "index 123"));
    cuda->graphs->destroy(graph);
}

static void check_failed_recordings(void) {
    dt_array x = vector(1);
    int64_t zeros[LENGTH] = {0};
    void *block;
    REQUIRE(cuda->graphs->begin() == DT_OK && add(&x, &x, &x) == DT_OK);
    REQUIRE(!cuda->graphs->end(cuda->upload(x.data, zeros, BYTES)));
    REQUIRE(cuda->graphs->begin() == DT_OK && add(&x, &x, &x) == DT_OK);
    REQUIRE(!cuda->graphs->end(cuda->allocate((size_t)1 << 44, &block)));
    REQUIRE(add(&x, &x, &x) == DT_OK && holds(&x, 2));
}

int main(void) {
    dt_device_kind kind;
    REQUIRE(dt_init() == DT_OK && dt_device_find("cuda", &kind) == DT_OK);
    cuda = dt_device_of(kind);
    check_replays();
    check_faults();
    check_failed_recordings();
    return 0;
}
