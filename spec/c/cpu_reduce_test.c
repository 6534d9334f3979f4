/* The CPU device's combine, reduce and locate, against one term after another in wide types. */
#include <complex.h>

#include "cpu_support.h"

typedef struct total {
    int64_t terms;
    __int128 integer;
    long double complex number;
    double magnitude; /* of the terms of a sum */
} total;

static void add_term(total *so_far, dt_reduction reduction, dt_scalar term, dt_dtype dtype) {
    term = cast(term, dt_math_dtype(dtype));
    long double complex number = term.imag == 0 ? term.real : term.real + I * term.imag;
    so_far->magnitude += fabs(term.real) + fabs(term.imag);
    if (so_far->terms++ == 0) {
        so_far->integer = term.integer;
        so_far->number = number;
    } else if (reduction == DT_SUM || reduction == DT_AVG) {
        so_far->integer += term.integer;
        so_far->number += number;
    } else if (reduction == DT_PRODUCT) {
        so_far->integer = (int64_t)(so_far->integer * term.integer);
        so_far->number *= number;
    } else {
        int sign = reduction == DT_MAX ? 1 : -1;
        if (sign * (term.integer - so_far->integer) > 0) {
            so_far->integer = term.integer;
        }
        if (isnan(term.real) || sign * term.real > sign * creall(so_far->number)) {
            so_far->number = number;
        }
    }
}

static void expect_total(const dt_array *out, int64_t index, const total *sum,
                         dt_reduction reduction, int64_t divisor) {
    const char *name = dt_reduction_name(reduction);
    divisor = reduction == DT_AVG ? divisor : 1;
    if (dt_dtype_kind(out->dtype) <= DT_KIND_INTEGER) {
        expect(name, out, index, dt_integer((int64_t)(sum->integer / divisor)), 0);
        return;
    }
    dt_scalar value = {DT_KIND_COMPLEX, 0, (double)(creall(sum->number) / divisor),
                       (double)(cimagl(sum->number) / divisor)};
    double error = reduction == DT_PRODUCT ? (double)sum->terms * hypot(value.real, value.imag)
                                           : 2 * sum->magnitude / (double)divisor;
    bool exact = reduction == DT_MAX || reduction == DT_MIN;
    expect(name, out, index, value, exact ? 0 : error * epsilon_of(dt_math_dtype(out->dtype)));
}

/* Keeps long products in range. */
static dt_scalar factor_value(dt_dtype dtype) {
    dt_scalar value = plain_value(dtype);
    if (value.kind <= DT_KIND_INTEGER) {
        return dt_integer(dtype == DT_BOOL ? random_below(20) : value.integer | 1);
    }
    value.real = copysign(1, value.real) + value.real / 64;
    value.imag /= 64;
    return value;
}

static dt_array terms_for(dt_reduction reduction, dt_dtype dtype, shape of, layout how) {
    if (reduction == DT_MAX || reduction == DT_MIN) {
        return filled_array(dtype, of, how, random_below(3) ? plain_value : awkward_value);
    }
    return filled_array(dtype, of, how, reduction == DT_PRODUCT ? factor_value : plain_value);
}

static void check_combine(dt_reduction reduction, dt_dtype dtype, shape of, int count) {
    dt_array inputs[5];
    bool dense = random_below(3) == 0;
    for (int i = 0; i < count; i++) {
        inputs[i] = terms_for(reduction, dtype, of, dense ? DENSE : any_layout());
    }
    dt_array out = new_array(dtype, of, dense ? DENSE : writable_layout());
    int64_t divisor = count + random_below(2);
    SUCCEEDS(cpu->combine(reduction, divisor, &out, inputs, count));
    for (int64_t index = 0; index < numel(&out); index++) {
        total sum = {0};
        for (int i = 0; i < count; i++) {
            add_term(&sum, reduction, get(&inputs[i], index), dtype);
        }
        expect_total(&out, index, &sum, reduction, divisor);
    }
    free_arrays();
}

static void average_of_equals_is_exact(dt_dtype dtype, dt_scalar value) {
    dt_array term = new_array(dtype, (shape){1, {19}}, DENSE);
    dt_array out = new_array(dtype, (shape){1, {19}}, DENSE);
    SUCCEEDS(cpu->fill(&term, dt_scalar_pack(value, dtype)));
    dt_array inputs[] = {term, term, term, term};
    for (int count = 2; count <= 4; count += dtype == DT_FLOAT64 ? 2 : 1) {
        SUCCEEDS(cpu->combine(DT_AVG, count, &out, inputs, count));
        expect("average of equals", &out, 0, value, 0);
        expect("average of equals", &out, 18, value, 0);
    }
    free_arrays();
}

static shape without(shape of, unsigned dims) {
    for (int d = 0; d < of.ndim; d++) {
        of.size[d] = dims >> d & 1 ? 1 : of.size[d];
    }
    return of;
}

