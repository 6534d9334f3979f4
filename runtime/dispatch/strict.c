/* While an op runs, each of its transfers is shown here before it starts. The verdict comes from
 * the two specs alone, so all ranks reach it together, also those that would have sent nothing. */
#include "dispatch/strict.h"

#include <inttypes.h>

#include "base/context.h"
#include "cost/cost.h"
#include "dispatch/decide.h"
#include "layout/sizes.h"
#include "reshard/route.h"
#include "tensor/coherence.h"

static const dt_call *running;
static int first_movable; /* 1 for a call in place: a write to a copy of its target would be lost */

bool dt_op_asks_to_move(const dt_op *op) {
    static const char *const names[] = {"redistribute", "unshard", "moe_dispatch", "moe_combine"};
    for (int i = 0; i < DT_COUNT(names); i++) {
        if (strcmp(op->name, names[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* ---- The message ---- */

static const dt_spec *distributed_at(int position) {
    const dt_tensor *tensor = running->arguments[position].tensor;
    return tensor && tensor->spec->mesh ? tensor->spec : NULL;
}

/* An entry of a list has no name of its own. */
static dt_text name_at(int position) {
    dt_text text = {""};
    int count = running->op->parameter_count;
    if (position < count) {
        dt_text_add(&text, "%s", running->op->parameters[position].name);
    } else {
        dt_text_add(&text, "tensors[%d]", position - count + 1);
    }
    return text;
}

static dt_text operands_text(void) {
    dt_text text = {""};
    for (int i = 0; i < running->count; i++) {
        if (distributed_at(i)) {
            dt_text_add(&text, "%s%s is %s", text.chars[0] ? ", " : "", name_at(i).chars,
                        dt_placements_text(distributed_at(i)).chars);
        }
    }
    return text;
}

static void add_placement_code(dt_text *text, dt_placement placement) {
    if (placement.kind == DT_PARTIAL) {
        dt_text_add(text, "dt.Partial(\"%s\")", dt_reduction_name(placement.reduction));
        return;
    }
    dt_text name = dt_placement_text(placement);
    if (placement.kind != DT_SIZED_SHARD) {
        dt_text_add(text, "dt.%s", name.chars);
        return;
    }
    const dt_size_list *list = dt_sizes_of(placement.sizes);
    dt_text_add(text, "dt.%.*s{sizes = {", (int)strcspn(name.chars, "=") - (int)strlen("sizes"),
                name.chars);
    for (int i = 0; i < list->count; i++) {
        dt_text_add(text, "%s%" PRId64, i ? ", " : "", list->starts[i + 1] - list->starts[i]);
    }
    dt_text_add(text, "}})");
}

/* Sizes make a long list that suits one number of ranks, so an operand that has them is named. */
static void add_placements_code(dt_text *text, const dt_spec *goal) {
    for (int i = 0; dt_axes_of_kind(goal, DT_SIZED_SHARD) && i < running->count; i++) {
        const dt_spec *model = distributed_at(i);
        if (model && memcmp(model->placements, goal->placements, sizeof goal->placements) == 0) {
            dt_text_add(text, "(%s.placements)", name_at(i).chars);
            return;
        }
    }
    for (int axis = 0; axis < dt_spec_axes(goal); axis++) {
        dt_text_add(text, "%s", axis ? ", " : " {");
        add_placement_code(text, goal->placements[axis]);
    }
    dt_text_add(text, "}");
}

/* Adds the Lua code that moves an operand, unless that would move nothing. */
static void advise(dt_text *advice, int position, const dt_spec *goal) {
    double seconds = 0;
    if (dt_cost_reshard(distributed_at(position), goal, &seconds) != DT_OK || seconds == 0) {
        return;
    }
    dt_text_add(advice, "%s%s:redistribute", advice->chars[0] ? " and " : "",
                name_at(position).chars);
    add_placements_code(advice, goal);
}

/* A primitive has decided where all its operands go. */
static void advise_as_decided(dt_text *advice) {
    const dt_decision *decision;
    if (running->op->compose || running->op->write ||
        dt_decide(running, first_movable, &decision) != DT_OK ||
        (first_movable && !decision->in_place)) {
        return;
    }
    for (int i = first_movable; i < running->count; i++) {
        if (distributed_at(i)) {
            advise(advice, i, decision->inputs[i]);
        }
    }
}

/* A composite moves an operand, or something that it has made of one in the same layout. */
static void advise_as_moved(dt_text *advice, const dt_spec *from, const dt_spec *to) {
    bool is_layout = to->mesh == from->mesh && !dt_has_margins(to);
    for (int i = first_movable; is_layout && i < running->count; i++) {
        dt_spec goal = *to;
        dt_spec like = *from;
        const dt_spec *interned;
        goal.dtype = like.dtype = distributed_at(i) ? distributed_at(i)->dtype : from->dtype;
        if (dt_spec_intern(&like, &interned) == DT_OK && interned == distributed_at(i)) {
            advise(advice, i, &goal);
        }
    }
}

/* Nothing need cross a mesh axis on which the operands are whole. */
static void advise_replicas(dt_text *advice, const dt_spec *from, const dt_spec *to) {
    unsigned axes = from->mesh == to->mesh ? 0 : ~0U;
    for (int axis = 0; axis < dt_spec_axes(from); axis++) {
        dt_placement had = from->placements[axis];
        bool shifted =
            dt_is_sharded(had) && (dt_has_margin(from, had.dim) || dt_has_margin(to, had.dim));
        axes |= (unsigned)(shifted || !dt_same_placement(had, to->placements[axis])) << axis;
    }
    for (int i = first_movable; i < running->count; i++) {
        if (distributed_at(i)) {
            dt_spec goal = dt_spec_replicated(distributed_at(i), axes);
            advise(advice, i, &goal);
        }
    }
}

/* `cause` is NULL if the operands' layouts are the cause. */
static dt_status refuse(const dt_spec *from, const dt_spec *to, const char *cause) {
    dt_text advice = {""};
    if (!cause) {
        advise_as_decided(&advice);
    }
    if (!cause && !advice.chars[0]) {
        advise_as_moved(&advice, from, to);
    }
    if (!cause && !advice.chars[0]) {
        advise_replicas(&advice, from, to);
    }
    return dt_invalid("would communicate inside dt.strict (%s of %s %s, %s to %s), since %s. "
                      "%s%s%s the op inside dt.lenient",
                      dt_route_name(from, to), dt_dtype_name(from->dtype),
                      dt_shape_text_of(from).chars, dt_placements_text(from).chars,
                      dt_placements_text(to).chars, cause ? cause : operands_text().chars,
                      advice.chars[0] ? "Pass it " : "", advice.chars,
                      advice.chars[0] ? ", or call" : "Call");
}

/* ---- The check ---- */

static dt_status check_move(const dt_spec *from, const dt_spec *to, const char *cause) {
    double seconds = 0;
    DT_TRY(from != to && from->mesh && to->mesh ? dt_cost_reshard(from, to, &seconds) : DT_OK);
    return seconds > 0 ? refuse(from, to, cause) : DT_OK;
}

/* An evictable mirror is filled again because FSDP has asked for it. */
static dt_status check_transfer(const dt_tensor *from, const dt_tensor *to) {
    const dt_mirror *mirror = to->storage->mirror;
    if (!mirror || to->spec != mirror->spec || from->storage != mirror->base->storage) {
        return check_move(from->spec, to->spec, NULL);
    }
    return mirror->evictable ? DT_OK
                             : check_move(from->spec, to->spec,
                                          "it reads a view that holds data from other ranks, and "
                                          "the view's base has changed");
}

/* A write is copied back to a mirror's base afterwards, when it would be too late to refuse. */
static dt_status check_target(const dt_tensor *target) {
    for (; target && target->storage->mirror; target = target->storage->mirror->base) {
        const dt_mirror *mirror = target->storage->mirror;
        DT_TRY(check_move(mirror->spec, mirror->base->spec,
                          "it writes to a view whose base lies on other ranks"));
    }
    return DT_OK;
}

dt_status dt_dispatch_strictly(const dt_call *call, dt_tensor **results) {
    int strict = dt_context.strict;
    dt_status status = DT_OK;
    dt_context.strict = 0;
    if (strict == dt_context.backward_depth + 1 && !dt_op_asks_to_move(call->op)) {
        running = call;
        first_movable = !results;
        dt_context.observers.transfer = check_transfer;
        status = results ? DT_OK : check_target(call->arguments[0].tensor);
    }
    if (status == DT_OK) {
        status = results ? dt_dispatch(call, results) : dt_dispatch_in_place(call);
    }
    dt_context.observers.transfer = NULL;
    dt_context.strict = strict;
    return status;
}
