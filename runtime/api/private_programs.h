/* Static programs, for the Lua layer: see ir/trace.h and ir/replay.h. */
#ifndef DT_API_PRIVATE_PROGRAMS_H
#define DT_API_PRIVATE_PROGRAMS_H

#include "dispatch/parameters.h"

struct dt_program;

/* Each replaces the handles with new ones, and leaves the old ones as they are. */
DT_API dt_status dt_capture_begin(dt_handle *arguments, int32_t count);
DT_API dt_status dt_capture_end(dt_handle *results, int32_t count, int32_t fold, int32_t merge,
                                int32_t fuse, struct dt_program **program);

DT_API void dt_capture_abandon(void);
DT_API dt_status dt_capture_pause(void);
DT_API void dt_capture_resume(void);
DT_API dt_status dt_capture_stream(dt_generator *generator, int32_t seeding);

/* dt_program_choose, among the programs that a strict scope allows. */
DT_API dt_status dt_capture_choose(struct dt_program *const *programs, int32_t program_count,
                                   uint32_t eligible, const dt_handle *arguments, int32_t count,
                                   int32_t *chosen);

/* Replaces the handles of the arguments with those of the results, for which there must be room. */
DT_API dt_status dt_capture_replay(struct dt_program *program, dt_handle *handles);

/* Says where the script is, for the graph that a capture or a dry run is recording, if any. */
DT_API dt_status dt_graph_locate(const char *call, const char *line);

/* The text lasts until the next call. */
DT_API dt_status dt_capture_describe(const struct dt_program *program, int32_t stage, int32_t rank,
                                     const char **text);

DT_API double dt_capture_bytes(const struct dt_program *program);

/* Frees most of a program, which must not be eligible afterwards. */
DT_API void dt_capture_retire(struct dt_program *program);

DT_API void dt_capture_free(struct dt_program *program);

#endif
