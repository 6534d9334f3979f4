/* Reading a signature, and matching the operands' shapes to it. */
#include "ops/factors.h"

#include <inttypes.h>
#include <string.h>

static const dt_spec number = {0};

static const dt_spec *spec_of(const dt_call *call, int index) {
    return call->operands[index].tensor ? dt_input(call, index) : &number;
}

static dt_text shapes_text(const dt_call *call) {
    dt_text text = {""};
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = spec_of(call, i);
        const char *joint = i == 0 ? "" : i + 1 < call->count ? ", " : " and ";
        dt_text_add(&text, "%s%s", joint, dt_shape_text((int)spec->ndim, spec->shape).chars);
    }
    return text;
}

/* One operand's part of a signature. */
typedef struct term {
    bool leading;
    const char *letters;
    int count;
} term;

static term read_term(const char **text) {
    term t = {.leading = strncmp(*text, "...", 3) == 0};
    t.letters = *text + (t.leading ? 3 : 0);
    t.count = (int)strcspn(t.letters, ",-");
    const char *end = t.letters + t.count;
    *text = end + (*end == ',' ? 1 : strspn(end, "->"));
    return t;
}

/* Leading dims are numbered from the last, which is how they broadcast. */
static void label(term t, int leading, dt_dims *dims) {
    dims->ndim = leading + t.count;
    for (int d = 0; d < dims->ndim; d++) {
        int factor = d < leading ? leading - 1 - d : t.letters[d - leading];
        dims->factor[d] = factor == '1' ? DT_NO_FACTOR : factor;
    }
}

static bool may_broadcast(const dt_call *call, int input, int factor) {
    return factor < DT_MAX_DIMS || (call->op->broadcasts >> input & 1);
}

static dt_status bind_sizes(const dt_call *call, int input, dt_factors *factors) {
    const dt_spec *spec = spec_of(call, input);
    for (int d = 0; d < spec->ndim; d++) {
        int factor = factors->inputs[input].factor[d];
        int64_t size = spec->shape[d];
        if (factor == DT_NO_FACTOR || (size == 1 && may_broadcast(call, input, factor))) {
            continue;
        }
        int64_t *known = &factors->size[factor];
        if (*known < 0) {
            *known = size;
        } else if (factor == call->op->grouped && !may_broadcast(call, input, factor) && size > 0 &&
                   size < *known && *known % size == 0) {
            factors->groups = size;
        } else if (size != *known) {
            return dt_invalid("shapes %s do not %s: dim %d of operand %d has size %" PRId64
                              ", where %" PRId64 " is needed",
                              shapes_text(call).chars, factor < DT_MAX_DIMS ? "broadcast" : "fit",
                              d, input + 1, size, *known);
        }
    }
    return DT_OK;
}

dt_status dt_factors_bind(const dt_call *call, dt_factors *factors) {
    dt_text signature = {""};
    DT_TRY(call->op->signature(call, &signature));
    const char *text = signature.chars;
    memset(factors->size, -1, sizeof factors->size);
    factors->groups = 0;
    int most_leading = 0;
    for (int i = 0; i < call->count; i++) {
        term t = read_term(&text);
        int leading = (int)spec_of(call, i)->ndim - t.count;
        if (leading < 0 || (leading > 0 && !t.leading)) {
            return dt_invalid("operand %d needs %s%d dim%s, but the shapes are %s", i + 1,
                              t.leading ? "at least " : "", t.count, t.count == 1 ? "" : "s",
                              shapes_text(call).chars);
        }
        most_leading = (int)dt_max(most_leading, leading);
        label(t, leading, &factors->inputs[i]);
        DT_TRY(bind_sizes(call, i, factors));
    }
    if (call->op->packed_length) {
        factors->size['P'] = call->op->packed_length(call);
    }
    for (int factor = 0; factor < DT_FACTOR_LIMIT; factor++) {
        factors->size[factor] = factors->size[factor] < 0 ? 1 : factors->size[factor];
    }
    for (int i = 0; i < call->count; i++) {
        for (int d = 0; d < factors->inputs[i].ndim; d++) {
            int *factor = &factors->inputs[i].factor[d];
            if (*factor != DT_NO_FACTOR && may_broadcast(call, i, *factor) &&
                spec_of(call, i)->shape[d] != factors->size[*factor]) {
                *factor = DT_NO_FACTOR;
            }
        }
    }
    term t = read_term(&text);
    int leading = t.leading ? most_leading : 0;
    if (leading + t.count > DT_MAX_DIMS) {
        return dt_invalid("the result would have more than %d dims", DT_MAX_DIMS);
    }
    label(t, leading, &factors->out);
    return DT_OK;
}
