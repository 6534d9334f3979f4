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
    REQUIRE(dt_finalize() == DT_OK);
    return 0;
}
