/* Handles that the objects of a collected language own. This becomes FFI declarations, so it holds
 * plain C types only. */
#ifndef DT_TENSOR_OWNERS_H
#define DT_TENSOR_OWNERS_H

#include "dtlua.h"

/* Live handles have different slots, from 1 to below dt_handle_slots(). A freed one gives 0.
 * A slot is a double because Lua indexes a table with it: see "Faults of LuaJIT" in the manual. */
DT_API double dt_handle_slot(dt_handle handle);
DT_API int32_t dt_handle_slots(void);

/* Notes that an object owns a new handle, and gives its slot. */
DT_API double dt_handle_adopt(dt_handle handle);

/* Frees the handle in a slot whose object is gone. It leaves one that was never adopted. */
DT_API void dt_handle_abandon(int32_t index);

/* The end of a scope frees the handles adopted since its start, except those spared just before,
 * and those that were ever kept. */
DT_API double dt_scope_begin(void);
DT_API void dt_scope_spare(double start, dt_handle handle);
DT_API void dt_scope_end(double start);
DT_API dt_status dt_handle_keep(dt_handle handle);

#endif
