/* Fuzzes the .npy parser. The input is a whole file. */
#include "base/numbers.h"
#include "fuzz.h"
#include "io/npy_format.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    dt_stored stored;
    size_t start = (size_t)dt_min((int64_t)bytes, DT_NPY_MAX_HEADER);
    if (dt_npy_parse((const char *)data, start, (int64_t)bytes, &stored) == DT_OK) {
        REQUIRE(stored.ndim <= DT_MAX_DIMS && stored.offset > 0);
        int64_t size = dt_product(stored.ndim, stored.shape) * stored.element_bytes;
        REQUIRE(size >= 0 && stored.offset + size <= (int64_t)bytes);
    }
    return 0;
}
