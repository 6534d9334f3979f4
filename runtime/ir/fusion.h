/* A fusion: several kernels of a program as one instruction, which gives the same bits.
 *
 * Its members are element-wise, apart from at most one product, norm or reduction: its core. The
 * others become a fused map (device/fused.h), which is the core's prologue or its epilogue. What
 * they pass to each other takes no memory, unless a later instruction needs it. */
#ifndef DT_IR_FUSION_H
#define DT_IR_FUSION_H

#include "device/fused.h"
#include "ir/program.h"

enum {
    DT_MOST_MEMBERS = DT_FUSED_STEPS + 1
};

/* An instruction that may be fused. */
typedef struct dt_fusible {
    dt_instruction instruction;
    int64_t position; /* that it had in the program */
    unsigned sides;   /* of a core: DT_PROLOGUE, DT_EPILOGUE or both; otherwise 0 */

    /* What an element-wise one asks of its device. The first array is the result. */
    dt_formula formula;
    dt_dtype math;
    int array_count;
    dt_array arrays[4];
    int views[4];            /* the instruction's that each lies on, or -1 for an immediate */
    dt_element constants[4]; /* the immediates, in `math` */
} dt_fusible;

/* Sets *fusible to NULL if it cannot be fused. The caller frees it. */
dt_status dt_find_fusible(const dt_program *program, int64_t position, dt_fusible **fusible);

/* Makes one instruction of members that are in the program's order. `needed` says of each buffer
 * whether anything after them may use it. If they do not fit together, the work gets no `run`.
 * Otherwise the caller frees its details. */
typedef bool dt_is_needed(const void *context, int32_t buffer);
dt_status dt_make_fusion(const dt_program *program, dt_fusible *const *members, int count,
                         dt_is_needed *needed, const void *context, dt_instruction *fused);

/* The name of a member of a fusion; NULL past the last, and for any other work. */
const char *dt_fused_name(const dt_work *work, int member);

#endif
