/* Every rank's figures, from the op counts of a dry run. Arrays are by world rank. */
#ifndef DT_PROFILE_ESTIMATE_H
#define DT_PROFILE_ESTIMATE_H

#include "profile/op_counts.h"

dt_status dt_estimate_peaks(double *bytes);

/* What a rank receives in one of the transfers that a tally counts. */
dt_status dt_estimate_transfer(const dt_tally *tally, double *bytes);

/* Each kernel takes the longer of its arithmetic and of its passage through memory. */
dt_status dt_estimate_kernels(double flop_rate, double memory_rate, double *flops, double *seconds);

#endif
