/* External memory, for the Lua layer. C must never call Lua, so Lua asks which imports have ended.
 */
#ifndef DT_API_PRIVATE_INTEROP_H
#define DT_API_PRIVATE_INTEROP_H

/* Describes a DLPack tensor, with its deleter as `release`. This does not consume it. */
DT_API dt_status dt_describe_dlpack(void *managed, int32_t legacy, dt_external *memory);

/* dt_from_pointer, with a ticket above 0 in place of `release` and `owner`. */
DT_API dt_status dt_import_memory(const dt_external *memory, double ticket, dt_handle *result);

/* Takes the ticket of an import that has ended, or gives 0. */
DT_API double dt_next_ticket(void);

#endif
