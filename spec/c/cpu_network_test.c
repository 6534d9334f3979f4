/* The CPU device's matmul, softmax, normalize and attention, against textbook loops in float64. */
#include "cpu_support.h"
#include "launches.h"

static const dt_dtype floats[] = {DT_FLOAT32, DT_FLOAT32, DT_FLOAT64, DT_FLOAT16, DT_BFLOAT16};

/* The elements in row-major order, until free_arrays. */
static const dt_scalar *unpacked(const dt_array *array) {
    int64_t count = numel(array);
    dt_scalar *values = live_arrays[live_count++] = calloc((size_t)count + 1, sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        values[i] = get(array, i);
    }
    return values;
}

static void expect_dot(const dt_array *out, int64_t index, dt_scalar sum, const dt_scalar *row,
                       const dt_scalar *column, int64_t k, int64_t n) {
    double magnitude = 1;
    for (int64_t i = 0; i < k; i++) {
        dt_scalar x = row[i];
        dt_scalar y = column[i * n];
        sum.integer = (int64_t)((uint64_t)sum.integer + (uint64_t)x.integer * (uint64_t)y.integer);
        sum.real += x.real * y.real - x.imag * y.imag;
        sum.imag += x.real * y.imag + x.imag * y.real;
        magnitude += (fabs(x.real) + fabs(x.imag)) * (fabs(y.real) + fabs(y.imag));
    }
    /* Strides of 0 repeat one term, and then the rounding errors do not cancel. */
    double error = (4 + (double)k / 8) * epsilon_of(dt_math_dtype(out->dtype)) * magnitude;
    expect("matmul", out, index, sum, error);
}

typedef struct product {
    int64_t outer, inner, m, n, k; /* two batch dims, and the matrices' sizes */
} product;

static void check_matmul(dt_dtype dtype, product p, layout a_layout, layout b_layout) {
    dt_array a =
        filled_array(dtype, (shape){4, {p.outer, p.inner, p.m, p.k}}, a_layout, plain_value);
    dt_array b =
        filled_array(dtype, (shape){4, {p.outer, p.inner, p.k, p.n}}, b_layout, plain_value);
    dt_array bias = filled_array(dtype, (shape){1, {p.n}}, any_layout(), plain_value);
    dt_array out = new_array(random_below(2) ? dtype : dt_math_dtype(dtype),
                             (shape){4, {p.outer, p.inner, p.m, p.n}}, DENSE);
    for (int d = 0; d < 2; d++) {
        b.stride[d] *= random_below(2);
    }
    bool biased = random_below(2);
    SUCCEEDS(cpu->matmul(&out, &a, &b, biased ? &bias : NULL));
    const dt_scalar *left = unpacked(&a);
    const dt_scalar *right = unpacked(&b);
    int64_t count = numel(&out);
    int64_t skip = count * p.k / 1000000; /* large products are sampled */
    for (int64_t i = count - 1; i >= 0; i -= 1 + random_below((int)(2 * skip + 1))) {
        dt_scalar start = biased ? get(&bias, i % p.n) : cast(dt_integer(0), dtype);
        expect_dot(&out, i, start, left + i / p.n * p.k,
                   right + (p.k > 0 ? i / p.n / p.m * p.k * p.n + i % p.n : 0), p.k, p.n);
    }
    record(&out);
    free_arrays();
}

/* Rows that are further apart than OpenBLAS can count. Only the touched pages take memory. */
static void check_distant_rows(void) {
    const int64_t step = (int64_t)INT32_MAX + 9;
    size_t bytes = (size_t)(step + 40) * sizeof(float);
    float *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        printf("skipped distant rows: no address space\n");
        return;
    }
    dt_array a = {memory, DT_FLOAT32, 2, false, .shape = {40, 2}, .stride = {1, step}};
    dt_array b = {memory, DT_FLOAT32, 2, false, .shape = {2, 40}, .stride = {step, 1}};
    dt_array out = new_array(DT_FLOAT32, (shape){2, {40, 40}}, DENSE);
    for (int i = 0; i < 40; i++) {
        memory[i] = (float)i;
        memory[step + i] = 3;
    }
    SUCCEEDS(cpu->matmul(&out, &a, &b, NULL));
    for (int64_t i = 0; i < numel(&out); i++) {
        expect("distant rows", &out, i, dt_integer(i / 40 * (i % 40) + 9), 0);
    }
    munmap(memory, bytes);
    free_arrays();
}

