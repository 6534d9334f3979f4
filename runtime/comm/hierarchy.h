/* Hierarchical collectives: running rounds as a chain of signed exchanges, one for each.
 * To its owner, such a collective is over when the last of those is. */
#ifndef DT_COMM_HIERARCHY_H
#define DT_COMM_HIERARCHY_H

#include "comm/exchange.h"
#include "comm/rounds.h"

/* The owner's data. Each is called for the next bytes of a section, which are whole elements. */
typedef struct dt_stream {
    dt_status (*give)(void *context, int section, dt_byte_range span, void *chunk);
    dt_status (*take)(void *context, int section, dt_byte_range span, const void *chunk);
    void *context;
} dt_stream;

typedef struct dt_hierarchical dt_hierarchical;

/* Does everything that can run out of memory. The call, the signature's text and the stream's
 * context must last. */
dt_status dt_hierarchical_prepare(const dt_team_call *call, const dt_signature *signature,
                                  dt_stream stream, dt_hierarchical **result);

/* Posts all rounds, to follow `after` unless that is NULL, and gives the last. */
const dt_exchange *dt_hierarchical_post(dt_hierarchical *collective, const dt_exchange *after);

const dt_rounds *dt_hierarchical_rounds(const dt_hierarchical *collective);

/* Accepts NULL. As for an exchange, call this only when it is finished or a wait has failed. */
void dt_hierarchical_destroy(dt_hierarchical *collective);

#endif
