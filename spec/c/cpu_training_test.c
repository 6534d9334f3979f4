/* The CPU device's put, gather, scatter, scan, sort, rotate and normalize_backward, against
 * textbook loops in float64. */
#include "cpu_support.h"
#include "launches.h"

static const dt_dtype floats[] = {DT_FLOAT32, DT_FLOAT32, DT_FLOAT64, DT_FLOAT16, DT_BFLOAT16};

/* Zeros, until free_arrays. */
static void *zeroed(int64_t count, size_t size) {
    void *block = live_arrays[live_count++] = calloc((size_t)count + 1, size);
    if (!block) {
        abort();
    }
    return block;
}

static int64_t inner_count(shape of, int dim) {
    return dt_product(of.ndim - dim - 1, of.size + dim + 1);
}

/* ---- Ids ---- */

typedef struct lookup {
    dt_piece piece; /* of the table */
    dt_range ranges[2];
    int dim;
    int64_t size, count, inner;
    dt_array ids;
    shape found; /* of what is read from the table, or added to it */
    bool slices;
} lookup;

static void plan_lookup(lookup *l, shape of, int dim, shape ids_shape, bool slices) {
    *l = (lookup){.dim = dim,
                  .size = of.size[dim],
                  .count = dt_product(ids_shape.ndim, ids_shape.size),
                  .inner = inner_count(of, dim),
                  .slices = slices};
    whole_piece(&l->piece, of);
    if (l->size == 0 || random_below(2)) {
        scatter_dim(&l->piece, dim, l->ranges);
    }
    for (int d = 0; d < of.ndim; d++) {
        for (int i = 0; i < (d == dim && slices ? ids_shape.ndim : 1); i++) {
            int64_t along = slices ? ids_shape.size[i] : l->count;
            l->found.size[l->found.ndim++] = d == dim ? along : of.size[d];
        }
    }
    l->ids = new_array(DT_UINT8 + random_below(5), slices ? ids_shape : l->found, any_layout());
    for (int64_t i = 0; i < numel(&l->ids); i++) {
        set(&l->ids, i, dt_integer(random_below((int)dt_min(l->piece.global[dim], 127))));
    }
}

/* The table's element that belongs to element i of `found`, or -1. */
static int64_t partner(const lookup *l, int64_t i) {
    int64_t id = get(&l->ids, l->slices ? i / l->inner % l->count : i).integer;
    for (int64_t j = 0; j < dt_min(l->size, id + 1); j++) {
        if (scattered_index(&l->piece, l->dim, j) == id) {
            return (i / l->inner / l->count * l->size + j) * l->inner + i % l->inner;
        }
    }
    return -1;
}

static bool spoil_an_id(const lookup *l) {
    int64_t last = numel(&l->ids) - 1;
    if (last >= 0 && l->ids.dtype >= DT_INT16) {
        set(&l->ids, last, dt_integer(random_below(2) ? -1 : l->piece.global[l->dim]));
    }
    return last >= 0 && l->ids.dtype >= DT_INT16;
}

static void check_gather(shape of, int dim, int64_t count) {
    lookup l;
    plan_lookup(&l, of, dim, (shape){1, {count}}, false);
    dt_array table = filled_array(random_below(DT_DTYPE_COUNT), of, any_layout(), plain_value);
    dt_array out = new_array(table.dtype, l.found, DENSE);
    SUCCEEDS(cpu->gather(&out, &table, &l.ids, dim, &l.piece));
    for (int64_t i = 0; i < numel(&out); i++) {
        int64_t from = partner(&l, i);
        expect("gather", &out, i, from < 0 ? dt_real(0) : get(&table, from), 0);
    }
    record(&out);
    CHECK(!spoil_an_id(&l) || cpu->gather(&out, &table, &l.ids, dim, &l.piece) == DT_ERROR_ARGUMENT,
          "gather accepted an id outside the table");
    free_arrays();
}

