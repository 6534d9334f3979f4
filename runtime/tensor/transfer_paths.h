/* The three ways in which transfer.c moves data: links, a device's collective backend, and the
 * host. */
#ifndef DT_TENSOR_TRANSFER_PATHS_H
#define DT_TENSOR_TRANSFER_PATHS_H

#include "comm/exchange.h"
#include "device/collective_backend.h"
#include "reshard/plan.h"
#include "tensor/tensor.h"

/* One tensor's part in a transfer. A bucket has several, and any other transfer has one. */
typedef struct dt_member {
    dt_tensor *from;
    dt_tensor *to;

    /* What the plan moves: the same two, or their copies on the CPU. */
    dt_tensor *source;
    dt_tensor *target;
    dt_plan *plan;

    bool may_round; /* as in dt_transfer_mode */
} dt_member;

/* What the ranks of a transfer compare. A bucket's text is put in `text`. */
dt_signature dt_transfer_signature(const dt_member *members, int count, dt_text *text);

/* Adds a plan that has been started to dt_tensor_traffic. A bucket is one collective, which is
 * counted at its last member. */
void dt_count_transfer(const dt_plan *plan, bool last);

/* ---- Links, between tensors on the CPU ---- */

typedef struct dt_link_transfer dt_link_transfer;

/* The transfer is over when the exchange is. It holds on to the plans and the tensors. */
dt_status dt_links_start(const dt_member *members, int count, dt_link_transfer **result);
const dt_exchange *dt_links_last_exchange(const dt_link_transfer *transfer);
void dt_links_destroy(dt_link_transfer *transfer);

/* ---- The same in a job on several hosts, where collectives may go through their leaders ---- */

typedef struct dt_hosts_transfer dt_hosts_transfer;

/* The members' sources and targets must last until the transfer is destroyed. */
dt_status dt_hosts_start(const dt_member *members, int count, dt_hosts_transfer **result);
const dt_exchange *dt_hosts_last_exchange(const dt_hosts_transfer *transfer);
void dt_hosts_destroy(dt_hosts_transfer *transfer);

/* ---- The backend, between tensors on a device that has one ---- */

/* Whether it cannot carry this rank's part of the plans, because ranks share a device. */
dt_status dt_backend_is_blocked(const dt_member *members, int count, bool *blocked);

/* Call that first. The batch is 0 if this rank's part was local, and so needs no joining. */
dt_status dt_backend_start(const dt_member *members, int count, bool agreed, dt_batch *batch);

/* ---- The host ---- */

/* Copies between pieces of one shape and dtype, of which exactly one is on the CPU. */
dt_status dt_copy_across(const dt_tensor *from, const dt_tensor *to);

#endif