/* The index of the result that an element belongs to, and its global index among the terms. */
static int64_t split_index(const dt_piece *piece, unsigned dims, int64_t index, int64_t *term) {
    int64_t result = 0;
    int64_t result_step = 1;
    int64_t term_step = 1;
    *term = 0;
    for (int d = piece->ndim - 1; d >= 0; d--) {
        int64_t i = index % piece->shape[d];
        index /= piece->shape[d];
        if (dims >> d & 1) {
            *term += scattered_index(piece, d, i) * term_step;
            term_step *= piece->global[d];
        } else {
            result += i * result_step;
            result_step *= piece->shape[d];
        }
    }
    return result;
}

static void check_reduce(dt_reduction reduction, dt_dtype to, dt_dtype from, shape of,
                         unsigned dims, layout how) {
    dt_piece piece;
    whole_piece(&piece, of);
    dt_array in = terms_for(reduction, from, of, how);
    dt_array out = new_array(to, without(of, dims), DENSE);
    total *sums = calloc((size_t)numel(&out), sizeof *sums);
    SUCCEEDS(cpu->reduce(reduction, 7, &out, &in));
    for (int64_t i = 0; i < piece.numel; i++) {
        int64_t term = 0;
        add_term(&sums[split_index(&piece, dims, i, &term)], reduction, get(&in, i), to);
    }
    for (int64_t i = 0; i < numel(&out); i++) {
        expect_total(&out, i, &sums[i], reduction, 7);
    }
    record(&out);
    free(sums);
    free_arrays();
}

static void expect_of_nothing(dt_reduction reduction, dt_dtype dtype, double value) {
    dt_array in = new_array(dtype, (shape){2, {0, 3}}, DENSE);
    dt_array out = new_array(dtype, (shape){2, {1, 3}}, DENSE);
    SUCCEEDS(cpu->reduce(reduction, 0, &out, &in));
    expect("nothing", &out, 2, dt_real(value), 0);
    CHECK(value != 0 || !signbit(get_real(&out, 2)), "nothing gave -0");
    free_arrays();
}

/* Added one at a time, these would stop growing near 2^21. */
static void long_sums_stay_accurate(int64_t columns) {
    float tenth = 0.1F;
    int64_t rows = 30000000 / columns;
    float row[8] = {tenth, tenth, tenth, tenth, tenth, tenth, tenth, tenth};
    dt_array in = {row, DT_FLOAT32, 2, false, .shape = {rows, columns}, .stride = {0, 1}};
    dt_array out = new_array(DT_FLOAT32, (shape){2, {1, columns}}, DENSE);
    SUCCEEDS(cpu->reduce(DT_SUM, 1, &out, &in));
    expect("long sum", &out, 0, dt_real((double)rows * tenth), 1e-6 * (double)rows * tenth);
    free_arrays();
}

/* Equal terms tend to round the same way. A pairwise sum is within half an epsilon per level. */
static void sums_of_equals_stay_accurate(dt_dtype dtype) {
    for (int64_t count = 1; count <= 1100; count++) {
        dt_array in = new_array(dtype, (shape){1, {count}}, DENSE);
        dt_array out = new_array(dtype, (shape){1, {1}}, DENSE);
        dt_scalar term = cast(dt_real(1.5 + random_real() / 2), dtype);
        double sum = (double)count * term.real;
        SUCCEEDS(cpu->fill(&in, dt_scalar_pack(term, dtype)));
        SUCCEEDS(cpu->reduce(DT_SUM, 1, &out, &in));
        expect("equal terms", &out, 0, dt_real(sum),
               log2((double)count) / 2 * epsilon_of(dtype) * sum);
        free_arrays();
    }
}

static void check_locate(dt_dtype dtype, shape of, unsigned dims) {
    dt_piece piece;
    dt_range ranges[DT_MAX_DIMS][2];
    whole_piece(&piece, of);
    for (int d = 0; d < of.ndim; d++) {
        if (random_below(2)) {
            scatter_dim(&piece, d, ranges[d]);
        }
    }
    dt_array in = filled_array(dtype, of, any_layout(), awkward_value);
    dt_array target = filled_array(dtype, without(of, dims), any_layout(), awkward_value);
    dt_array out = new_array(DT_INT64, without(of, dims), DENSE);
    dt_array firsts = new_array(DT_INT64, without(of, dims), DENSE);
    for (int64_t i = 0; i < numel(&out); i++) {
        set(&firsts, i, dt_integer(INT64_MAX));
    }
    int64_t term = 0;
    for (int64_t i = 0; i < dt_min(numel(&out), piece.numel); i++) {
        int64_t chosen = random_below((int)piece.numel);
        set(&target, split_index(&piece, dims, chosen, &term), get(&in, chosen));
    }
    for (int64_t i = piece.numel - 1; i >= 0; i--) {
        int64_t result = split_index(&piece, dims, i, &term);
        dt_scalar a = get(&in, i);
        dt_scalar b = get(&target, result);
        if (a.integer == b.integer && near(a.real, b.real, 0) && a.imag == b.imag) {
            set(&firsts, result, dt_integer(term));
        }
    }
    SUCCEEDS(cpu->locate(&out, &in, &target, dims, &piece));
    for (int64_t i = 0; i < numel(&out); i++) {
        expect("locate", &out, i, get(&firsts, i), 0);
    }
    free_arrays();
}

