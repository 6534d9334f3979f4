/* The header of NumPy's .npy format: a magic string, a version, a length and a Python dict. */
#include "io/npy_format.h"

#include <inttypes.h>
#include <string.h>

#include "base/numbers.h"
#include "base/text.h"
#include "io/foreign.h"

static const char magic[] = {'\x93', 'N', 'U', 'M', 'P', 'Y'};

enum {
    MAX_TEXT = DT_NPY_MAX_HEADER - 12,
    MAX_STRING = 32,
    ALIGNMENT = 64
};

static const struct {
    const char *code;
    dt_dtype dtype;
    int bytes;
} types[] = {
    {"b1", DT_BOOL, 1},    {"u1", DT_UINT8, 1},     {"i1", DT_INT8, 1},    {"i2", DT_INT16, 2},
    {"i4", DT_INT32, 4},   {"i8", DT_INT64, 8},     {"f2", DT_FLOAT16, 2}, {"f4", DT_FLOAT32, 4},
    {"f8", DT_FLOAT64, 8}, {"c8", DT_COMPLEX64, 8}, {"u2", DT_INT32, 2},   {"u4", DT_INT64, 4},
};

typedef struct scanner {
    const char *at;
    const char *end;
} scanner;

static void skip_space(scanner *text) {
    while (text->at < text->end && *text->at && strchr(" \t\r\n", *text->at)) {
        text->at++;
    }
}

/* Steps over a token if it comes next. */
static bool take(scanner *text, const char *token) {
    skip_space(text);
    size_t length = strlen(token);
    if ((size_t)(text->end - text->at) < length || memcmp(text->at, token, length) != 0) {
        return false;
    }
    text->at += length;
    return true;
}

static dt_status expected(const char *what) {
    return dt_bad_file("the header is malformed: expected %s", what);
}

static dt_status parse_string(scanner *text, char string[MAX_STRING]) {
    if (!take(text, "'") && !take(text, "\"")) {
        return expected("a string");
    }
    char quote = text->at[-1];
    for (int i = 0; i < MAX_STRING && text->at < text->end; i++) {
        char next = *text->at++;
        if (next == quote) {
            string[i] = '\0';
            return DT_OK;
        }
        if (next < ' ' || next > '~') {
            break;
        }
        string[i] = next;
    }
    return expected("the end of a string");
}

static dt_status parse_type(scanner *text, dt_stored *stored) {
    if (take(text, "[") || take(text, "(")) {
        return dt_bad_file("it holds a structured array; save each field as its own array");
    }
    char type[MAX_STRING];
    DT_TRY(parse_string(text, type));
    const char *code = type[0] && strchr("<>|=", type[0]) ? type + 1 : type;
    for (int i = 0; i < DT_COUNT(types); i++) {
        if (strcmp(code, types[i].code) == 0) {
            stored->dtype = types[i].dtype;
            stored->element_bytes = types[i].bytes;
            stored->big_endian = type[0] == '>';
            return DT_OK;
        }
    }
    if (code[0] == 'O') {
        return dt_bad_file("it holds an object array, which is a Python pickle, not numbers");
    }
    return dt_bad_file("no dtype holds NumPy's type \"%s\"; convert the array with astype", type);
}

static dt_status parse_order(scanner *text, dt_stored *stored) {
    stored->column_major = take(text, "True");
    return stored->column_major || take(text, "False") ? DT_OK : expected("True or False");
}

static dt_status parse_size(scanner *text, int64_t *size) {
    skip_space(text);
    const char *first = text->at;
    for (*size = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++) {
        if (__builtin_mul_overflow(*size, 10, size) ||
            __builtin_add_overflow(*size, *text->at - '0', size)) {
            return dt_bad_file("a size in the shape overflows");
        }
    }
    if (text->at == first) {
        return expected("a size of 0 or more in the shape");
    }
    take(text, "L"); /* as Python 2 wrote long integers */
    return DT_OK;
}

static dt_status parse_shape(scanner *text, dt_stored *stored) {
    if (!take(text, "(")) {
        return expected("a tuple for the shape");
    }
    while (!take(text, ")")) {
        if (stored->ndim == DT_MAX_DIMS) {
            return dt_bad_file("the array has more than the %d dims that a tensor can have",
                               DT_MAX_DIMS);
        }
        DT_TRY(parse_size(text, &stored->shape[stored->ndim++]));
        if (!take(text, ",")) {
            /* "(3)" is not a tuple. */
            return stored->ndim > 1 && take(text, ")") ? DT_OK : expected("a comma in the shape");
        }
    }
    return DT_OK;
}

static const struct {
    const char *key;
    dt_status (*parse)(scanner *text, dt_stored *stored);
} fields[] = {{"descr", parse_type}, {"fortran_order", parse_order}, {"shape", parse_shape}};