static void products(void) {
    static const int64_t batches[] = {1, 1, 1, 2, 3};
    static const int64_t rows[] = {1, 1, 2, 3, 4, 5, 8, 9, 20};
    static const int64_t columns[] = {1, 2, 4, 7, 16, 35, 70};
    static const int64_t depths[] = {0, 1, 3, 8, 16, 37, 64};
    for (int trial = 0; trial < trials(400); trial++) {
        product p = {0};
        p.outer = PICK(batches);
        p.inner = PICK(batches);
        p.m = PICK(rows);
        p.n = PICK(columns);
        p.k = PICK(depths);
        dt_dtype dtype = trial % 2 ? PICK(floats) : 1 + random_below(DT_DTYPE_COUNT - 1);
        check_matmul(dtype, p, any_layout(), any_layout());
    }
    check_matmul(DT_FLOAT32, (product){1, 1, 1, 301, 520}, DENSE, TRANSPOSED);
    check_matmul(DT_FLOAT32, (product){1, 1, 5, 1301, 110}, DENSE, DENSE);
    check_matmul(DT_BFLOAT16, (product){1, 1, 2, 9, 4200}, DENSE, TRANSPOSED);
    check_matmul(DT_FLOAT16, (product){1, 1, 2, 9, 4200}, SPREAD, DENSE);
    check_matmul(DT_FLOAT32, (product){1, 1, 530, 270, 30}, TRANSPOSED, PADDED);
    check_matmul(DT_FLOAT32, (product){1, 1, 44, 277, 301}, PADDED, TRANSPOSED);
    check_matmul(DT_FLOAT32, (product){1, 2, 23, 41, 513}, DENSE, PADDED);
    check_matmul(DT_FLOAT64, (product){1, 2, 700, 1, 50}, DENSE, DENSE);
    check_matmul(DT_BFLOAT16, (product){1, 1, 20, 280, 530}, DENSE, TRANSPOSED);
    check_matmul(DT_FLOAT16, (product){1, 1, 32, 150, 259}, DENSE, TRANSPOSED);
    check_matmul(DT_BFLOAT16, (product){1, 1, 41, 150, 1601}, PADDED, TRANSPOSED);
    check_matmul(DT_FLOAT16, (product){1, 1, 130, 450, 70}, DENSE, PADDED);
    check_matmul(DT_FLOAT32, (product){1, 1, 16, 203, 259}, TRANSPOSED, PADDED);
    check_matmul(DT_BFLOAT16, (product){1, 1, 8, 33000, 2}, DENSE, DENSE);
    check_matmul(DT_INT32, (product){1, 1, 10, 17, 530}, TRANSPOSED, DENSE);
}

/* Turns scores into their log-softmax. */
static void log_softmax(double *scores, int64_t count) {
    double largest = -INFINITY;
    long double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        largest = fmax(largest, scores[i]);
    }
    for (int64_t i = 0; i < count; i++) {
        sum += exp(scores[i] - largest);
    }
    double log_sum = (double)logl(sum);
    for (int64_t i = 0; i < count; i++) {
        scores[i] = scores[i] - largest - log_sum;
    }
}

static dt_scalar logit_value(dt_dtype dtype) {
    return random_below(20) ? dt_real(1000 + 8 * plain_value(dtype).real) : dt_real(-INFINITY);
}