static void sweep(dt_reduction reduction, dt_dtype dtype) {
    if (dtype == DT_COMPLEX64 && (reduction == DT_MAX || reduction == DT_MIN)) {
        return;
    }
    for (int trial = 0; trial < trials(5); trial++) {
        check_combine(reduction, dtype, random_shape(1200), 1 + trial % 5);
        check_locate(dtype, random_shape(2000), (unsigned)random_below(16));
        if (reduction == DT_AVG && dt_dtype_kind(dtype) < DT_KIND_FLOAT) {
            continue;
        }
        dt_dtype from = trial % 2 && reduction != DT_PRODUCT ? random_below(DT_FLOAT16) : dtype;
        check_reduce(reduction, dtype, from, random_shape(6000), (unsigned)random_below(16),
                     any_layout());
    }
}

/* Each length takes its own way through a fold's lanes, of which there are up to 128. */
static void short_rows(dt_dtype dtype) {
    static const dt_reduction reductions[] = {DT_SUM, DT_PRODUCT, DT_MAX, DT_MIN};
    for (int i = 0; i < (dtype == DT_COMPLEX64 ? 2 : DT_COUNT(reductions)); i++) {
        for (int64_t length = 1; length <= 256; length++) {
            check_reduce(reductions[i], dtype, dtype, (shape){1, {length}}, 1, DENSE);
        }
    }
}

/* With and without a rest, and in several leaves. */
static void long_rows(void) {
    static const int64_t lengths[] = {4096, 4097, 9000, 20480};
    static const dt_reduction reductions[] = {DT_SUM, DT_MAX, DT_MIN};
    for (dt_dtype dtype = 0; dtype < DT_COMPLEX64; dtype++) {
        for (int i = 0; i < DT_COUNT(lengths); i++) {
            check_reduce(PICK(reductions), dtype, dtype, (shape){2, {2, lengths[i]}}, 2, DENSE);
        }
    }
}

static void test(void) {
    for (dt_reduction reduction = 0; reduction < DT_REDUCTION_COUNT; reduction++) {
        for (dt_dtype dtype = 0; dtype < DT_DTYPE_COUNT; dtype++) {
            sweep(reduction, dtype);
        }
    }
    check_combine(DT_SUM, DT_FLOAT64, (shape){2, {40, 701}}, 3);
    check_reduce(DT_AVG, DT_FLOAT32, DT_FLOAT32, (shape){3, {131, 3, 701}}, 7, PADDED);
    check_reduce(DT_SUM, DT_FLOAT32, DT_FLOAT32, (shape){2, {523, 530}}, 1, DENSE);
    check_reduce(DT_SUM, DT_FLOAT64, DT_FLOAT32, (shape){3, {3, 45, 1100}}, 2, DENSE);
    check_reduce(DT_MAX, DT_INT64, DT_INT64, (shape){3, {10, 9, 1100}}, 4, PADDED);
    check_locate(DT_FLOAT32, (shape){2, {130, 1100}}, 2);
    check_locate(DT_FLOAT32, (shape){2, {3, 0}}, 2);
    long_sums_stay_accurate(1);
    long_sums_stay_accurate(8);

    average_of_equals_is_exact(DT_INT64, dt_integer(INT64_MAX));
    average_of_equals_is_exact(DT_INT8, dt_integer(-128));
    average_of_equals_is_exact(DT_FLOAT16, dt_real(65504));
    average_of_equals_is_exact(DT_BFLOAT16, dt_real(3e38));
    average_of_equals_is_exact(DT_FLOAT32, dt_real(3.3e38));
    average_of_equals_is_exact(DT_FLOAT32, dt_real(0.1));
    average_of_equals_is_exact(DT_FLOAT64, dt_real(1.7e308));

    expect_of_nothing(DT_SUM, DT_FLOAT32, 0);
    expect_of_nothing(DT_AVG, DT_FLOAT32, NAN);
    expect_of_nothing(DT_PRODUCT, DT_INT32, 1);
    expect_of_nothing(DT_MAX, DT_FLOAT16, -INFINITY);
    expect_of_nothing(DT_MIN, DT_INT8, 127);
    expect_of_nothing(DT_MAX, DT_BOOL, 0);
    expect_of_nothing(DT_MIN, DT_BOOL, 1);
    long_rows();
    for (dt_dtype dtype = 0; dtype < DT_DTYPE_COUNT; dtype++) {
        short_rows(dtype);
    }
    sums_of_equals_stay_accurate(DT_FLOAT32);
    sums_of_equals_stay_accurate(DT_FLOAT64);
    sums_of_equals_stay_accurate(DT_COMPLEX64);
}

int main(void) {
    return run_everywhere(test);
}
