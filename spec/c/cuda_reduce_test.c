/* The CUDA kernels that reduce, locate, scan and sort, against the CPU's. */
#include "cuda_support.h"

#include "device/conventions.h"

static shape reduced(shape of, unsigned dims) {
    for (int d = 0; d < of.ndim; d++) {
        of.size[d] = dims >> d & 1 ? 1 : of.size[d];
    }
    return of;
}

/* Sums of these are exact in any order, so a term that is lost or repeated shows. */
static dt_scalar small_whole_value(dt_dtype dtype) {
    dt_scalar value = plain_value(dtype);
    value.real = floor(value.real * 4) + 0.0;
    value.imag = floor(value.imag * 4) + 0.0;
    return value;
}

/* And so are products of these. */
static dt_scalar unit_value(dt_dtype dtype) {
    int sign = random_below(2) ? 1 : -1;
    return dt_integer(dt_dtype_kind(dtype) == DT_KIND_INTEGER ? sign * (1 + 2 * random_below(2))
                                                              : sign);
}

/* Few distinct values, so that there are ties. Which zero is the largest is left open. */
static dt_scalar tied_value(dt_dtype dtype) {
    dt_scalar value = random_below(40) ? small_whole_value(dtype) : awkward_value(dtype);
    value.real += 0.0;
    return value.kind == DT_KIND_INTEGER && random_below(2) ? dt_integer(value.integer % 3) : value;
}

static void check_reduce(dt_reduction reduction, dt_dtype from, dt_dtype to, shape of,
                         unsigned dims, layout how) {
    bool ordered = reduction == DT_MAX || reduction == DT_MIN;
    bool widened = dt_dtype_kind(from) == DT_KIND_INTEGER && dt_dtype_kind(to) > DT_KIND_INTEGER;
    dt_array in = gpu_array(from, of, how,
                            ordered                              ? plain_value
                            : reduction == DT_PRODUCT || widened ? unit_value
                                                                 : small_whole_value);
    if (ordered && numel(&in) > 0 && dt_dtype_kind(from) == DT_KIND_FLOAT) {
        set(&in, random_below((int)numel(&in)), dt_real(NAN));
    }
    dt_array out = new_array(to, reduced(of, dims), DENSE);
    int64_t divisor = numel(&in) / numel(&out) + random_below(2);
    ON_EACH_SIDE(reduce(reduction, divisor, on(&out), on(&in)));
    agree(dt_reduction_name(reduction), &out, ordered || to == DT_COMPLEX64 ? 1e-300 : 0, 0);
    end_case();
}

static void test_reduce(void) {
    for (int trial = 0; trial < trials(130); trial++) {
        dt_reduction reduction = trial % DT_REDUCTION_COUNT;
        dt_dtype from = trial % DT_DTYPE_COUNT;
        bool whole = dt_dtype_kind(from) <= DT_KIND_INTEGER;
        dt_dtype to = random_below(5) == 0 ? any_dtype()
                      : random_below(2)    ? from
                      : whole              ? DT_INT64
                                           : dt_math_dtype(from);
        bool overflows = reduction == DT_PRODUCT && whole && dt_dtype_kind(to) > DT_KIND_INTEGER;
        if (dt_check_reduction(reduction, to) != DT_OK || overflows ||
            (reduction == DT_AVG && dt_dtype_kind(to) < DT_KIND_FLOAT)) {
            continue;
        }
        shape of = gpu_shape(0, 4000);
        unsigned dims = (unsigned)random_below(16);
        if (of.ndim > 0 && trial % 13 == 0) {
            of.size[0] = 0;
            dims |= 1;
        }
        check_reduce(reduction, from, to, of, dims, usual_layout());
    }
}

/* Segments of rows and of columns, several loops of terms, and more rows than a small grid has. */
static void test_long_reductions(void) {
    check_reduce(DT_SUM, DT_FLOAT32, DT_FLOAT32, (shape){1, {100003}}, 1, DENSE);
    check_reduce(DT_MAX, DT_BFLOAT16, DT_BFLOAT16, (shape){2, {3, 40001}}, 2, DENSE);
    check_reduce(DT_AVG, DT_FLOAT16, DT_FLOAT16, (shape){2, {2, 36000}}, 2, DENSE);
    check_reduce(DT_AVG, DT_FLOAT32, DT_FLOAT32, (shape){2, {1500, 40}}, 1, DENSE);
    check_reduce(DT_SUM, DT_BOOL, DT_INT64, (shape){2, {20000, 3}}, 1, DENSE);
    check_reduce(DT_SUM, DT_BFLOAT16, DT_FLOAT32, (shape){4, {700, 3, 5, 6}}, 13, PADDED);
    check_reduce(DT_MIN, DT_FLOAT64, DT_FLOAT64, (shape){2, {26000, 2}}, 2, DENSE);
    check_reduce(DT_SUM, DT_INT64, DT_INT64, (shape){2, {2, 51000}}, 1, DENSE);
    check_reduce(DT_SUM, DT_INT32, DT_INT32, (shape){8, {2, 3, 2, 2, 3, 2, 2, 5}}, 255, PADDED);
}