static void check_softmax(shape of, int dim, dt_scalar (*value)(dt_dtype)) {
    bool logarithm = random_below(2);
    dt_array in = filled_array(PICK(floats), of, any_layout(), value);
    dt_array out = new_array(in.dtype, of, DENSE);
    SUCCEEDS(run_softmax(cpu, &out, &in, dim, logarithm));
    int64_t count = of.size[dim];
    int64_t inner = dt_product(of.ndim - dim - 1, of.size + dim + 1);
    double epsilon = epsilon_of(dt_math_dtype(in.dtype));
    double row[1100];
    for (int64_t line = 0; line < numel(&in) / count; line++) {
        int64_t first = line / inner * count * inner + line % inner;
        for (int64_t i = 0; i < count; i++) {
            row[i] = get_real(&in, first + i * inner);
        }
        log_softmax(row, count);
        for (int64_t i = 0; i < count; i++) {
            double error = epsilon * (16 + 2 * fmin(fabs(row[i]), 1e300));
            expect("softmax", &out, first + i * inner, dt_real(logarithm ? row[i] : exp(row[i])),
                   logarithm ? error : error * exp(row[i]) + (epsilon < 1e-9 ? 1e-307 : 2e-38));
        }
    }
    record(&out);
    free_arrays();
}

static void check_normalize(shape of, double shift) {
    int64_t count = of.size[of.ndim - 1];
    dt_array in = filled_array(PICK(floats), of, writable_layout(), plain_value);
    dt_array weight = filled_array(PICK(floats), (shape){1, {count}}, any_layout(), plain_value);
    dt_array bias = filled_array(PICK(floats), (shape){1, {count}}, any_layout(), plain_value);
    dt_array out = new_array(in.dtype, of, DENSE);
    for (int64_t i = 0; i < numel(&in); i++) {
        set(&in, i, dt_real(get_real(&in, i) + shift));
    }
    bool weighted = random_below(2);
    bool center = shift != 0 || random_below(2);
    bool biased = center && random_below(2); /* rms_norm takes no bias */
    SUCCEEDS(run_normalize(cpu, &out, &in, weighted ? &weight : NULL, biased ? &bias : NULL, 1e-3,
                           center));
    const dt_scalar *x = unpacked(&in);
    for (int64_t first = 0; first < numel(&in); first += count) {
        long double mean = 0;
        long double variance = 0;
        for (int64_t i = 0; center && i < count; i++) {
            mean += x[first + i].real / (long double)count;
        }
        for (int64_t i = 0; i < count; i++) {
            variance += (x[first + i].real - mean) * (x[first + i].real - mean) / count;
        }
        double factor = 1 / sqrt((double)variance + 1e-3);
        for (int64_t i = 0; i < count; i++) {
            double value = (double)(x[first + i].real - mean) * factor;
            value =
                value * (weighted ? get_real(&weight, i) : 1) + (biased ? get_real(&bias, i) : 0);
            expect("normalize", &out, first + i, dt_real(value),
                   (4 + shift) * epsilon_of(dt_math_dtype(in.dtype)) * (1 + factor));
        }
    }
    record(&out);
    free_arrays();
}

typedef struct heads {
    int64_t b, h, g, t, s, d, e;
} heads;

