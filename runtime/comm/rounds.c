/* Listing the messages of a collective through leaders, round by round.
 *
 * A round starts when the one before it has ended, with all its signatures matched. So a message
 * also vouches for every rank that its sender has heard from, and a result for all whose data is in
 * it. */
#include "comm/rounds.h"

#include "base/numbers.h"
#include "comm/leaders.h"

enum {
    TO_LEADER,
    SHARING_OUT,
    FOLDING,
    DOUBLING, /* and the next ones */
    UNFOLDING = DOUBLING + 32,
    IN_MPI,
    TOTALLING,
    FROM_LEADER,
    ROUNDS_OF_SLICE
};

/* Open MPI's Ibcast has the root send every copy, up to this many ranks. */
enum {
    MOST_FOR_LINEAR_IBCAST = 4
};

typedef struct builder {
    dt_rounds *rounds;
    const dt_team_call *call;
    const dt_team *team;
    int host;
    const int32_t *self;
    bool drops_empty; /* messages */
    bool met;         /* all leaders have compared their signatures */
    dt_status status;

    /* The slice that is being listed. Its sections follow each other. */
    int slice;
    size_t bytes;
    dt_byte_range *spans; /* by rank, where its section lies */
    size_t *bounds;       /* of the hosts' parts, in what leaders gather */
} builder;

static void add(builder *b, dt_message message) {
    dt_rounds *r = b->rounds;
    if (b->drops_empty && message.bytes == 0) {
        return;
    }
    message.round += b->slice * ROUNDS_OF_SLICE;
    message.count = message.count ? message.count : 1;
    bool sends = message.action == DT_SEND_GIVEN || message.action == DT_SEND_STAGED;
    for (int i = 0; i < message.count; i++) {
        *(sends ? &r->bytes_sent : &r->bytes_received) +=
            message.ranks[i] == *b->self ? 0 : (int64_t)message.bytes;
    }
    r->count +=
        !r->messages.count || r->messages.items[r->messages.count - 1].round != message.round;
    b->status = b->status == DT_OK ? DT_LIST_ADD(&r->messages, message) : b->status;
}

/* ---- Between leaders ---- */

/* The parts of the hosts from `first` up to `end`, or nothing of them if only signatures travel. */
static dt_byte_range parts(const builder *b, int first, int end, bool with_data) {
    const size_t *bounds = b->bounds;
    return with_data ? (dt_byte_range){bounds[first], bounds[end] - bounds[first]}
                     : (dt_byte_range){0};
}

static void add_span(builder *b, int round, dt_action action, int host, dt_byte_range span,
                     dt_byte_range gap) {
    gap.start -= gap.bytes ? span.start : gap.start;
    add(b, (dt_message){round, action, &b->team->leaders[host], .bytes = span.bytes - gap.bytes,
                        .at = span.start, .gap = gap});
}

/* Recursive doubling needs a power of two, so the first `extra` pairs of hosts fold into one each.
 * Of 6 hosts, 0 stands in for 1, and 2 for 3. Hosts 0, 2, 4 and 5 then take two rounds. */
static int unfolded(int number, int extra) {
    return number + (int)dt_min(number, extra);
}

static void gather_by_doubling(builder *b, bool with_data) {
    int hosts = b->team->host_count;
    int power = 1 << (31 - __builtin_clz((unsigned)hosts));
    int extra = hosts - power;
    int host = b->host;
    bool paired = host < 2 * extra;
    const dt_byte_range no_gap = {0};
    dt_byte_range all = parts(b, 0, hosts, with_data);
    dt_byte_range odd = paired ? parts(b, host | 1, (host | 1) + 1, with_data) : no_gap;
    if (paired && host % 2 == 1) {
        add_span(b, FOLDING, DT_SEND_STAGED, host - 1, odd, no_gap);
        add_span(b, UNFOLDING, DT_STAGE, host - 1, all, odd);
        return;
    }
    if (paired) {
        add_span(b, FOLDING, DT_STAGE, host + 1, odd, no_gap);
    }
    int number = paired ? host / 2 : host - extra;
    for (int width = 1, round = DOUBLING; width < power; width *= 2, round++) {
        int partner = unfolded(number ^ width, extra);
        int mine = number / width * width;
        int theirs = mine ^ width;
        add_span(b, round, DT_SEND_STAGED, partner,
                 parts(b, unfolded(mine, extra), unfolded(mine + width, extra), with_data), no_gap);
        add_span(b, round, DT_STAGE, partner,
                 parts(b, unfolded(theirs, extra), unfolded(theirs + width, extra), with_data),
                 no_gap);
    }
    if (paired) {
        add_span(b, UNFOLDING, DT_SEND_STAGED, host + 1, all, odd);
    }
}

/* MPI does not tell what it sends, so this counts as its default algorithms do. An all-gather sends
 * a part to every other rank, and a broadcast goes down a binomial tree. */
