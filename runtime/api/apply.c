/* Running an op by name from C: matching named values to the parameters of its row. */
#include <stdlib.h>

#include "api/entry.h"

static bool find_choice(const char *choices, const char *text, dt_operand *result) {
    for (int position = 0; text && *choices; position++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(text) && strncmp(choices, text, length) == 0) {
            *result = dt_whole(position);
            return true;
        }
        choices += length + (choices[length] == '|');
    }
    return false;
}

static const dt_op *find_alias(const char *name) {
    dt_operand position;
    const dt_op *op = dt_op_next(NULL);
    while (op && !(op->aliases && find_choice(op->aliases, name, &position))) {
        op = dt_op_next(op);
    }
    return op;
}

/* `in_place` is set for a name that ends in "_". Of the library's own ops, a caller gets the two
 * that Lua writes as x[...]. */
static dt_status find_op(const char *name, const dt_op **op, bool *in_place) {
    if (!name) {
        return dt_invalid("the op's name is NULL");
    }
    dt_text plain = {""};
    size_t length = strlen(name);
    *in_place = length > 0 && name[length - 1] == '_';
    dt_text_add(&plain, "%.*s", (int)(length - *in_place), name);
    *op = dt_op_find(plain.chars);
    *op = *op ? *op : find_alias(plain.chars);
    bool is_public = *op && ((*op)->doc || !strcmp(plain.chars, "index") || (*op)->write);
    return is_public && (*in_place ? (*op)->in_place : !(*op)->write)
               ? DT_OK
               : dt_invalid("there is no op \"%s\"", name);
}

static bool is_list(const void *entries, int32_t count) {
    return count == 0 || (count > 0 && entries);
}

static dt_status check_arguments(const char *name, const void *entries, int32_t count) {
    return is_list(entries, count) ? DT_OK
                                   : dt_invalid("%s: cannot read %d arguments%s", name, count,
                                                entries ? "" : " from NULL");
}

static bool convert_attribute(const dt_parameter *parameter, const dt_value *value,
                              dt_operand *result) {
    dt_type type = parameter->type;
    switch (value->kind) {
    case DT_VALUE_INTEGER:
        *result = type == DT_TYPE_INTEGERS ? dt_list(1, &value->integer) : dt_whole(value->integer);
        return type == DT_TYPE_OPERAND || type == DT_TYPE_INTEGER || type == DT_TYPE_INTEGERS ||
               type == DT_TYPE_REAL ||
               (type == DT_TYPE_DTYPE && (uint64_t)value->integer < DT_DTYPE_COUNT);
    case DT_VALUE_INTEGERS:
        *result = dt_list(value->count, value->integers);
        return type == DT_TYPE_INTEGERS && is_list(value->integers, value->count) &&
               value->count <= (strcmp(parameter->name, "selectors") ? 1 : 3) * DT_MAX_DIMS;
    case DT_VALUE_REAL:
        *result = dt_number(value->real);
        return type == DT_TYPE_OPERAND || type == DT_TYPE_REAL;
    case DT_VALUE_BOOLEAN:
        *result = (dt_operand){.scalar = {DT_KIND_BOOL, .integer = value->integer != 0}};
        return type == DT_TYPE_OPERAND || type == DT_TYPE_BOOLEAN;
    default:
        return value->kind == DT_VALUE_TEXT && type == DT_TYPE_CHOICE &&
               find_choice(parameter->choices, value->text, result);
    }
}

/* The entries of a list of tensors go to the end of the call. */
static dt_status bind_value(const dt_value *value, int position, dt_operand *arguments,
                            dt_call *call) {
    const dt_parameter *parameter = &call->op->parameters[position];
    if (value->kind == DT_VALUE_TENSORS && parameter->type == DT_TYPE_TENSORS &&
        is_list(value->tensors, value->count)) {
        for (int i = 0; i < value->count; i++) {
            DT_TRY(dt_handle_get(value->tensors[i], &arguments[call->count++].tensor));
        }
        return DT_OK;
    }
    if (value->kind == DT_VALUE_TENSOR &&
        (parameter->type <= DT_TYPE_OPERAND || parameter->run_time)) {
        arguments[position] = dt_of(NULL);
        return dt_handle_get(value->tensor, &arguments[position].tensor);
    }
    return convert_attribute(parameter, value, &arguments[position])
               ? DT_OK
               : dt_invalid("%s: %s cannot take a value of that kind or size", call->op->name,
                            parameter->name);
}