static void check_attention(dt_dtype dtype, heads z, bool causal, layout how) {
    dt_array q = filled_array(dtype, (shape){4, {z.b, z.h, z.t, z.d}}, any_layout(), plain_value);
    dt_array k = filled_array(dtype, (shape){4, {z.b, z.g, z.s, z.d}}, how, plain_value);
    dt_array v = filled_array(dtype, (shape){4, {z.b, z.g, z.s, z.e}}, how, plain_value);
    dt_array mask = filled_array(random_below(2) ? DT_BOOL : PICK(floats),
                                 (shape){4, {z.b, z.h, z.t, z.s}}, any_layout(), plain_value);
    dt_array out = new_array(dtype, (shape){4, {z.b, z.h, z.t, z.e}}, DENSE);
    for (int64_t i = 0; mask.dtype != DT_BOOL && i < numel(&mask); i += 1 + random_below(9)) {
        set(&mask, i, dt_real(-INFINITY));
    }
    bool masked = random_below(2);
    dt_array lse = new_array(dt_math_dtype(dtype), (shape){4, {z.b, z.h, z.t, 2}}, DENSE);
    SUCCEEDS(
        run_attention(cpu, (dt_array[]){out, lse}, &q, &k, &v, masked ? &mask : NULL, 0.3, causal));
    const dt_scalar *queries = unpacked(&q);
    const dt_scalar *keys = unpacked(&k);
    const dt_scalar *values = unpacked(&v);
    double scores[1100];
    for (int64_t row = 0; row < z.b * z.h * z.t; row++) {
        int64_t first_key = row / z.t / (z.h / z.g) * z.s;
        bool sees = false;
        for (int64_t j = 0; j < z.s; j++) {
            scores[j] = 0;
            for (int64_t i = 0; i < z.d; i++) {
                scores[j] +=
                    0.3 * queries[row * z.d + i].real * keys[(first_key + j) * z.d + i].real;
            }
            if (masked) {
                double term = get_real(&mask, row * z.s + j);
                scores[j] += mask.dtype == DT_BOOL ? log(term) : term;
            }
            scores[j] = causal && j > row % z.t + z.s - z.t ? -INFINITY : scores[j];
            sees |= scores[j] > -INFINITY;
        }
        log_softmax(scores, z.s);
        for (int64_t j = 0; j < z.s; j++) {
            scores[j] = sees ? exp(scores[j]) : 0;
        }
        for (int64_t i = 0; i < z.e; i++) {
            double sum = 0;
            for (int64_t j = 0; j < z.s; j++) {
                sum += scores[j] * values[(first_key + j) * z.e + i].real;
            }
            expect("attention", &out, row * z.e + i, dt_real(sum),
                   sees ? 16 * epsilon_of(dt_math_dtype(dtype)) : 0);
        }
    }
    record(&out);
    free_arrays();
}

/* One query's part of each gradient: its own row of the first, and its terms of the others. */
static void derive_query(heads z, int64_t visible, const dt_scalar *const in[4],
                         double *const grads[3]) {
    const dt_scalar *query = in[0], *keys = in[1], *values = in[2], *grad = in[3];
    double weights[1100], slopes[1100], usual = 0;
    for (int64_t j = 0; j < visible; j++) {
        weights[j] = slopes[j] = 0;
        for (int64_t i = 0; i < z.d; i++) {
            weights[j] += 0.3 * query[i].real * keys[j * z.d + i].real;
        }
        for (int64_t i = 0; i < z.e; i++) {
            slopes[j] += grad[i].real * values[j * z.e + i].real;
        }
    }
    log_softmax(weights, visible);
    for (int64_t j = 0; j < visible; j++) {
        weights[j] = exp(weights[j]);
        usual += weights[j] * slopes[j];
    }
    for (int64_t j = 0; j < visible; j++) {
        double slope = 0.3 * weights[j] * (slopes[j] - usual);
        for (int64_t i = 0; i < z.d; i++) {
            grads[0][i] += slope * keys[j * z.d + i].real;
            grads[1][j * z.d + i] += slope * query[i].real;
        }
        for (int64_t i = 0; i < z.e; i++) {
            grads[2][j * z.e + i] += weights[j] * grad[i].real;
        }
    }
}

