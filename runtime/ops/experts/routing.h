/* Where the rows of a mixture of experts lie. A token has a row for each expert that it chose, and
 * the rows are ordered by expert and then by token, in every layout. */
#ifndef DT_OPS_EXPERTS_ROUTING_H
#define DT_OPS_EXPERTS_ROUTING_H

#include "dispatch/chain.h"

typedef struct dt_routing {
    /* For each row, its token, and which of that token's choices it is. Both are cut so that
     * a row lies with its token. Making rows and adding them up is then local, and sending them to
     * their experts is an ordinary reshard. */
    dt_operand tokens;
    dt_operand choices;

    int64_t *ends; /* of each expert's rows, which the caller frees; NULL inside dt.capture */
} dt_routing;

/* `ids` is [tokens, k], and is cut only on dim 0. The ranks exchange their counts, so the host
 * waits for the device, unless it has read these ids before. A dry run, and a rank outside the
 * mesh, take the experts to be chosen evenly. */
dt_routing dt_route_tokens(dt_chain *c, dt_operand ids, int64_t experts);

/* A program has fixed sizes and reads nothing on the host. So inside dt.capture, this refuses
 * tokens or experts whose dim 0 is cut, and a GPU. */
dt_status dt_check_routing_is_recordable(const dt_spec *spec);

/* Whether this rank can read a tensor's values. */
bool dt_has_values(const dt_spec *spec);

/* A new tensor with this rank's piece from the host, if it has values. */
dt_operand dt_chain_upload(dt_chain *c, const dt_spec *draft, const void *piece, uint64_t identity);

/* Changes the layout of rows so that each lies with its expert, on the axes that cut dim 0 of
 * `experts`. On the others it stays where it is. */
dt_status dt_lay_with_experts(dt_spec *rows, const dt_spec *experts, const int64_t *ends);

#endif
