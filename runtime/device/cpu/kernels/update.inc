/* The body of update.c, for a VECTOR of SCALAR. */
#define V(name) JOIN(name, VECTOR)

static void V(update)(const dt_update *rule, void *weights, const void *grad, void *first,
                      void *second, int64_t count) {
    const dt_update_factors factors = dt_update_factors_of(rule);
    const VECTOR zero = {0};
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR w = V(load_some)((SCALAR *)weights + i, count - i, 0);
        VECTOR g = V(load_some)((const SCALAR *)grad + i, count - i, 0);
        VECTOR m = first ? V(load_some)((SCALAR *)first + i, count - i, 0) : zero;
        if (second) {
            VECTOR v = V(load_some)((SCALAR *)second + i, count - i, 0);
            w = V(dt_adamw)(&factors, w, g, &m, &v);
            V(store_some)((SCALAR *)second + i, count - i, v);
        } else {
            w = V(dt_sgd)(&factors, w, g, &m, first != NULL);
        }
        if (first) {
            V(store_some)((SCALAR *)first + i, count - i, m);
        }
        V(store_some)((SCALAR *)weights + i, count - i, w);
    }
}

#undef V
#undef SCALAR
#undef VECTOR