static void check_attention_backward(dt_dtype dtype, heads z, bool causal, layout how) {
    dt_array q = filled_array(dtype, (shape){4, {z.b, z.h, z.t, z.d}}, any_layout(), plain_value);
    dt_array k = filled_array(dtype, (shape){4, {z.b, z.g, z.s, z.d}}, how, plain_value);
    dt_array v = filled_array(dtype, (shape){4, {z.b, z.g, z.s, z.e}}, how, plain_value);
    dt_array grad = filled_array(dtype, (shape){4, {z.b, z.h, z.t, z.e}}, how, plain_value);
    dt_dtype math = dt_math_dtype(dtype);
    dt_array grads[] = {new_array(math, (shape){4, {z.b, z.h, z.t, z.d}}, DENSE),
                        new_array(math, (shape){4, {z.b, z.g, z.s, z.d}}, DENSE),
                        new_array(math, (shape){4, {z.b, z.g, z.s, z.e}}, DENSE)};
    dt_array results[] = {new_array(math, (shape){4, {z.b, z.h, z.t, z.e}}, DENSE),
                          new_array(math, (shape){4, {z.b, z.h, z.t, 2}}, DENSE)};
    SUCCEEDS(run_attention_backward(cpu, grads, results, &grad, &q, &k, &v, 0.3, causal));
    const dt_scalar *in[] = {unpacked(&q), unpacked(&k), unpacked(&v), unpacked(&grad)};
    double *sums[3];
    for (int i = 0; i < 3; i++) {
        sums[i] = live_arrays[live_count++] = calloc((size_t)numel(&grads[i]), sizeof(double));
    }
    for (int64_t row = 0; row < z.b * z.h * z.t; row++) {
        int64_t shared = row / z.t / (z.h / z.g) * z.s;
        derive_query(
            z, causal ? row % z.t + 1 + z.s - z.t : z.s,
            (const dt_scalar *[]){in[0] + row * z.d, in[1] + shared * z.d, in[2] + shared * z.e,
                                  in[3] + row * z.e},
            (double *[]){sums[0] + row * z.d, sums[1] + shared * z.d, sums[2] + shared * z.e});
    }
    for (int i = 0; i < 3; i++) {
        for (int64_t j = 0; j < numel(&grads[i]); j++) {
            expect("attention's gradient", &grads[i], j, dt_real(sums[i][j]),
                   32 * epsilon_of(math) * (1 + fabs(sums[i][j])));
        }
        record(&grads[i]);
    }
    free_arrays();
}

static void attention(void) {
    static const int64_t lengths[] = {1, 1, 2, 5, 9, 21};
    static const int64_t widths[] = {1, 4, 8, 19, 32};
    for (int trial = 0; trial < trials(120); trial++) {
        heads z = {.b = 1 + trial % 2, .g = 1 + trial / 2 % 2};
        z.h = z.g * (trial % 7 ? 1 + random_below(3) : 10);
        z.t = PICK(lengths);
        z.s = trial % 30 ? PICK(lengths) : 0;
        z.d = PICK(widths);
        z.e = PICK(widths);
        check_attention(PICK(floats), z, random_below(2), any_layout());
        if (z.s > 0) {
            check_attention_backward(PICK(floats), z, z.t <= z.s && random_below(2), any_layout());
        }
    }
    check_attention(DT_FLOAT32, (heads){1, 4, 2, 1, 600, 64, 64}, true, PADDED);
    check_attention(DT_FLOAT32, (heads){1, 2, 1, 150, 170, 16, 8}, true, SHUFFLED);
    check_attention(DT_FLOAT32, (heads){1, 1, 1, 290, 20, 8, 8}, true, DENSE);
    check_attention(DT_BFLOAT16, (heads){1, 2, 2, 20, 700, 8, 8}, false, DENSE);
    check_attention_backward(DT_FLOAT32, (heads){2, 2, 1, 150, 170, 16, 24}, true, DENSE);
    check_attention_backward(DT_FLOAT64, (heads){1, 1, 1, 140, 600, 3, 4}, true, PADDED);
    check_attention_backward(DT_BFLOAT16, (heads){1, 2, 2, 140, 530, 8, 8}, false, SHUFFLED);
}

static void test(void) {
    products();
    check_distant_rows();
    attention();
    for (int trial = 0; trial < trials(100); trial++) {
        shape of = random_shape(2500);
        if (of.ndim > 0) {
            check_softmax(of, random_below(of.ndim), trial % 3 ? logit_value : awkward_value);
            check_normalize(of, trial % 5 ? 0 : 100);
        }
    }
    check_softmax((shape){2, {40, 1000}}, 1, logit_value);
    check_normalize((shape){2, {50, 768}}, 0);
}

int main(void) {
    return run_everywhere(test);
}
