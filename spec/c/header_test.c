/* The library through its public header alone, with no Lua. */
#include <stdio.h>
#include <string.h>

#include "dtlua.h"

#define REQUIRE(condition)                                                       \
    do {                                                                         \
        if (!(condition)) {                                                      \
            printf("line %d: %s (%s)\n", __LINE__, #condition, dt_last_error()); \
            return 1;                                                            \
        }                                                                        \
    } while (0)

static void count_release(void *count) {
    ++*(int *)count;
}

static int share_memory(void) {
    int32_t values[] = {1, 2, 3, 4, 5, 6};
    int releases = 0;
    dt_external memory = {.data = values,
                          .dtype = DT_INT32,
                          .ndim = 2,
                          .shape = (int64_t[]){3, 2},
                          .stride = (int64_t[]){-1, 3},
                          .release = count_release,
                          .owner = &releases};
    dt_handle x;
    dt_handle again;
    struct DLManagedTensorVersioned *versioned;
    struct DLManagedTensor *legacy;
    REQUIRE(dt_from_pointer(&memory, &x) == DT_ERROR_ARGUMENT);
    memory.stride = (int64_t[]){1, 3};
    REQUIRE(dt_from_pointer(&memory, &x) == DT_OK);
    REQUIRE(dt_to_dlpack(x, &versioned) == DT_OK && dt_free(x) == DT_OK);
    REQUIRE(dt_from_dlpack(versioned, &x) == DT_OK);
    REQUIRE(dt_to_dlpack_legacy(x, &legacy) == DT_OK && dt_free(x) == DT_OK);
    REQUIRE(dt_from_dlpack_legacy(legacy, &again) == DT_OK);

    void *data;
    int64_t stride[2];
    int32_t copy[6];
    REQUIRE(dt_to_pointer(again, &data, stride) == DT_OK);
    REQUIRE(data == values && stride[0] == 1 && stride[1] == 3);
    values[3] = 40;
    REQUIRE(dt_mark_written(again) == DT_OK && dt_to_host(again, copy, sizeof copy) == DT_OK);
    REQUIRE(memcmp(copy, (int32_t[]){1, 40, 2, 5, 3, 6}, sizeof copy) == 0);
    REQUIRE(releases == 0 && dt_free(again) == DT_OK && releases == 1);
    return 0;
}

int main(void) {
    const float values[] = {1, 2, 3, 4};
    const dt_placement rows = {.kind = DT_SHARD, .dim = 0};
    const dt_mesh *mesh;
    dt_handle plain;
    dt_handle x;
    dt_handle square;
    dt_handle whole;
    REQUIRE(dt_init() == DT_OK);
    REQUIRE(dt_mesh_create(1, (int32_t[]){-1}, NULL, NULL, NULL, &mesh) == DT_OK);
    REQUIRE(dt_from_host(values, DT_FLOAT32, 2, (int64_t[]){2, 2}, NULL, &plain) == DT_OK);
    REQUIRE(dt_distribute(plain, mesh, &rows, 0, &x) == DT_OK);
    REQUIRE(dt_apply("matmul", (dt_handle[]){x, x}, 2, &square) == DT_OK);
    REQUIRE(dt_redistribute(square, mesh, NULL, &whole) == DT_OK);

    float result[4];
    dt_info info;
    REQUIRE(dt_to_host(whole, result, sizeof result) == DT_OK);
    REQUIRE(result[0] == 7 && result[1] == 10 && result[2] == 15 && result[3] == 22);
    REQUIRE(dt_get_info(whole, &info) == DT_OK);
    REQUIRE(info.mesh == mesh && info.ndim == 2 && info.placements[0].kind == DT_REPLICATE);

    REQUIRE(dt_to_host(whole, result, 3) == DT_ERROR_ARGUMENT);
    REQUIRE(dt_apply("reshape", &x, 1, &square) == DT_ERROR_ARGUMENT);
    REQUIRE(dt_apply("add", &x, 1, &square) == DT_ERROR_ARGUMENT);
    REQUIRE(dt_free(x) == DT_OK);
    REQUIRE(dt_free(x) == DT_ERROR_HANDLE && strstr(dt_last_error(), "freed"));
    REQUIRE(dt_get_info(0, &info) == DT_ERROR_HANDLE);
    REQUIRE(share_memory() == 0);
    REQUIRE(dt_finalize() == DT_OK);
    return 0;
}
