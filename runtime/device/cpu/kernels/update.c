/* The optimizers' arithmetic, in float32 and float64. */
#include "device/cpu/kernels/vector.h"
#include "device/updates.h"

DT_UPDATE_FORMULAS(floats, floats, float)
DT_UPDATE_FORMULAS(doubles, doubles, double)

#define SCALAR float
#define VECTOR floats
#include "device/cpu/kernels/update.inc"

#define SCALAR double
#define VECTOR doubles
#include "device/cpu/kernels/update.inc"

void INSTALL(update)(dt_kernels *kernels) {
    kernels->update[DT_FLOAT32] = update_floats;
    kernels->update[DT_FLOAT64] = update_doubles;
}
