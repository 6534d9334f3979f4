/* Making tensors. Each rank makes only its piece, from global indices, so no layout changes a
 * value. */
#ifndef DT_DISPATCH_FACTORY_H
#define DT_DISPATCH_FACTORY_H

#include "dispatch/parameters.h"
#include "tensor/work.h"

/* The details of the work that makes a tensor from a pattern. */
typedef struct dt_drawing {
    dt_pattern pattern;
    dt_generator *generator; /* NULL unless it is random */
} dt_drawing;

/* The stream that plain and distributed tensors share. */
extern dt_generator dt_shared_stream;

/* The result's identity comes from the pattern alone, so it takes no number of its mesh. */
dt_status dt_generate(const dt_spec *spec, const dt_pattern *pattern, dt_tensor **result);

dt_status dt_check_streams_agree(const dt_mesh *mesh, const dt_generator *mine);

/* Takes the pattern's seed and offset from the generator (NULL for the shared stream), once the
 * ranks of the mesh are seen to agree on them. */
dt_status dt_draw(const dt_spec *spec, dt_pattern pattern, dt_generator *generator,
                  dt_tensor **result);

/* Uses up one draw, and gives its seed and offset as a replicated int64 pair beside `like`. A
 * kernel makes its own random bits from those, so that a draw too large to store can be made again.
 */
dt_status dt_draw_state(const dt_spec *like, dt_generator *generator, dt_tensor **result);

#endif