/* Terms that round: the order of the sum must not depend on the address. */
static void test_rounded_sums(void) {
    for (int trial = 0; trial < trials(10); trial++) {
        shape of = gpu_shape(1, 20000);
        dt_array in = input(PICK(float_dtypes), of, plain_value);
        dt_array out =
            new_array(dt_math_dtype(in.dtype), reduced(of, 1U << random_below(of.ndim)), DENSE);
        ON_EACH_SIDE(reduce(DT_SUM, 1, on(&out), on(&in)));
        agree("sum", &out, 2 * math_epsilon(in.dtype) * (double)(numel(&in) / numel(&out)), 0);
        end_case();
    }
}

static void test_locate(void) {
    for (int trial = 0; trial < trials(40); trial++) {
        shape of = gpu_shape(0, 5000);
        unsigned dims = (unsigned)random_below(1 << of.ndim);
        if (dims & 1 && trial % 9 == 0) {
            of.size[0] = 0;
        }
        dt_piece piece;
        whole_piece(&piece, of);
        for (int d = 0; d < of.ndim; d++) {
            cut_dim(&piece, d);
        }
        dt_array in = input(any_dtype(), of, tied_value);
        dt_array target = input(in.dtype, reduced(of, dims), tied_value);
        dt_array out = new_array(DT_INT64, reduced(of, dims), DENSE);
        if (trial % 3 == 0 && numel(&in) > 0) {
            set(&target, 0, dt_real(NAN));
            set(&in, numel(&out) == 1 ? numel(&in) - 1 : 0, dt_real(NAN));
        }
        ON_EACH_SIDE(locate(on(&out), on(&in), on(&target), dims, &piece));
        agree("locate", &out, 0, 0);
        end_case();
    }
}

static void check_scan(dt_dtype from, shape of, int dim, bool reverse) {
    bool whole = dt_dtype_kind(from) <= DT_KIND_INTEGER;
    dt_array in = input(from, of, small_whole_value);
    dt_array out = new_array(whole             ? DT_INT64
                             : random_below(3) ? from
                                               : PICK(float_dtypes),
                             of, DENSE);
    if (!whole && numel(&in) < 5000) {
        set(&in, random_below((int)numel(&in)), dt_real(INFINITY));
    }
    ON_EACH_SIDE(scan(on(&out), on(&in), dim, reverse));
    agree("scan", &out, 0, 0);
    end_case();
}

static void test_scan(void) {
    for (int trial = 0; trial < trials(25); trial++) {
        shape of = gpu_shape(1, 4000);
        check_scan(any_real_dtype(), of, random_below(of.ndim), trial % 2);
    }
    check_scan(DT_FLOAT32, (shape){2, {2, 25001}}, 1, false);
    check_scan(DT_INT32, (shape){2, {17000, 2}}, 0, true);
}

static dt_scalar sorted_value(dt_dtype dtype) {
    return random_below(2) ? tied_value(dtype) : awkward_value(dtype);
}

static void check_sort(dt_dtype dtype, shape of, int dim, int64_t wanted, bool descending) {
    dt_array in = input(dtype, of, sorted_value);
    of.size[dim] = wanted;
    dt_array out = new_array(DT_INT64, of, DENSE);
    ON_EACH_SIDE(sort(on(&out), on(&in), dim, descending));
    agree("sort", &out, 0, 0);
    end_case();
}

static void test_sort(void) {
    for (int trial = 0; trial < trials(20); trial++) {
        shape of = gpu_shape(1, 2500);
        int dim = random_below(of.ndim);
        int64_t wanted = trial % 3 ? of.size[dim] : 1 + random_below((int)of.size[dim]);
        check_sort(any_real_dtype(), of, dim, wanted, trial % 2);
    }
    check_sort(DT_INT64, (shape){2, {2, 2049}}, 1, 2049, false);
    check_sort(DT_FLOAT32, (shape){1, {10300}}, 0, 10300, true);
    check_sort(DT_BFLOAT16, (shape){2, {6200, 2}}, 0, 50, true);
    check_sort(DT_FLOAT64, (shape){1, {8300}}, 0, 3000, false);
}

static void test(void) {
    test_reduce();
    test_long_reductions();
    test_rounded_sums();
    test_locate();
    test_scan();
    test_sort();
}

int main(void) {
    return run_on_gpu(test);
}
