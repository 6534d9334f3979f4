/* Damages valid headers at random. A parser must refuse each, or describe bytes inside the file.
 * Buffers have their exact size, so that a sanitizer sees any read past the end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "io/npy_format.h"
#include "io/safetensors_format.h"

enum {
    ROUNDS = 20000,
    DATA_BYTES = 28
};

typedef enum outcome {
    REFUSED,
    ACCEPTED,
    UNSOUND
} outcome;

static outcome try_npy(const char *text, size_t bytes) {
    dt_stored stored;
    if (dt_npy_parse(text, bytes, (int64_t)bytes + DATA_BYTES, &stored) != DT_OK) {
        return REFUSED;
    }
    int64_t end = stored.offset + dt_product(stored.ndim, stored.shape) * stored.element_bytes;
    return stored.offset > 0 && end <= (int64_t)bytes + DATA_BYTES ? ACCEPTED : UNSOUND;
}

static outcome try_header(const char *text, size_t bytes) {
    dt_safetensors_header header;
    outcome result =
        dt_safetensors_parse_header(text, bytes, DATA_BYTES, &header) == DT_OK ? ACCEPTED : REFUSED;
    for (size_t i = 0; result == ACCEPTED && i < header.count; i++) {
        const dt_safetensors_entry *entry = &header.entries[i];
        int64_t size = dt_product((int)entry->ndim, entry->shape) * entry->type->bits / 8;
        if (entry->begin < 0 || entry->begin + size > DATA_BYTES ||
            dt_safetensors_find(&header, entry->name) != entry) {
            result = UNSOUND;
        }
    }
    dt_safetensors_header_destroy(&header);
    return result;
}

static outcome try_index(const char *text, size_t bytes) {
    json_t *map;
    if (dt_safetensors_parse_index(text, bytes, &map) != DT_OK) {
        return REFUSED;
    }
    outcome result = ACCEPTED;
    const char *name;
    json_t *value;
    json_object_foreach(map, name, value) {
        const char *path = json_string_value(value);
        if (!path || path[0] == '/' || strncmp(path, "../", 3) == 0 || strstr(path, "/../")) {
            result = UNSOUND;
        }
    }
    json_decref(map);
    return result;
}

static size_t draw(size_t count) {
    static uint64_t state;
    state = dt_mix(state, 1);
    return (size_t)(state >> 32) % count;
}

static bool survives(const char *name, outcome (*parse)(const char *, size_t), const char *valid,
                     size_t bytes) {
    static const char alphabet[] = "0129-./,:'\"()[]{} L\\\xff";
    int counts[UNSOUND + 1] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        size_t kept = round % 8 == 0 ? 1 + draw(bytes) : bytes;
        char *text = malloc(kept);
        if (!text) {
            return false;
        }
        memcpy(text, valid, kept);
        for (size_t changes = 1 + draw(3); changes > 0; changes--) {
            size_t at = draw(kept);
            text[at] = alphabet[draw(sizeof alphabet)];
        }
        counts[parse(text, kept)]++;
        free(text);
    }
    if (parse(valid, bytes) == ACCEPTED && counts[ACCEPTED] && counts[REFUSED] &&
        !counts[UNSOUND]) {
        return true;
    }
    printf("%s: %d refused, %d accepted, %d unsound\n", name, counts[REFUSED], counts[ACCEPTED],
           counts[UNSOUND]);
    return false;
}

int main(void) {
    static const char npy[] = "\x93NUMPY\x01\x00\x3c\x00"
                              "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n";
    static const char header[] =
        "{\"__metadata__\":{\"format\":\"pt\"},"
        "\"first\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[0,24]},"
        "\"second\":{\"dtype\":\"I16\",\"shape\":[2],\"data_offsets\":[24,28]}}";
    static const char index[] = "{\"weight_map\":{\"a\":\"a./b\",\"b\":\"c/.d/e\"}}";
    bool passed = survives("npy", try_npy, npy, sizeof npy - 1);
    passed &= survives("safetensors header", try_header, header, sizeof header - 1);
    passed &= survives("safetensors index", try_index, index, sizeof index - 1);
    return passed ? 0 : 1;
}
