/* dt_apply_with: each kind of argument, several results, writing in place, and bad calls. */
#include <stdio.h>
#include <string.h>

#include "dtlua.h"

static int failures;

#define CHECK(condition)                                                         \
    do {                                                                         \
        if (!(condition)) {                                                      \
            printf("line %d: %s (%s)\n", __LINE__, #condition, dt_last_error()); \
            failures++;                                                          \
        }                                                                        \
    } while (0)

#define COUNT(type, ...) (int32_t)(sizeof((type[]){__VA_ARGS__}) / sizeof(type))
#define APPLY(op, results, result_count, ...)                                           \
    dt_apply_with(op, (dt_value[]){__VA_ARGS__}, COUNT(dt_value, __VA_ARGS__), results, \
                  result_count)

#define TENSOR(label, value) ((dt_value){label, DT_VALUE_TENSOR, .tensor = (value)})
#define INTEGER(label, value) ((dt_value){label, DT_VALUE_INTEGER, .integer = (value)})
#define REAL(label, value) ((dt_value){label, DT_VALUE_REAL, .real = (value)})
#define BOOLEAN(label, value) ((dt_value){label, DT_VALUE_BOOLEAN, .integer = (value)})
#define TEXT(label, value) ((dt_value){label, DT_VALUE_TEXT, .text = (value)})
#define INTEGERS(label, ...)                                           \
    ((dt_value){label, DT_VALUE_INTEGERS, COUNT(int64_t, __VA_ARGS__), \
                .integers = (int64_t[]){__VA_ARGS__}})

static int holds(dt_handle tensor, const void *expected, size_t bytes) {
    char found[256];
    return dt_to_host(tensor, found, bytes) == DT_OK && memcmp(found, expected, bytes) == 0;
}

#define HOLDS(tensor, type, ...) holds(tensor, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

static int refuses(dt_status status, const char *words) {
    return status == DT_ERROR_ARGUMENT && strstr(dt_last_error(), words);
}

static dt_handle matrix(void) {
    dt_handle x = 0;
    CHECK(dt_from_host((float[]){3, 1, 2, 4, 6, 5}, DT_FLOAT32, 2, (int64_t[]){2, 3}, NULL, &x) ==
          DT_OK);
    return x;
}

static void test_arguments(void) {
    dt_handle x = matrix();
    dt_handle y = 0;
    CHECK(APPLY("sum", &y, 1, TENSOR(NULL, x)) == DT_OK && HOLDS(y, float, 21));
    CHECK(APPLY("sum", &y, 1, TENSOR(NULL, x), INTEGER(NULL, 1)) == DT_OK &&
          HOLDS(y, float, 6, 15));
    CHECK(APPLY("var", &y, 1, INTEGER("correction", 1), TENSOR("x", x), INTEGERS(NULL, -1)) ==
              DT_OK &&
          HOLDS(y, float, 1, 1));
    CHECK(APPLY("sub", &y, 1, REAL(NULL, 0.5), TENSOR(NULL, x)) == DT_OK &&
          HOLDS(y, float, -2.5F, -0.5F, -1.5F, -3.5F, -5.5F, -4.5F));
    CHECK(APPLY("to", &y, 1, TENSOR(NULL, x), INTEGER(NULL, DT_INT8)) == DT_OK &&
          HOLDS(y, int8_t, 3, 1, 2, 4, 6, 5));
    CHECK(APPLY("mse_loss", &y, 1, TENSOR(NULL, x), TENSOR(NULL, x), TEXT("reduction", "none")) ==
              DT_OK &&
          HOLDS(y, float, 0, 0, 0, 0, 0, 0));
    dt_value both = {.kind = DT_VALUE_TENSORS, .count = 2, .tensors = (dt_handle[]){x, y}};
    CHECK(APPLY("cat", &y, 1, both, INTEGER("dim", 1)) == DT_OK &&
          HOLDS(y, float, 3, 1, 2, 0, 0, 0, 4, 6, 5, 0, 0, 0));
}

static void test_results(void) {
    dt_handle x = matrix();
    dt_handle y[2] = {0};
    CHECK(APPLY("topk", y, 2, TENSOR(NULL, x), INTEGER("k", 2), BOOLEAN("largest", 0)) == DT_OK);
    CHECK(HOLDS(y[0], float, 1, 2, 4, 5) && HOLDS(y[1], int64_t, 1, 2, 0, 2));

    CHECK(APPLY("clamp_", NULL, 0, TENSOR(NULL, x), INTEGER("max", 4)) == DT_OK);
    CHECK(APPLY("index", y, 1, TENSOR(NULL, x), INTEGERS(NULL, 1, 2, 1)) == DT_OK);
    CHECK(APPLY("assign_", NULL, 0, TENSOR(NULL, x), REAL(NULL, 9),
                INTEGERS(NULL, 1, 0, 0, 0, 1, 1)) == DT_OK);
    CHECK(HOLDS(x, float, 3, 1, 2, 9, 4, 4) && HOLDS(y[0], float, 9, 4, 4));
}

static void test_tensor_attribute(void) {
    dt_handle heads = 0;
    dt_handle length = 0;
    dt_handle y = 0;
    CHECK(APPLY("reshape", &heads, 1, TENSOR(NULL, matrix()), INTEGERS(NULL, 1, 1, 2, 3)) == DT_OK);
    CHECK(dt_from_host(&(int32_t){1}, DT_INT32, 0, NULL, NULL, &length) == DT_OK);
    CHECK(APPLY("attention", &y, 1, TENSOR(NULL, heads), TENSOR(NULL, heads), TENSOR(NULL, heads),
                TENSOR("length", length)) == DT_OK);
    CHECK(HOLDS(y, float, 3, 1, 2, 3, 1, 2));
}

static void test_bad_names(void) {
    dt_value x = TENSOR(NULL, matrix());
    dt_handle y[2];
    CHECK(refuses(APPLY("summ", y, 1, x), "no op \"summ\""));
    CHECK(refuses(APPLY("sum_", NULL, 0, x), "no op \"sum_\""));
    CHECK(refuses(APPLY("whole_softmax", y, 1, x), "no op"));
    CHECK(refuses(APPLY("", y, 1, x), "no op"));
    CHECK(refuses(APPLY(NULL, y, 1, x), "NULL"));
    CHECK(refuses(APPLY("sum", y, 1, x, INTEGER("axis", 0)), "argument 2, axis"));
    CHECK(refuses(APPLY("sum", y, 1, x, INTEGER(NULL, 0), INTEGER("dim", 1)), "argument 3, dim"));
    CHECK(refuses(APPLY("exp", y, 1, x, x), "argument 2"));
    CHECK(refuses(APPLY("rope", y, 1, x, BOOLEAN("inverse", 1)), "inverse"));
    CHECK(refuses(APPLY("softmax", y, 1, INTEGER("dim", 0)), "needs its argument x"));
    CHECK(refuses(APPLY("sort", y, 1, x), "has 2 results, not 1"));
    CHECK(refuses(APPLY("exp", NULL, 1, x), "has 1 result, not 0"));
    CHECK(refuses(dt_apply_with("exp", NULL, 1, y, 1), "from NULL"));
    CHECK(refuses(dt_apply_with("exp", &x, -1, y, 1), "-1 arguments"));
}

static void test_bad_values(void) {
    dt_value x = TENSOR(NULL, matrix());
    dt_handle y;
    const char *kind = "cannot take a value of that kind or size";
    CHECK(refuses(APPLY("softmax", &y, 1, x, REAL(NULL, 1)), kind));
    CHECK(refuses(APPLY("softmax", &y, 1, x, x), kind));
    CHECK(refuses(APPLY("softmax", &y, 1, x, (dt_value){.kind = 99}), kind));
    CHECK(refuses(APPLY("to", &y, 1, x, INTEGER(NULL, -1)), kind));
    CHECK(refuses(APPLY("gelu", &y, 1, x, TEXT("approximate", "tan")), kind));
    CHECK(refuses(APPLY("gelu", &y, 1, x, TEXT("approximate", NULL)), kind));
    CHECK(refuses(APPLY("reshape", &y, 1, x, INTEGERS(NULL, 6, 1, 1, 1, 1, 1, 1, 1, 1)), kind));
    CHECK(refuses(APPLY("cat", &y, 1, (dt_value){.kind = DT_VALUE_TENSORS, .count = 2}), kind));
    CHECK(refuses(APPLY("cat", &y, 1, (dt_value){.kind = DT_VALUE_TENSORS}), "1 tensor or more"));
    CHECK(refuses(APPLY("softmax", &y, 1, x, INTEGER(NULL, 2)), "dim 2"));
    CHECK(refuses(APPLY("add_", NULL, 0, REAL(NULL, 1), x), "a tensor to write to"));
    CHECK(refuses(APPLY("dropout", &y, 1, x, REAL(NULL, 2)), "2"));
    CHECK(APPLY("index", &y, 1, x, INTEGERS(NULL, 0, 1)) == DT_ERROR_ARGUMENT);
    CHECK(APPLY("index", &y, 1, x, INTEGERS(NULL, 0, 2, -1)) == DT_ERROR_ARGUMENT);
    CHECK(APPLY("assign_", NULL, 0, x, REAL(NULL, 0), INTEGERS(NULL, 0, 2, -1)) ==
          DT_ERROR_ARGUMENT);
    CHECK(APPLY("exp", &y, 1, TENSOR(NULL, 0)) == DT_ERROR_HANDLE);
}

int main(void) {
    CHECK(dt_init() == DT_OK);
    test_arguments();
    test_results();
    test_tensor_attribute();
    test_bad_names();
    test_bad_values();
    CHECK(dt_finalize() == DT_OK);
    return failures > 0;
}
