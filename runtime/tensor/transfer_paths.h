/* The three ways in which transfer.c moves data: links, a device's collective backend, and the
 * host. */
#ifndef DT_TENSOR_TRANSFER_PATHS_H
#define DT_TENSOR_TRANSFER_PATHS_H

#include "comm/exchange.h"
#include "device/collective_backend.h"
#include "reshard/plan.h"
#include "tensor/tensor.h"

/* What the ranks of a transfer compare. */
dt_signature dt_transfer_signature(const dt_plan *plan, const dt_tensor *from);

/* Adds a plan that has been started to dt_tensor_traffic. */
void dt_count_transfer(const dt_plan *plan);

/* ---- Links, between tensors on the CPU ---- */

typedef struct dt_link_transfer dt_link_transfer;

/* The transfer is over when the exchange is. It holds on to the plan and the tensors. */
dt_status dt_links_start(dt_plan *plan, dt_tensor *from, dt_tensor *to, dt_link_transfer **result);
const dt_exchange *dt_links_last_exchange(const dt_link_transfer *transfer);
void dt_links_destroy(dt_link_transfer *transfer);

/* ---- The backend, between tensors on a device that has one ---- */

/* Whether it cannot carry this rank's part of the plan, because ranks share a device. */
dt_status dt_backend_is_blocked(dt_plan *plan, const dt_tensor *from, bool *blocked);

/* Call that first. The batch is 0 if this rank's part was local, and so needs no joining. */
dt_status dt_backend_start(dt_plan *plan, const dt_tensor *from, const dt_tensor *to, bool agreed,
                           dt_batch *batch);

/* ---- The host ---- */

/* Copies between pieces of one shape and dtype, of which exactly one is on the CPU. */
dt_status dt_copy_across(const dt_tensor *from, const dt_tensor *to);

#endif
