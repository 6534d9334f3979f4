/* Printing each type of argument. */
#include "ir/call_text.h"

#include <inttypes.h>

static void print_list(FILE *out, const dt_operand *list) {
    fputc('[', out);
    for (int64_t i = 0; i < list->scalar.integer; i++) {
        int64_t entry = ((const int64_t *)list->data)[i];
        fputs(i ? ", " : "", out);
        if (entry == INT64_C(1) << 53) { /* of a range that has no end */
            fputs("end", out);
        } else {
            fprintf(out, "%" PRId64, entry);
        }
    }
    fputc(']', out);
}

static void print_value(FILE *out, const dt_parameter *parameter, const dt_operand *argument) {
    dt_scalar value = argument->scalar;
    if (parameter->type == DT_TYPE_INTEGERS) {
        print_list(out, argument);
    } else if (parameter->type == DT_TYPE_CHOICE) {
        const char *choice = parameter->choices;
        for (int64_t i = 0; i < value.integer; i++) {
            choice += strcspn(choice, "|") + 1;
        }
        fprintf(out, "%.*s", (int)strcspn(choice, "|"), choice);
    } else if (parameter->type == DT_TYPE_DTYPE) {
        fputs(dt_dtype_name((dt_dtype)value.integer), out);
    } else if (parameter->type == DT_TYPE_BOOLEAN || value.kind == DT_KIND_BOOL) {
        fputs(value.integer ? "true" : "false", out);
    } else if (value.kind == DT_KIND_INTEGER) {
        fprintf(out, "%" PRId64, value.integer);
    } else if (value.kind == DT_KIND_COMPLEX) {
        fprintf(out, "%g%+gi", value.real, value.imag);
    } else {
        fprintf(out, "%g", value.real);
    }
}

static bool says_nothing(const dt_parameter *parameter, const dt_operand *argument,
                         bool is_derivative) {
    if (!dt_is_given(argument) || parameter->type == DT_TYPE_TENSORS ||
        parameter->type == DT_TYPE_GENERATOR) {
        return true;
    }
    if (dt_is_operand(parameter) || parameter->type == DT_TYPE_INTEGERS) {
        return is_derivative && dt_is_operand(parameter);
    }
    return (parameter->optional || parameter->keyword || parameter->hidden) &&
           dt_scalar_real(argument->scalar) == parameter->initial;
}

void dt_print_arguments(FILE *out, const dt_call *call, const int64_t *numbers,
                        bool is_derivative) {
    int listed = call->count - call->op->parameter_count; /* tensors, which come first here */
    int shown = is_derivative;
    for (int turn = 0; turn < call->count; turn++) {
        int i = turn < listed ? call->op->parameter_count + turn : turn - listed;
        const dt_parameter *parameter = &call->op->parameters[turn < listed ? 0 : i];
        if (numbers[i] < 0 && says_nothing(parameter, &call->arguments[i], is_derivative)) {
            continue;
        }
        fputs(shown++ ? ", " : " ", out);
        if (!dt_is_operand(parameter) || parameter->keyword || parameter->optional) {
            fprintf(out, "%s=", parameter->name);
        }
        if (numbers[i] >= 0) {
            fprintf(out, "%%%" PRId64, numbers[i]);
        } else {
            print_value(out, parameter, &call->arguments[i]);
        }
    }
}
