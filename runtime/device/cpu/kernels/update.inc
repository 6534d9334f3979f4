/* The body of update.c, for a VECTOR of SCALAR. */
#define V(name) JOIN(name, VECTOR)

static void V(sgd)(const dt_update *rule, SCALAR *weights, const SCALAR *grad, SCALAR *velocity,
                   int64_t count) {
    const SCALAR rate = (SCALAR)rule->rate;
    const SCALAR decay = (SCALAR)rule->decay;
    const SCALAR momentum = (SCALAR)rule->beta1;
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR w = V(load_some)(weights + i, count - i, 0);
        VECTOR g = V(load_some)(grad + i, count - i, 0);
        if (decay != 0) { /* or else an infinite weight would become NaN */
            g += decay * w;
        }
        if (velocity) {
            g += momentum * V(load_some)(velocity + i, count - i, 0);
            V(store_some)(velocity + i, count - i, g);
        }
        V(store_some)(weights + i, count - i, w - rate * g);
    }
}

static void V(adamw)(const dt_update *rule, SCALAR *weights, const SCALAR *grad, SCALAR *first,
                     SCALAR *second, int64_t count) {
    const SCALAR shrink = (SCALAR)(1 - rule->rate * rule->decay);
    const SCALAR gain1 = (SCALAR)(1 - rule->beta1);
    const SCALAR gain2 = (SCALAR)(1 - rule->beta2);
    const SCALAR beta2 = (SCALAR)rule->beta2;
    const SCALAR rate = (SCALAR)(rule->rate / rule->correction1);
    const SCALAR unbias = (SCALAR)(1 / sqrt(rule->correction2));
    const SCALAR epsilon = (SCALAR)rule->epsilon;
    for (int64_t i = 0; i < count; i += V(LANES)) {
        VECTOR w = V(load_some)(weights + i, count - i, 0);
        VECTOR g = V(load_some)(grad + i, count - i, 0);
        VECTOR m = V(load_some)(first + i, count - i, 0);
        VECTOR v = V(load_some)(second + i, count - i, 0);
        m += gain1 * (g - m);
        v = beta2 * v + gain2 * g * g;
        w = shrink * w - rate * m / (V(dt_sqrt)(v) * unbias + epsilon);
        V(store_some)(first + i, count - i, m);
        V(store_some)(second + i, count - i, v);
        V(store_some)(weights + i, count - i, w);
    }
}

static void V(update)(const dt_update *rule, void *weights, const void *grad, void *first,
                      void *second, int64_t count) {
    if (second) {
        V(adamw)(rule, weights, grad, first, second, count);
    } else {
        V(sgd)(rule, weights, grad, first, count);
    }
}

#undef V
#undef SCALAR
#undef VECTOR
