/* The connectionist temporal classification (CTC) loss. It is the forward algorithm, a few ops for
 * each time step, and is differentiated through those. No length is read on the host.
 *
 * A sample with the labels a and b has the states blank, a, blank, b, blank. For each state,
 * `paths` holds the log-probability of all the ways to be in it by now. */
#include "ops/blocks.h"
#include "ops/expression_rows.h"

enum {
    LOG_PROBABILITIES,
    TARGETS,
    INPUT_LENGTHS,
    TARGET_LENGTHS
};

/* For "no way". It is finite, since logaddexp of two -infinities has no gradient. */
#define NEVER (-1e30)

typedef struct batch {
    dt_operand logs;    /* [time, batch, classes] */
    dt_operand steps;   /* [batch, 1], the input lengths */
    dt_operand lengths; /* [batch, 1], of the targets */
    dt_operand blank;
} batch;

static dt_status check(const dt_call *call) {
    const dt_spec *logs = dt_input(call, LOG_PROBABILITIES);
    const dt_spec *targets = dt_input(call, TARGETS);
    DT_TRY(dt_check_mesh(call));
    DT_TRY(dt_check_floats(logs));
    int64_t samples = logs->ndim == 3 ? logs->shape[1] : 1;
    if (logs->ndim < 2 || logs->ndim > 3 || targets->ndim < 1 || targets->ndim > 2 ||
        (targets->ndim == 2 && targets->shape[0] != samples)) {
        return dt_invalid(
            "shapes %s and %s do not fit; they need to be [time, batch, classes], and "
            "[batch, labels] or all the labels in a row",
            dt_shape_text_of(logs).chars, dt_shape_text_of(targets).chars);
    }
    for (int i = TARGETS; i <= TARGET_LENGTHS; i++) {
        const dt_spec *spec = dt_input(call, i);
        DT_TRY(dt_check_ids(spec));
        if (i > TARGETS && (spec->ndim > 1 || dt_facts(spec)->numel != samples)) {
            return dt_invalid("%s needs an entry for each sample, so shape %s, not %s",
                              call->op->parameters[i].name, dt_shape_text(1, &samples).chars,
                              dt_shape_text_of(spec).chars);
        }
    }
    int64_t blank = dt_integer_of(call, "blank");
    int64_t classes = logs->shape[logs->ndim - 1];
    return blank >= 0 && blank < classes ? DT_OK
                                         : dt_invalid("blank, %g, is not among the %g classes",
                                                      (double)blank, (double)classes);
}

/* 0, 1, 2, ... as one row. */
static dt_operand positions(dt_chain *c, const dt_call *call, int64_t count) {
    const dt_spec *like = dt_input(call, LOG_PROBABILITIES);
    dt_spec row = {.mesh = like->mesh, .device = like->device, .ndim = 2, .shape = {1, count}};
    return dt_chain_arange(c, &row, 1, 0, 1);
}

/* The class of each state, as [batch, states]. A length past the targets makes a bad id. */
static dt_operand classes_of_states(dt_chain *c, const dt_call *call, batch b, dt_operand states) {
    const dt_spec *spec = dt_input(call, TARGETS);
    dt_operand targets = dt_chain_cast(c, call->arguments[TARGETS], DT_INT64);
    dt_operand padded = dt_whole(spec->ndim == 2);
    dt_operand empty = dt_whole(dt_facts(spec)->numel == 0);
    dt_operand lengths = b.lengths;
    dt_operand blank = b.blank;
    return DT_EVALUATE(c,
                       "is_label = remainder(states, 2) == 1 & states < 2 * lengths;"
                       "start = padded ? 0 : cumsum(lengths, 0) - lengths;"
                       "at = where(is_label, start + floor_divide(states, 2), 0);"
                       "found = empty ? blank : padded ? gather(targets, 1, at)"
                       "      : squeeze(embedding(at, unsqueeze(targets, 1)), -1);"
                       "where(is_label, found, blank)",
                       states, targets, padded, empty, lengths, blank);
}

/* Each state gets the value of the one `distance` before it. */
static dt_operand from_before(dt_chain *c, dt_operand x, int64_t distance, dt_scalar otherwise) {
    dt_operand margin = dt_chain_margin(c, x, 1, distance, otherwise);
    return dt_chain_slice(c, dt_chain_cat(c, margin, x, 1), 1, 0, -distance);
}

/* `emitted` is [time, batch, states]. A path stays, moves on, or skips a blank between two labels
 * that differ. */
static dt_operand follow_paths(dt_chain *c, batch b, dt_operand paths, dt_operand emitted,
                               dt_operand may_skip) {
    dt_operand steps = b.steps;
    dt_operand never = dt_number(NEVER);
    for (int64_t t = 0; c->status == DT_OK && t < emitted.tensor->spec->shape[0]; t++) {
        dt_chain own = {0};
        dt_operand time = dt_whole(t);
        dt_operand moved = from_before(&own, paths, 1, never.scalar);
        dt_operand skipped = from_before(&own, paths, 2, never.scalar);
        dt_operand next = DT_EVALUATE(
            &own,
            "ways = logaddexp(logaddexp(paths, moved), where(may_skip, skipped, never));"
            "where(time < steps, ways + select(emitted, 0, time), paths)",
            paths, moved, skipped, may_skip, never, emitted, time, steps);
        dt_tensor *made = NULL;
        dt_status status = dt_chain_end(&own, next, &made);
        dt_chain_drop(c, paths);
        paths = dt_chain_adopt(c, status, &made);
    }
    return paths;
}

