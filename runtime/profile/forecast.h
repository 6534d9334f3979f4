/* Every rank's figures, from the ledger of a dry run. Arrays are by world rank. */
#ifndef DT_PROFILE_FORECAST_H
#define DT_PROFILE_FORECAST_H

#include "profile/ledger.h"

dt_status dt_forecast_peaks(double *bytes);

/* What a rank receives in one of the transfers that a tally counts. */
dt_status dt_forecast_transfer(const dt_tally *tally, double *bytes);

/* Each kernel takes the longer of its arithmetic and of its passage through memory. */
dt_status dt_forecast_kernels(double flop_rate, double memory_rate, double *flops, double *seconds);

#endif
