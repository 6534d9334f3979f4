/* Running plans: moving a value between layouts. */
#ifndef DT_TENSOR_TRANSFER_H
#define DT_TENSOR_TRANSFER_H

#include "tensor/work.h"

/* Tensor data that this rank has exchanged. */
typedef struct dt_traffic {
    int64_t collectives;
    int64_t bytes_sent;
    int64_t bytes_received;
} dt_traffic;

extern dt_traffic dt_tensor_traffic;

/* What a rank would exchange in a move by itself that goes through the leaders of hosts. It is all
 * zeros if the move follows its plan's steps instead. */
dt_status dt_count_through_leaders(const dt_spec *from, const dt_spec *to, int32_t rank,
                                   dt_traffic *traffic);

/* dt_plan_explain, for the hosts that this job is on. */
dt_status dt_transfer_explain(const dt_spec *from, const dt_spec *to, char **text);

/* Puts from's value in `to`, which has the same shape and dtype, does not overlap it, and may be on
 * any device. This only moves data: coherence.h is the caller's job. Unless `wait`, the result must
 * not be used before dt_transfers_finish. */
dt_status dt_transfer(dt_tensor *from, dt_tensor *to, bool wait);

/* The details of a transfer's work. */
typedef struct dt_transfer_mode {
    bool wait;
    bool bucketed;   /* see bucket.h */
    bool joins_next; /* it starts only with the last member of its bucket */
    bool may_round;  /* its sums may be rounded after each term, since a reduce_dtype chose them */
} dt_transfer_mode;

static inline const dt_transfer_mode *dt_mode_of(const dt_work *transfer) {
    return transfer->details;
}

static inline bool dt_may_round(const dt_work *work) {
    return work->kind == DT_WORK_TRANSFER && dt_mode_of(work)->may_round;
}

/* Sets that. Work that is no transfer stays as it is. */
void dt_allow_rounding(dt_work *work, bool allowed);

/* A dt_transfer as work, which lacks only its tensors. */
dt_work dt_move_work(const dt_spec *from, const dt_spec *to, bool wait);

/* The same for a member of a bucket. */
dt_work dt_member_work(bool last, bool may_round);

/* The same for two tensors on one device whose pieces have one shape. It converts, and never
 * communicates. */
dt_status dt_copy_piece(const dt_tensor *from, const dt_tensor *to);

/* Finishes the transfers that write to a storage and, if `readers`, those that read it. */
dt_status dt_transfers_finish(const dt_storage *storage, bool readers);

dt_status dt_transfers_finish_all(void);

/* At the start of an epoch: forgets the transfers in flight. Using the result of one that had not
 * arrived is an error from then on. Unless `backend_intact`, so is using any tensor on the GPU. */
void dt_transfers_drop(bool backend_intact);

/* Moves transfers in flight along, without waiting. */
void dt_transfers_poll(void);

/* A dense copy of the tensor in the layout `spec`. The ranks of both meshes take part. */
dt_status dt_tensor_move(dt_tensor *tensor, const dt_spec *spec, bool wait, dt_tensor **result);

/* The same within a mesh, for terms whose sums may be rounded after each. It waits. */
dt_status dt_tensor_move_rounding(dt_tensor *tensor, const dt_spec *spec, dt_tensor **result);

/* dt_tensor_move, or the tensor itself if it has that layout already. */
dt_status dt_tensor_as(dt_tensor *tensor, const dt_spec *spec, dt_tensor **result);

/* The same for its own layout on a device. */
dt_status dt_tensor_on(dt_tensor *tensor, dt_device_kind device, dt_tensor **result);

/* Makes every later use of the storage's values an error. */
void dt_storage_outdate(dt_storage *storage);

#endif