/* The loss of each sample, as [batch, 1]. With all labels in a row, none of which is known to end
 * anywhere, a sample still cannot have more labels than time steps and be possible. */
static dt_operand losses_of(dt_chain *c, const dt_call *call, batch b) {
    const dt_spec *targets = dt_input(call, TARGETS);
    int64_t time = dt_input(call, LOG_PROBABILITIES)->shape[0];
    int64_t labels = dt_min(targets->shape[targets->ndim - 1], time) + 1;
    dt_operand states = positions(c, call, 2 * labels);
    dt_operand classes = classes_of_states(c, call, b, states);
    dt_operand may_skip = DT_DO(c, "ne", classes, from_before(c, classes, 2, b.blank.scalar));
    dt_operand ids = DT_DO(c, "expand", classes, DT_INTS(time, -1, -1));
    dt_operand emitted = dt_chain_reduce_partials(c, DT_DO(c, "gather", b.logs, dt_whole(2), ids));
    dt_operand lengths = b.lengths;
    dt_operand never = dt_number(NEVER);
    dt_operand dtype = dt_whole(dt_math_dtype(dt_input(call, LOG_PROBABILITIES)->dtype));
    dt_operand paths = DT_EVALUATE(c, "to(states + 0 * lengths > 0, dtype) * never", states,
                                   lengths, dtype, never);
    paths = follow_paths(c, b, paths, DT_DO(c, "clamp_min", emitted, never), may_skip);
    return DT_EVALUATE(c,
                       "is_last = states == 2 * lengths | states == 2 * lengths - 1;"
                       "-logsumexp(where(is_last, paths, never), [1], 1)",
                       states, lengths, paths, never);
}

/* PyTorch's gradient is that of the logits behind a log_softmax: it has the probabilities added,
 * which that op's derivative takes off again. This term is 0, and has that gradient. */
static dt_operand probabilities_term(dt_chain *c, const dt_call *call, batch b) {
    dt_operand times = positions(c, call, dt_input(call, LOG_PROBABILITIES)->shape[0]);
    dt_operand logs = b.logs;
    dt_operand steps = b.steps;
    return DT_EVALUATE(c,
                       "used = unsqueeze(transpose(times < steps, 0, 1), -1);"
                       "total = sum(sum(exp(where(used, logs, -inf)), [2], 1), [0]);"
                       "total - detach(total)",
                       times, logs, steps);
}

static dt_operand column(dt_chain *c, dt_operand lengths, int64_t count) {
    lengths = dt_chain_cast(c, dt_chain_reduce_partials(c, lengths), DT_INT64);
    return DT_DO(c, "reshape", lengths, DT_INTS(count, 1));
}

static dt_status ctc_loss(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, LOG_PROBABILITIES);
    DT_TRY(check(call));
    int64_t samples = spec->ndim == 3 ? spec->shape[1] : 1;
    dt_chain c = {0};
    batch b = {.blank = *dt_argument_of(call, "blank")};
    b.logs = dt_chain_widen(&c, dt_chain_reduce_partials(&c, call->arguments[LOG_PROBABILITIES]));
    b.logs = spec->ndim == 3 ? b.logs : DT_DO(&c, "unsqueeze", b.logs, dt_whole(1));
    b.steps = column(&c, call->arguments[INPUT_LENGTHS], samples);
    b.lengths = column(&c, call->arguments[TARGET_LENGTHS], samples);
    dt_operand loss = losses_of(&c, call, b);
    loss = DT_DO(&c, "add", loss, probabilities_term(&c, call, b));
    dt_operand impossible = dt_number(dt_integer_of(call, "zero_infinity") ? 0 : INFINITY);
    dt_operand by_label = dt_whole(dt_integer_of(call, "reduction") == DT_LOSS_MEAN);
    dt_operand time = dt_whole(spec->shape[0]);
    dt_operand steps = b.steps;
    dt_operand lengths = b.lengths;
    loss = DT_EVALUATE(&c,
                       "is_bad = steps < 0 | steps > time | lengths < 0;"
                       "own = where(is_bad, nan, where(loss > 1e29, impossible, loss));"
                       "by_label ? own / maximum(lengths, 1) : own",
                       loss, impossible, by_label, time, steps, lengths);
    loss = dt_chain_reduce_loss(&c, call, dt_chain_reshape(&c, loss, spec->ndim - 2, &samples));
    return dt_chain_end(&c, dt_chain_cast(&c, loss, spec->dtype), result);
}

static dt_op rows[] = {
    {.name = "ctc_loss",
     .doc = "-log of the probability of all the alignments that spell each target. The mean first "
            "divides each loss by its target's length. A length that is negative, or longer than "
            "the time, gives NaN.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("log_probabilities", .doc = "[time, batch, classes], from `log_softmax`"),
         DT_TENSOR("targets",
                   .doc = "[batch, labels] with any padding, or all the labels in a row"),
         DT_TENSOR("input_lengths", .doc = "[batch]"),
         DT_TENSOR("target_lengths", .doc = "[batch]"), DT_INTEGER("blank", .keyword = true),
         DT_LOSS_REDUCTION,
         DT_BOOLEAN("zero_infinity", .keyword = true,
                    .doc = "whether a target that is too long for its input has a loss of 0")),
     .compose = ctc_loss},
};

DT_OPS("loss", rows)
