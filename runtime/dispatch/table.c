/* The rows of the op table, by name. */
#include "dispatch/op.h"

enum {
    BUCKETS = 512
};

static dt_op *buckets[BUCKETS];

static int bucket_of(const char *name) {
    unsigned hash = 0;
    for (; *name; name++) {
        hash = hash * 31 + (unsigned char)*name;
    }
    return (int)(hash % BUCKETS);
}

void dt_add_ops(const char *family, dt_op *rows, int count) {
    for (dt_op *op = rows; op < rows + count; op++) {
        op->family = family;
        while (op->parameters[op->parameter_count].name) {
            op->parameter_count++;
        }
        op->result_count = 1;
        while (op->result_count < DT_MAX_RESULTS && op->results[op->result_count].name) {
            op->result_count++;
        }
        op->next = buckets[bucket_of(op->name)];
        buckets[bucket_of(op->name)] = op;
    }
}

const dt_op *dt_op_find(const char *name) {
    const dt_op *op = buckets[bucket_of(name)];
    while (op && op->name != name && strcmp(op->name, name) != 0) {
        op = op->next;
    }
    return op;
}

const dt_op *dt_op_next(const dt_op *op) {
    int bucket = op ? bucket_of(op->name) + 1 : 0;
    op = op ? op->next : NULL;
    while (!op && bucket < BUCKETS) {
        op = buckets[bucket++];
    }
    return op;
}
