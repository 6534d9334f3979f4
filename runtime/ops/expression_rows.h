/* Rows that are written as expressions (see dispatch/expression.h). This is a whole op:
 *
 *     {DT_OF_X(softsign, dt_floating_typing, "x / (1 + |x|)."),
 *      .value = "x / (1 + abs(x))"}
 *
 * The operands reach the expression as tensors of the math dtype, with no Partial axes, and its
 * value is cast to the result's dtype. So half types are rounded once. Beside the parameters, it
 * may name `is_bool`, `is_float`, `is_complex` and `epsilon` of the math dtype, and `largest`,
 * which is the result's largest finite float. */
#ifndef DT_OPS_EXPRESSION_ROWS_H
#define DT_OPS_EXPRESSION_ROWS_H

#include "dispatch/expression.h"
#include "dispatch/steps.h"
#include "ops/promotion.h"

typedef struct dt_expression_row {
    dt_op op;          /* a parameter "reduction" reduces the value: see DT_LOSS_REDUCTION */
    const char *value; /* NULL for a primitive, which names a formula of the device */

    /* By operand, in terms of the parameters, `grad` and `result`. Only what they name is saved.
     * Without them the value is differentiated through its steps. That is wrong if a branch of
     * `where` can be infinite or NaN where it is not taken. */
    const char *gradients[3];
} dt_expression_row;

#define DT_ROW(row, rule, text, ...)                        \
    .op.name = #row, .op.typing = (rule), .op.doc = (text), \
    .op.parameters = DT_PARAMETERS(__VA_ARGS__)
#define DT_OF_X(row, rule, text) DT_ROW(row, rule, text, DT_OPERAND("x"))
#define DT_OF_X_AND_Y(row, rule, text) DT_ROW(row, rule, text, DT_OPERAND("x"), DT_OPERAND("y"))
#define DT_IN_PLACE .op.in_place = true
#define DT_ALSO(names) .op.aliases = (names)

/* The operands of an element-wise row broadcast, and are first moved to one layout. */
void dt_add_expression_rows(const char *family, dt_expression_row *rows, int count,
                            bool elementwise);

#define DT_EXPRESSION_OPS(family, rows)                                   \
    __attribute__((constructor)) static void add_##rows##_of_text(void) { \
        dt_add_expression_rows(family, rows, DT_COUNT(rows), false);      \
    }
#define DT_ELEMENTWISE_OPS(family, rows)                                  \
    __attribute__((constructor)) static void add_##rows##_of_text(void) { \
        dt_add_expression_rows(family, rows, DT_COUNT(rows), true);       \
    }

/* The kernel of an element-wise primitive, which applies the row's formula. */
dt_status dt_map_formula(dt_launch *work);

/* ---- What losses share ---- */

enum {
    DT_LOSS_MEAN,
    DT_LOSS_SUM,
    DT_LOSS_NONE,
    DT_LOSS_BATCH_MEAN /* the sum, divided by the size of dim 0 */
};

#define DT_LOSS_REDUCTION DT_CHOICE("reduction", .keyword = true, .choices = "mean|sum|none")

/* Applies the call's "reduction". A reduced loss is replicated. */
dt_operand dt_chain_reduce_loss(dt_chain *c, const dt_call *call, dt_operand losses);

#endif
