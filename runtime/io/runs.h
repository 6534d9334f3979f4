/* Where a rank's piece of a stored array lies in the file. */
#ifndef DT_IO_RUNS_H
#define DT_IO_RUNS_H

#include "io/batch.h"
#include "io/stored.h"
#include "layout/piece.h"

typedef dt_status dt_run_visitor(void *context, dt_range bytes);

/* Visits the runs of consecutive bytes that make up a piece, which is not empty, in row-major order
 * (column-major for such an array). With a `batch`, the piece is one of that batch, whose rows are
 * indices of the array's dim 0; then runs may go backwards, and overlap. */
dt_status dt_visit_runs(const dt_stored *stored, const dt_batch *batch, const dt_piece *piece,
                        dt_run_visitor *visit, void *context);

#endif