static void gather_in_mpi(builder *b, int root) {
    dt_rounds *r = b->rounds;
    int hosts = b->team->host_count;
    int64_t own = (int64_t)parts(b, b->host, b->host + 1, true).bytes;
    int64_t all = (int64_t)parts(b, 0, hosts, true).bytes;
    int messages = root < 0 ? hosts - 1 : 0;
    if (root >= 0) {
        int first = dt_hosts.of_rank[b->team->leaders[root]];
        int distance = (dt_hosts.of_rank[*b->self] - first + hosts) % hosts;
        for (int width = 1; distance + width < hosts; width *= 2) {
            messages += width > distance;
        }
    }
    r->calls_of_mpi++;
    r->messages_in_mpi += messages;
    r->bytes_sent += messages * (root < 0 ? own : all);
    r->bytes_received += all - own;
    add(b, (dt_message){IN_MPI, DT_CALL_MPI, .ranks = b->self, .bounds = b->bounds, .root = root});
}

/* Gives every leader all the parts between the bounds. MPI compares nothing, so the leaders must
 * have met before it is called. */
static void gather_parts(builder *b) {
    int hosts = b->team->host_count;
    size_t bytes = parts(b, 0, hosts, true).bytes;
    int root = -1;
    for (int host = 0; host < hosts; host++) {
        root = parts(b, host, host + 1, true).bytes == bytes ? host : root;
    }
    bool in_mpi = bytes > (size_t)hosts * DT_SMALL_BYTES && dt_leaders_can_carry(b->team) &&
                  (root < 0 || hosts > MOST_FOR_LINEAR_IBCAST);
    if (!in_mpi) {
        gather_by_doubling(b, true);
        return;
    }
    b->drops_empty = false;
    if (!b->met) {
        gather_by_doubling(b, false);
        b->met = true;
    }
    gather_in_mpi(b, root);
    b->drops_empty = b->call->broadcasts;
}

/* ---- A leader's whole part ---- */

static size_t aligned(size_t bytes) {
    return (bytes + 63) / 64 * 64;
}

static void reserve(builder *b, size_t bytes) {
    b->rounds->staging_bytes = (size_t)dt_max((int64_t)b->rounds->staging_bytes, (int64_t)bytes);
}

static void set_bounds_by_spans(builder *b) {
    for (int host = 0; host < b->team->host_count; host++) {
        b->bounds[host] = b->spans[b->team->starts[host]].start;
    }
    b->bounds[b->team->host_count] = b->bytes;
}

/* The slice's results are staged at `at`. */
static void hand_out(builder *b, size_t at) {
    const dt_team_call *call = b->call;
    for (int i = b->team->starts[b->host]; i < b->team->starts[b->host + 1]; i++) {
        dt_byte_range span =
            call->terms ? b->spans[dt_section_taken(call, i)] : (dt_byte_range){0, b->bytes};
        dt_byte_range gap = call->terms ? (dt_byte_range){0} : b->spans[i];
        add(b, (dt_message){FROM_LEADER, i == call->member.index ? DT_TAKE : DT_SEND_STAGED,
                            &b->team->ranks[i], .bytes = span.bytes - gap.bytes,
                            .at = at + span.start, .gap = gap});
    }
    reserve(b, at + b->bytes);
}

static void lead_gather(builder *b) {
    for (int i = b->team->starts[b->host]; i < b->team->starts[b->host + 1]; i++) {
        add(b, (dt_message){TO_LEADER, DT_STAGE, &b->team->ranks[i], .bytes = b->spans[i].bytes,
                            .at = b->spans[i].start});
    }
    set_bounds_by_spans(b);
    gather_parts(b);
    hand_out(b, 0);
}

static size_t widened(const builder *b, size_t bytes) {
    const dt_reduction_order *terms = b->call->terms;
    return bytes / (size_t)dt_dtype_size(terms->dtype) * (size_t)dt_dtype_size(terms->wide);
}

static void stage_subtotal(builder *b, size_t at) {
    int first = b->team->starts[b->host];
    add(b, (dt_message){TO_LEADER, DT_STAGE_SUBTOTAL, &b->team->ranks[first],
                        b->team->starts[b->host + 1] - first, b->bytes, .at = at});
}

/* Every leader gathers all the subtotals, or all the terms, and reduces them alike. */
static void lead_small_reduction(builder *b) {
    const dt_team *team = b->team;
    size_t *bounds = b->bounds;
    bool by_host = b->call->terms->by_host;
    size_t each = widened(b, b->bytes);
    for (int host = 0; host <= team->host_count; host++) {
        bounds[host] = each * (size_t)(by_host ? host : team->starts[host]);
    }
    if (by_host) {
        stage_subtotal(b, bounds[b->host]);
    }
    for (int i = team->starts[b->host]; !by_host && i < team->starts[b->host + 1]; i++) {
        add(b, (dt_message){TO_LEADER, DT_STAGE, &team->ranks[i], .bytes = each,
                            .at = each * (size_t)i});
    }
    gather_parts(b);
    size_t result = aligned(bounds[team->host_count]);
    add(b, (dt_message){TOTALLING, DT_STAGE_GATHERED, b->self, .bytes = each, .at = result});
    hand_out(b, result);
}