static dt_status bind_all(const dt_value *values, int count, dt_operand *arguments, dt_call *call) {
    const dt_op *op = call->op;
    unsigned given = 0;
    int position = -1;
    for (const dt_value *value = values; value < values + count; value++) {
        const dt_operand *named =
            value->name ? dt_argument_of(call, value->name) : &arguments[position + 1];
        position = named ? (int)(named - arguments) : op->parameter_count;
        if (position == op->parameter_count || op->parameters[position].hidden ||
            (given >> position & 1)) {
            return dt_invalid("%s: there is no parameter left for argument %d%s%s", op->name,
                              (int)(value - values) + 1, value->name ? ", " : "",
                              value->name ? value->name : "");
        }
        given |= 1U << position;
        DT_TRY(bind_value(value, position, arguments, call));
    }
    for (int i = 0; i < op->parameter_count; i++) {
        const dt_parameter *parameter = &op->parameters[i];
        if (!(given >> i & 1) && !parameter->optional && !parameter->keyword &&
            !parameter->hidden) {
            return dt_invalid("%s needs its argument %s", op->name, parameter->name);
        }
    }
    dt_fill_defaults(op, arguments, op->parameter_count);
    return DT_OK;
}

static dt_status check_results(const char *name, int needed, const dt_handle *results, int count) {
    if (count != needed || (needed > 0 && !results)) {
        return dt_invalid("%s has %d result%s, not %d", name, needed, needed == 1 ? "" : "s",
                          results ? count : 0);
    }
    return DT_OK;
}

dt_status dt_apply_with(const char *name, const dt_value *values, int32_t count, dt_handle *results,
                        int32_t result_count) {
    const dt_op *op;
    bool in_place;
    DT_TRY(find_op(name, &op, &in_place));
    DT_TRY(check_arguments(name, values, count));
    size_t room = (size_t)op->parameter_count + 1;
    for (int i = 0; i < count; i++) {
        room += values[i].kind == DT_VALUE_TENSORS ? (size_t)dt_max(values[i].count, 0) : 0;
    }
    dt_operand *arguments = calloc(room, sizeof *arguments);
    if (!arguments) {
        return dt_no_memory();
    }
    for (int i = 0; i < op->parameter_count; i++) {
        arguments[i] = dt_none();
    }
    dt_call call = {op, op->parameter_count, .arguments = arguments};
    dt_status status = bind_all(values, count, arguments, &call);
    if (status == DT_OK) {
        status = check_results(name, in_place ? 0 : dt_result_count(&call), results, result_count);
    }
    status = status == DT_OK ? dt_call_and_publish(&call, in_place ? NULL : results) : status;
    free(arguments);
    return status;
}

dt_status dt_apply(const char *name, const dt_handle *inputs, int32_t count, dt_handle *result) {
    const dt_op *op;
    bool in_place;
    DT_TRY(find_op(name, &op, &in_place));
    DT_TRY(check_arguments(name, inputs, count));
    if (op->parameters[0].type == DT_TYPE_TENSORS) {
        dt_value list = {.kind = DT_VALUE_TENSORS, .count = count, .tensors = inputs};
        return dt_apply_with(name, &list, 1, result, 1);
    }
    dt_value values[DT_MAX_PARAMETERS];
    int given = 0;
    for (int i = 0; i < op->parameter_count && given < count; i++) {
        if (dt_is_operand(&op->parameters[i])) {
            values[given] = (dt_value){op->parameters[i].name, .tensor = inputs[given]};
            given++;
        }
    }
    return given == count ? dt_apply_with(name, values, count, result, 1)
                          : dt_invalid("%s cannot take %d tensors", name, count);
}
