/* Reading a signature, and matching the operands' shapes to it. */
#include "dispatch/factors.h"

#include <inttypes.h>
#include <string.h>

static const dt_spec number = {0};

static const dt_spec *spec_of(const dt_call *call, int index) {
    return call->arguments[index].tensor ? dt_input(call, index) : &number;
}

static bool has_term(const dt_call *call, int index) {
    return dt_is_operand(&call->op->parameters[index]) && dt_is_given(&call->arguments[index]);
}

/* How many operands are given among the first `count` arguments. */
static int count_operands(const dt_call *call, int count) {
    int operands = 0;
    for (int i = 0; i < count; i++) {
        operands += has_term(call, i);
    }
    return operands;
}

static dt_text shapes_text(const dt_call *call) {
    dt_text text = {""};
    int last = count_operands(call, call->count);
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = spec_of(call, i);
        int place = count_operands(call, i + 1);
        if (has_term(call, i)) {
            dt_text_add(&text, "%s%s",
                        place == 1     ? ""
                        : place < last ? ", "
                                       : " and ",
                        dt_shape_text_of(spec).chars);
        }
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
        if (*known < 0 || dt_factor_is_local(factor)) {
            *known = size;
        } else if (factor == call->op->grouped && !may_broadcast(call, input, factor) && size > 0 &&
                   size < *known && *known % size == 0) {
            factors->groups = size;
        } else if (size != *known) {
            return dt_invalid("shapes %s do not %s: dim %d of operand %d has size %" PRId64
                              ", where %" PRId64 " is needed",
                              shapes_text(call).chars, factor < DT_MAX_DIMS ? "broadcast" : "fit",
                              d, count_operands(call, input + 1), size, *known);
        }
    }
    return DT_OK;
}

static dt_status check_attribute(const dt_call *call, int index) {
    const dt_parameter *parameter = &call->op->parameters[index];
    const dt_spec *spec = dt_input(call, index);
    dt_kind kind = dt_dtype_kind(spec->dtype);
    bool is_real = parameter->type == DT_TYPE_REAL;
    if (spec->ndim > 0 || (kind != DT_KIND_INTEGER && !(is_real && kind == DT_KIND_FLOAT))) {
        return dt_invalid("%s must be a %snumber, or a 0-d tensor of one, not %s %s",
                          parameter->name, is_real ? "" : "whole ", dt_dtype_name(spec->dtype),
                          dt_shape_text_of(spec).chars);
    }
    return DT_OK;
}

static dt_status bind_input(const dt_call *call, int index, const char **text, int *most_leading,
                            dt_factors *factors) {
    bool is_operand = dt_is_operand(&call->op->parameters[index]);
    term t = is_operand ? read_term(text) : (term){0};
    factors->inputs[index].ndim = 0;
    if (!has_term(call, index)) {
        return call->arguments[index].tensor ? check_attribute(call, index) : DT_OK;
    }
    int leading = (int)spec_of(call, index)->ndim - t.count;
    if (leading < 0 || (leading > 0 && !t.leading)) {
        return dt_invalid("operand %d needs %s%d dim%s, but the shapes are %s",
                          count_operands(call, index + 1), t.leading ? "at least " : "", t.count,
                          t.count == 1 ? "" : "s", shapes_text(call).chars);
    }
    *most_leading = (int)dt_max(*most_leading, leading);
    label(t, leading, &factors->inputs[index]);
    return bind_sizes(call, index, factors);
}

dt_status dt_factors_bind(const dt_call *call, dt_factors *factors) {
    dt_text written = {""};
    DT_TRY(call->op->signature ? DT_OK : call->op->write_signature(call, &written));
    const char *text = call->op->signature ? call->op->signature : written.chars;
    memset(factors->size, -1, sizeof factors->size);
    factors->size['2'] = 2;
    factors->groups = 0;
    int most_leading = 0;
    for (int i = 0; i < call->count; i++) {
        DT_TRY(bind_input(call, i, &text, &most_leading, factors));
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
    for (int i = 0; i < call->op->result_count; i++) {
        term t = read_term(&text);
        int leading = t.leading ? most_leading : 0;
        if (leading + t.count > DT_MAX_DIMS) {
            return dt_invalid("the result would have more than %d dims", DT_MAX_DIMS);
        }
        label(t, leading, &factors->results[i]);
    }
    return DT_OK;
}