/* The order of the terms is promised, so the sums must be exact. */
static void check_adding(shape of, int dim, shape ids_shape, bool slices) {
    lookup l;
    plan_lookup(&l, of, dim, ids_shape, slices);
    dt_dtype dtype = DT_UINT8 + random_below(DT_COMPLEX64 - DT_UINT8);
    dt_array values = filled_array(dtype, l.found, any_layout(), plain_value);
    dt_array out = new_array(random_below(2) ? dtype : dt_math_dtype(dtype), of, DENSE);
    __typeof__(cpu->put) kernel = slices ? cpu->put : cpu->scatter;
    SUCCEEDS(kernel(&out, &values, &l.ids, dim, &l.piece));
    dt_scalar *sums = zeroed(numel(&out), sizeof *sums);
    for (int64_t i = 0; i < numel(&values); i++) {
        int64_t to = partner(&l, i);
        dt_scalar term = get(&values, i);
        if (to >= 0) {
            term.integer = (int64_t)((uint64_t)term.integer + (uint64_t)sums[to].integer);
            term.real += sums[to].real;
            sums[to] = cast(term, dt_math_dtype(dtype));
        }
    }
    for (int64_t i = 0; i < numel(&out); i++) {
        expect(slices ? "put" : "scatter", &out, i, sums[i], 0);
    }
    record(&out);
    CHECK(!spoil_an_id(&l) || kernel(&out, &values, &l.ids, dim, &l.piece) == DT_ERROR_ARGUMENT,
          "an id outside the table was accepted");
    free_arrays();
}

/* ---- Orders ---- */

static void check_scan(shape of, int dim) {
    dt_array in = filled_array(random_below(DT_COMPLEX64), of, any_layout(), plain_value);
    bool exact = dt_dtype_kind(in.dtype) < DT_KIND_FLOAT;
    dt_array out = new_array(exact ? DT_INT64 : in.dtype, of, DENSE);
    bool reverse = random_below(2);
    SUCCEEDS(cpu->scan(&out, &in, dim, reverse));
    int64_t count = of.size[dim];
    int64_t inner = inner_count(of, dim);
    for (int64_t line = 0; line < numel(&in) / count; line++) {
        uint64_t whole = 0;
        long double real = 0;
        for (int64_t j = 0; j < count; j++) {
            int64_t i =
                (line / inner * count + (reverse ? count - 1 - j : j)) * inner + line % inner;
            whole += (uint64_t)get(&in, i).integer;
            real += get(&in, i).real;
            expect("scan", &out, i, exact ? dt_integer((int64_t)whole) : dt_real((double)real),
                   exact ? 0 : 1e-10);
        }
    }
    record(&out);
    free_arrays();
}

static bool is_less(dt_scalar a, dt_scalar b) {
    if (a.kind <= DT_KIND_INTEGER) {
        return a.integer < b.integer;
    }
    return a.real < b.real || (isnan(b.real) && !isnan(a.real));
}

/* An element's place is the number of elements that come before it. */
static void check_sort(shape of, int dim) {
    dt_array in = filled_array(random_below(DT_COMPLEX64), of, any_layout(), awkward_value);
    int64_t count = of.size[dim];
    int64_t wanted = of.size[dim] = random_below(2) ? count : 1 + random_below((int)count);
    dt_array out = new_array(DT_INT64, of, DENSE);
    bool descending = random_below(2);
    SUCCEEDS(cpu->sort(&out, &in, dim, descending));
    int64_t inner = inner_count(of, dim);
    dt_scalar *row = zeroed(count, sizeof *row);
    for (int64_t line = 0; line < numel(&in) / count; line++) {
        for (int64_t j = 0; j < count; j++) {
            row[j] = get(&in, (line / inner * count + j) * inner + line % inner);
        }
        for (int64_t j = 0; j < count; j += 1 + count / 100) {
            int64_t place = 0;
            for (int64_t i = 0; i < count; i++) {
                bool less = is_less(row[i], row[j]);
                bool more = is_less(row[j], row[i]);
                place += less || more ? more == descending : i < j;
            }
            if (place < wanted) {
                expect("sort", &out, (line / inner * wanted + place) * inner + line % inner,
                       dt_integer(j), 0);
            }
        }
    }
    record(&out);
    free_arrays();
}

/* ---- Rows ---- */