static dt_status parse_field(scanner *text, bool *seen, dt_stored *stored) {
    char key[MAX_STRING];
    DT_TRY(parse_string(text, key));
    if (!take(text, ":")) {
        return expected("a colon");
    }
    for (int i = 0; i < DT_COUNT(fields); i++) {
        if (strcmp(key, fields[i].key) == 0) {
            if (seen[i]) {
                return dt_bad_file("the header has \"%s\" twice", key);
            }
            seen[i] = true;
            return fields[i].parse(text, stored);
        }
    }
    return dt_bad_file("the header has the unknown key \"%s\"", key);
}

static dt_status parse_dict(scanner *text, dt_stored *stored) {
    if (!take(text, "{")) {
        return expected("a dict");
    }
    bool seen[DT_COUNT(fields)] = {false};
    bool more = true;
    while (!take(text, "}")) {
        if (!more) {
            return expected("a comma or the end of the dict");
        }
        DT_TRY(parse_field(text, seen, stored));
        more = take(text, ",");
    }
    for (int i = 0; i < DT_COUNT(fields); i++) {
        if (!seen[i]) {
            return dt_bad_file("the header has no \"%s\"", fields[i].key);
        }
    }
    skip_space(text);
    return text->at == text->end ? DT_OK : expected("only spaces after the dict");
}

static dt_status find_text(const char *start, size_t bytes, scanner *text) {
    if (bytes < sizeof magic || memcmp(start, magic, sizeof magic) != 0) {
        DT_TRY(dt_refuse_foreign(start, bytes, "an .npy file"));
        return dt_bad_file("this is not an .npy file: it does not start with \\x93NUMPY");
    }
    if (bytes < 12) {
        return dt_bad_file("the file is cut short inside its header");
    }
    int major = (unsigned char)start[6];
    int minor = (unsigned char)start[7];
    if (major < 1 || major > 3 || minor != 0) {
        return dt_bad_file("its format version is %d.%d, not 1.0, 2.0 or 3.0", major, minor);
    }
    size_t prefix = major == 1 ? 10 : 12;
    uint32_t length = 0;
    memcpy(&length, start + 8, prefix - 8);
    if (length > MAX_TEXT) {
        return dt_bad_file("the header claims %" PRIu32 " bytes, over the limit of %d", length,
                           MAX_TEXT);
    }
    if (prefix + length > bytes) {
        return dt_bad_file("the file is cut short inside its header");
    }
    *text = (scanner){start + prefix, start + prefix + length};
    return DT_OK;
}

/* Like NumPy, this allows more bytes after the data: arrays may be appended to one file. */
static dt_status check_size(const dt_stored *stored, int64_t available) {
    int64_t needed = stored->element_bytes;
    for (int d = 0; d < stored->ndim; d++) {
        if (__builtin_mul_overflow(needed, stored->shape[d], &needed)) {
            return dt_bad_file("the size of shape %s overflows",
                               dt_shape_text(stored->ndim, stored->shape).chars);
        }
    }
    if (needed > available) {
        return dt_bad_file("the file is cut short: shape %s needs %" PRId64
                           " bytes of data, and it has %" PRId64,
                           dt_shape_text(stored->ndim, stored->shape).chars, needed, available);
    }
    return DT_OK;
}

dt_status dt_npy_parse(const char *start, size_t bytes, int64_t file_bytes, dt_stored *stored) {
    scanner text;
    DT_TRY(find_text(start, bytes, &text));
    dt_stored parsed = {.offset = text.end - start};
    DT_TRY(parse_dict(&text, &parsed));
    DT_TRY(check_size(&parsed, file_bytes - parsed.offset));
    *stored = parsed;
    return DT_OK;
}

dt_status dt_npy_format(dt_dtype dtype, int ndim, const int64_t *shape,
                        char header[DT_NPY_MAX_HEADER], size_t *bytes) {
    int type = 0;
    while (type < DT_COUNT(types) && types[type].dtype != dtype) {
        type++;
    }
    if (type == DT_COUNT(types)) {
        return dt_invalid("NumPy has no %s; convert the tensor to float32, or use safetensors",
                          dt_dtype_name(dtype));
    }
    dt_text text = {""};
    dt_text_add(&text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                types[type].bytes == 1 ? '|' : '<', types[type].code);
    for (int d = 0; d < ndim; d++) {
        dt_text_add(&text, "%s%" PRId64, d ? ", " : "", shape[d]);
    }
    dt_text_add(&text, "%s), }", ndim == 1 ? "," : "");

    const size_t prefix = 10;
    size_t used = strlen(text.chars);
    size_t total = (prefix + used + ALIGNMENT) / ALIGNMENT * ALIGNMENT;
    uint16_t length = (uint16_t)(total - prefix);
    memset(header, ' ', total);
    memcpy(header, magic, sizeof magic);
    header[6] = 1;
    header[7] = 0;
    memcpy(header + 8, &length, sizeof length);
    memcpy(header + prefix, text.chars, used);
    header[total - 1] = '\n';
    *bytes = total;
    return DT_OK;
}
