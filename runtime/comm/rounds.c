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
    FROM_LEADER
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
    dt_status status;
} builder;

static void add(builder *b, dt_message message) {
    dt_rounds *r = b->rounds;
    if (b->drops_empty && message.bytes == 0) {
        return;
    }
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
static dt_span parts(const builder *b, int first, int end, bool with_data) {
    const size_t *bounds = b->rounds->bounds;
    return with_data ? (dt_span){bounds[first], bounds[end] - bounds[first]} : (dt_span){0};
}

static void add_span(builder *b, int round, dt_action action, int host, dt_span span, dt_span gap) {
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
    const dt_span no_gap = {0};
    dt_span all = parts(b, 0, hosts, with_data);
    dt_span odd = paired ? parts(b, host | 1, (host | 1) + 1, with_data) : no_gap;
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
static void gather_in_mpi(builder *b) {
    dt_rounds *r = b->rounds;
    int hosts = b->team->host_count;
    int64_t own = (int64_t)parts(b, b->host, b->host + 1, true).bytes;
    int64_t all = (int64_t)parts(b, 0, hosts, true).bytes;
    if (r->root < 0) {
        r->messages_in_mpi = hosts - 1;
    } else {
        int root = dt_hosts.of_rank[b->team->leaders[r->root]];
        int distance = (dt_hosts.of_rank[*b->self] - root + hosts) % hosts;
        for (int width = 1; distance + width < hosts; width *= 2) {
            r->messages_in_mpi += width > distance;
        }
    }
    r->bytes_sent += r->messages_in_mpi * (r->root < 0 ? own : all);
    r->bytes_received += all - own;
    add(b, (dt_message){IN_MPI, DT_CALL_MPI, .ranks = b->self});
}

/* Gives every leader all the parts between the bounds. Before MPI is called, all leaders must have
 * `met`, by comparing their signatures. */
static void gather_parts(builder *b, bool met) {
    dt_rounds *r = b->rounds;
    int hosts = b->team->host_count;
    size_t bytes = parts(b, 0, hosts, true).bytes;
    for (int host = 0; host < hosts; host++) {
        r->root = parts(b, host, host + 1, true).bytes == bytes ? host : r->root;
    }
    bool in_mpi = bytes > (size_t)hosts * DT_SMALL_BYTES &&
                  dt_leaders_can_carry(b->team, r->bounds[hosts]) &&
                  (r->root < 0 || hosts > MOST_FOR_LINEAR_IBCAST);
    if (!in_mpi) {
        gather_by_doubling(b, true);
        return;
    }
    b->drops_empty = false;
    if (!met) {
        gather_by_doubling(b, false);
    }
    gather_in_mpi(b);
    b->drops_empty = b->call->broadcasts;
}

/* ---- A leader's whole part ---- */

static size_t aligned(size_t bytes) {
    return (bytes + 63) / 64 * 64;
}

static void set_bounds_by_spans(builder *b) {
    for (int host = 0; host < b->team->host_count; host++) {
        b->rounds->bounds[host] = b->call->spans[b->team->starts[host]].start;
    }
    b->rounds->bounds[b->team->host_count] = b->call->bytes;
}

/* The stream of results is staged at `at`. */
static void hand_out(builder *b, size_t at) {
    const dt_team_call *call = b->call;
    for (int i = b->team->starts[b->host]; i < b->team->starts[b->host + 1]; i++) {
        dt_span span = call->terms ? call->spans[i] : (dt_span){0, call->bytes};
        dt_span gap = call->terms ? (dt_span){0} : call->spans[i];
        add(b, (dt_message){FROM_LEADER, i == call->member.index ? DT_TAKE : DT_SEND_STAGED,
                            &b->team->ranks[i], .bytes = span.bytes - gap.bytes,
                            .at = at + span.start, .gap = gap});
    }
    b->rounds->staging_bytes = at + call->bytes;
}

static void lead_gather(builder *b) {
    for (int i = b->team->starts[b->host]; i < b->team->starts[b->host + 1]; i++) {
        dt_span span = b->call->spans[i];
        add(b, (dt_message){TO_LEADER, DT_STAGE, &b->team->ranks[i], .bytes = span.bytes,
                            .at = span.start});
    }
    set_bounds_by_spans(b);
    gather_parts(b, false);
    hand_out(b, 0);
}

static size_t widened(const builder *b, size_t bytes) {
    const dt_reduction_order *terms = b->call->terms;
    return bytes / (size_t)dt_dtype_size(terms->dtype) * (size_t)dt_dtype_size(terms->wide);
}

static void stage_subtotal(builder *b, size_t at) {
    int first = b->team->starts[b->host];
    add(b, (dt_message){TO_LEADER, DT_STAGE_SUBTOTAL, &b->team->ranks[first],
                        b->team->starts[b->host + 1] - first, b->call->bytes, .at = at});
}

/* Every leader gathers all the subtotals, or all the terms, and reduces them alike. */
static void lead_small_reduction(builder *b) {
    const dt_team *team = b->team;
    size_t *bounds = b->rounds->bounds;
    bool by_host = b->call->terms->by_host;
    size_t each = widened(b, b->call->bytes);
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
    gather_parts(b, false);
    size_t result = aligned(bounds[team->host_count]);
    add(b, (dt_message){TOTALLING, DT_STAGE_GATHERED, b->self, .bytes = each, .at = result});
    hand_out(b, result);
}

/* Each leader totals one share of the stream, so that it receives no more than one subtotal's
 * worth. The order of the sum is that of a small reduction. */
static void lead_large_reduction(builder *b) {
    const dt_team_call *call = b->call;
    int hosts = b->team->host_count;
    size_t *bounds = b->rounds->bounds;
    size_t size = (size_t)dt_dtype_size(call->terms->dtype);
    if (call->scatters) {
        set_bounds_by_spans(b);
    }
    for (int host = 0; !call->scatters && host <= hosts; host++) {
        bounds[host] = call->bytes / size * (size_t)host / (size_t)hosts * size;
    }
    size_t subtotal = aligned(call->bytes); /* after the result */
    stage_subtotal(b, subtotal);
    for (int host = 0; host < hosts; host++) {
        dt_span share = parts(b, host, host + 1, true);
        dt_span wide = {subtotal + widened(b, share.start), widened(b, share.bytes)};
        if (host == b->host) {
            add(b, (dt_message){SHARING_OUT, DT_STAGE_TOTAL, b->team->leaders, hosts, wide.bytes,
                                share.start, .own = wide.start});
        } else {
            add_span(b, SHARING_OUT, DT_SEND_STAGED, host, wide, (dt_span){0});
        }
    }
    if (!call->scatters) {
        gather_parts(b, true);
    }
    hand_out(b, 0);
    b->rounds->staging_bytes = subtotal + widened(b, call->bytes);
}

static void follow(builder *b) {
    const dt_team_call *call = b->call;
    const int32_t *leader = &b->team->leaders[b->host];
    size_t own = call->spans[call->member.index].bytes;
    add(b,
        (dt_message){TO_LEADER, DT_SEND_GIVEN, leader, .bytes = call->terms ? call->bytes : own});
    add(b,
        (dt_message){FROM_LEADER, DT_TAKE, leader, .bytes = call->terms ? own : call->bytes - own});
}

dt_status dt_rounds_init(dt_rounds *rounds, const dt_team_call *call) {
    const dt_team *team = call->member.team;
    builder b = {rounds,           call, team, call->member.host, &team->ranks[call->member.index],
                 call->broadcasts, DT_OK};
    *rounds = (dt_rounds){.root = -1};
    if (*b.self != team->leaders[b.host]) {
        follow(&b);
        return b.status;
    }
    rounds->bounds = calloc((size_t)team->host_count + 1, sizeof *rounds->bounds);
    if (!rounds->bounds) {
        return dt_no_memory();
    }
    if (!call->terms) {
        lead_gather(&b);
    } else if (call->terms->by_host && widened(&b, call->bytes) > DT_SMALL_BYTES) {
        lead_large_reduction(&b);
    } else {
        lead_small_reduction(&b);
    }
    return b.status;
}

void dt_rounds_destroy(dt_rounds *rounds) {
    free(rounds->messages.items);
    free(rounds->bounds);
}