static void check_rotate(shape of) {
    int time = of.ndim - 2;
    int64_t pairs = of.size[time + 1];
    of.size[time + 1] *= 2;
    dt_piece piece;
    dt_range ranges[2];
    whole_piece(&piece, of);
    if (random_below(2)) {
        scatter_dim(&piece, time, ranges);
    }
    dt_array in = filled_array(PICK(floats), of, any_layout(), plain_value);
    dt_array out = new_array(in.dtype, of, DENSE);
    dt_dtype math = dt_math_dtype(in.dtype);
    int64_t offset = random_below(2) ? random_below(100000) : 0;
    bool inverse = random_below(2);
    SUCCEEDS(run_rotate(cpu, &out, &in, &piece, offset, 500, inverse));
    for (int64_t pair = 0; pair < numel(&in) / 2; pair++) {
        int64_t row = pair / pairs;
        int64_t position = offset + scattered_index(&piece, time, row % of.size[time]);
        double exponent = (double)(pair % pairs) / (double)pairs;
        double angle = (double)position * (1 / pow(500, exponent)) * (inverse ? -1 : 1);
        int64_t i = pair + row * pairs;
        double x = get_real(&in, i);
        double y = get_real(&in, i + pairs);
        double error = 8 * epsilon_of(math);
        expect("rotate", &out, i, dt_real(x * cos(angle) - y * sin(angle)), error);
        expect("rotate", &out, i + pairs, dt_real(y * cos(angle) + x * sin(angle)), error);
    }
    record(&out);
    free_arrays();
}

static void check_normalize_backward(shape of) {
    int64_t count = of.size[of.ndim - 1];
    dt_array in = filled_array(PICK(floats), of, any_layout(), plain_value);
    dt_array grad = filled_array(in.dtype, of, any_layout(), plain_value);
    dt_array weight = filled_array(PICK(floats), (shape){1, {count}}, any_layout(), plain_value);
    dt_array out = new_array(in.dtype, of, DENSE);
    bool weighted = random_below(2);
    bool center = random_below(2);
    SUCCEEDS(
        run_normalize_backward(cpu, &out, &grad, &in, weighted ? &weight : NULL, 0.01, center));
    long double *x = zeroed(count, sizeof *x);
    long double *g = zeroed(count, sizeof *g);
    for (int64_t first = 0; first < numel(&in); first += count) {
        long double mean = 0, mean_g = 0, variance = 0.01, covariance = 0;
        for (int64_t i = 0; i < count; i++) {
            x[i] = get_real(&in, first + i);
            g[i] = get_real(&grad, first + i) * (weighted ? get_real(&weight, i) : 1);
            mean += center ? x[i] / count : 0;
            mean_g += center ? g[i] / count : 0;
        }
        for (int64_t i = 0; i < count; i++) {
            variance += (x[i] - mean) * (x[i] - mean) / count;
            covariance += (x[i] - mean) * g[i] / count;
        }
        for (int64_t i = 0; i < count; i++) {
            long double slope = g[i] - mean_g - (x[i] - mean) * covariance / variance;
            expect("normalize_backward", &out, first + i,
                   dt_real((double)(slope / sqrtl(variance))),
                   16 * epsilon_of(dt_math_dtype(in.dtype)) / (double)fminl(variance, 1));
        }
    }
    record(&out);
    free_arrays();
}

static void test(void) {
    for (int trial = 0; trial < trials(40); trial++) {
        shape of = random_shape(1200);
        if (of.ndim == 0) {
            continue;
        }
        int dim = random_below(of.ndim);
        check_gather(of, dim, 1 + random_below(6));
        check_adding(of, dim, random_shape(10), true);
        check_adding(of, dim, (shape){1, {random_below(7)}}, false);
        check_scan(of, dim);
        check_sort(of, dim);
        check_normalize_backward(of);
        if (of.ndim > 1) {
            check_rotate(of);
        }
    }
    check_gather((shape){2, {0, 4}}, 0, 3);
    check_adding((shape){2, {5, 4}}, 0, (shape){2, {3, 0}}, true);

    /* Large enough for two threads. */
    check_gather((shape){3, {7, 5, 130}}, 1, 40);
    check_adding((shape){3, {2, 20, 70}}, 1, (shape){2, {25, 30}}, true);
    check_adding((shape){3, {7, 5, 130}}, 1, (shape){1, {40}}, false);
    check_scan((shape){2, {70, 1000}}, 1);
    check_sort((shape){2, {30, 300}}, 1);
    check_rotate((shape){3, {30, 50, 32}});
    check_normalize_backward((shape){2, {60, 768}});
}

int main(void) {
    return run_everywhere(test);
}