/* Each leader totals one share of the slice, so that it receives no more than one subtotal's
 * worth. The order of the sum is that of a small reduction. */
static void lead_large_reduction(builder *b) {
    int hosts = b->team->host_count;
    bool scatters = !b->call->taken;
    size_t size = (size_t)dt_dtype_size(b->call->terms->dtype);
    if (scatters) {
        set_bounds_by_spans(b);
    }
    for (int host = 0; !scatters && host <= hosts; host++) {
        b->bounds[host] = b->bytes / size * (size_t)host / (size_t)hosts * size;
    }
    size_t subtotal = aligned(b->bytes); /* after the result */
    reserve(b, subtotal + widened(b, b->bytes));
    stage_subtotal(b, subtotal);
    for (int host = 0; host < hosts; host++) {
        dt_byte_range share = parts(b, host, host + 1, true);
        dt_byte_range wide = {subtotal + widened(b, share.start), widened(b, share.bytes)};
        if (host == b->host) {
            add(b, (dt_message){SHARING_OUT, DT_STAGE_TOTAL, b->team->leaders, hosts, wide.bytes,
                                share.start, .own = wide.start});
        } else {
            add_span(b, SHARING_OUT, DT_SEND_STAGED, host, wide, (dt_byte_range){0});
        }
    }
    b->met = true;
    if (!scatters) {
        gather_parts(b);
    }
    hand_out(b, 0);
}

static void follow(builder *b) {
    const dt_team_call *call = b->call;
    const int32_t *leader = &b->team->leaders[b->host];
    size_t own = b->spans[dt_section_taken(call, call->member.index)].bytes;
    add(b, (dt_message){TO_LEADER, DT_SEND_GIVEN, leader, .bytes = call->terms ? b->bytes : own});
    add(b, (dt_message){FROM_LEADER, DT_TAKE, leader, .bytes = call->terms ? own : b->bytes - own});
}

/* ---- Slices ---- */

static size_t slice_start(const dt_rounds *rounds, int slice, size_t size) {
    enum {
        WIDEST_ELEMENT = 16
    };
    size_t share = size * (size_t)slice / (size_t)rounds->slices;
    return slice == rounds->slices ? size : share / WIDEST_ELEMENT * WIDEST_ELEMENT;
}

dt_byte_range dt_slice_of(const dt_rounds *rounds, int slice, size_t size) {
    if (rounds->slices == 1) {
        return (dt_byte_range){0, size};
    }
    size_t start = slice_start(rounds, slice, size);
    return (dt_byte_range){start, slice_start(rounds, slice + 1, size) - start};
}

static void list_slice(builder *b) {
    const dt_team_call *call = b->call;
    b->bytes = 0;
    for (int i = 0; i < b->team->size; i++) {
        b->spans[i] =
            (dt_byte_range){b->bytes, dt_slice_of(b->rounds, b->slice, call->sizes[i]).bytes};
        b->bytes += b->spans[i].bytes;
    }
    if (*b->self != b->team->leaders[b->host]) {
        follow(b);
        return;
    }
    b->bounds = b->rounds->bounds + (size_t)b->slice * ((size_t)b->team->host_count + 1);
    if (!call->terms) {
        lead_gather(b);
    } else if (call->terms->by_host && widened(b, b->bytes) > DT_SMALL_BYTES) {
        lead_large_reduction(b);
    } else {
        lead_small_reduction(b);
    }
}

dt_status dt_rounds_init(dt_rounds *rounds, const dt_team_call *call) {
    const dt_team *team = call->member.team;
    int64_t bytes = 0;
    for (int i = 0; i < team->size; i++) {
        bytes += (int64_t)call->sizes[i];
    }
    *rounds = (dt_rounds){.slices = (int)dt_max(dt_ceil_div(bytes, DT_SLICE_BYTES), 1)};
    rounds->bounds =
        calloc((size_t)rounds->slices * ((size_t)team->host_count + 1), sizeof(size_t));
    builder b = {rounds,
                 call,
                 team,
                 call->member.host,
                 &team->ranks[call->member.index],
                 .drops_empty = call->broadcasts};
    b.spans = calloc((size_t)team->size, sizeof *b.spans);
    b.status = rounds->bounds && b.spans ? DT_OK : dt_no_memory();
    for (; b.status == DT_OK && b.slice < rounds->slices; b.slice++) {
        list_slice(&b);
    }
    free(b.spans);
    return b.status;
}

void dt_rounds_destroy(dt_rounds *rounds) {
    free(rounds->messages.items);
    free(rounds->bounds);
}
