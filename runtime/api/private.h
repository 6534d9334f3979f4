/* What the Lua layer needs beyond the public header. This is not installed and may change freely.
 * It becomes FFI declarations, so it holds plain C types and no macros. */
#ifndef DT_API_PRIVATE_H
#define DT_API_PRIVATE_H

#include "dispatch/parameters.h"

enum {
    DT_ARGUMENT_TENSOR = -1,
    DT_ARGUMENT_BOOL,
    DT_ARGUMENT_INTEGER,
    DT_ARGUMENT_FLOAT,
    DT_ARGUMENT_COMPLEX,
    DT_ARGUMENT_NONE
};

typedef struct dt_argument {
    int32_t kind;
    dt_handle tensor;
    int64_t integer;
    double real;
    double imag;
    void *data; /* a generator, or a list whose length is `integer` */
} dt_argument;

/* Where a new tensor goes. */
typedef struct dt_target {
    const dt_mesh *mesh;            /* NULL for a plain tensor */
    const dt_placement *placements; /* NULL replicates */
    const char *device;             /* NULL for the mesh's, or else the default */
    dt_dtype dtype;
    int32_t ndim;
    int64_t shape[DT_MAX_DIMS];
} dt_target;

/* ---- The job ---- */

/* These declarations, and those of the public header, as text. */
DT_API const char *dt_declarations(void);

DT_API void dt_abort(int32_t status);

/* Gives every rank of the job the `bytes` of each, by rank. `what` is the signature. */
DT_API dt_status dt_all_gather_bytes(const char *what, const void *mine, size_t bytes, void *all);

DT_API double dt_clock(void);
DT_API dt_status dt_device_name(const char *wanted, const char **name);

/* Lua reads these at every op, so it gets their addresses. */
DT_API const int32_t *dt_pressure_flag(void);
DT_API const uint32_t *dt_effect_count(void);

/* Lowers the flag, to be raised again when tensors hold this many more bytes than now. */
DT_API void dt_allow_growth(double bytes);

typedef struct dt_statistics {
    double live, peak, cached;
    double collectives, bytes_sent, bytes_received, messages;
    double direct_bytes; /* those received that were read from other ranks' memory */
} dt_statistics;

DT_API void dt_get_statistics(dt_statistics *statistics);

/* Where this rank runs, with the default device. */
typedef struct dt_machine {
    double device_bytes; /* 0 for the CPU */
    int32_t host_position;
    int32_t threads;
    char bus[32]; /* of a GPU, which tells it from the others of its host */
} dt_machine;

DT_API dt_status dt_get_machine(dt_machine *machine);

/* ---- Meshes ---- */

DT_API dt_status dt_mesh_from_list(int32_t ndim, const int32_t *shape, const int32_t *ranks,
                                   int32_t rank_count, const char *const *names, const char *device,
                                   const dt_mesh **result);

typedef struct dt_mesh_info {
    int32_t ndim;
    int32_t size;
    int32_t position; /* of this rank, or -1 */
    const int32_t *shape;
    const int32_t *ranks;
    const char *names[DT_MAX_AXES];
    const char *device;
    char text[400];
} dt_mesh_info;

DT_API void dt_get_mesh_info(const dt_mesh *mesh, dt_mesh_info *info);

/* ---- Making tensors ---- */

/* A NULL value leaves the elements unset. */
DT_API dt_status dt_make_full(const dt_target *target, const dt_argument *value, dt_handle *result);

enum {
    DT_MAKE_ARANGE,
    DT_MAKE_LINSPACE,
    DT_MAKE_LOGSPACE,
    DT_MAKE_UNIFORM,
    DT_MAKE_NORMAL,
    DT_MAKE_INTEGERS
};

/* `bounds` holds a pattern's a and b. */
DT_API dt_status dt_make_pattern(const dt_target *target, int32_t kind, const dt_argument *bounds,
                                 double base, dt_generator *generator, dt_handle *result);

/* Every rank has all the values, in row-major order. */
DT_API dt_status dt_make_from_values(const dt_target *target, const dt_argument *values,
                                     dt_handle *result);

DT_API dt_generator *dt_default_generator(void);
DT_API void dt_lock_shared_stream(int32_t change);

/* ---- Layouts ---- */

/* Fails on every rank of the mesh unless all give the same plain tensor. */
DT_API dt_status dt_check_input(dt_handle tensor, const dt_mesh *mesh);

enum {
    DT_CHECK_NOTHING,
    DT_CHECK_REPLICAS, /* by their identities, and where those differ by their values */
    DT_CHECK_BITS      /* always by their values */
};

DT_API dt_status dt_wrap_local(dt_handle piece, const dt_mesh *mesh, const dt_placement *placements,
                               const int64_t *shape, const int64_t *stride, int32_t check,
                               dt_handle *result);
DT_API dt_status dt_full_tensor(dt_handle tensor, const dt_placement *declared, dt_handle *result);

/* A dtype of -1 changes nothing. */
DT_API dt_status dt_redistribute_as(dt_handle tensor, const dt_mesh *mesh,
                                    const dt_placement *placements, dt_dtype dtype,
                                    dt_dtype backward_dtype, int32_t async, dt_handle *result);
DT_API dt_status dt_to_device(dt_handle tensor, const char *device, dt_handle *result);
DT_API dt_status dt_wait(dt_handle tensor);

/* The next two give memory that lasts until either is called again. */
DT_API dt_status dt_explain(dt_handle tensor, const dt_mesh *mesh, const dt_placement *placements,
                            const char **text);

/* For each dim, the number of ranges and then their bounds. */
DT_API dt_status dt_local_ranges(dt_handle tensor, int32_t rank, const int64_t **list);

/* ---- Ops ---- */

typedef struct dt_op_info {
    const char *name;
    const char *aliases;
    const char *family;
    const char *doc;
    const char *domain;
    const dt_parameter *parameters;
    const dt_result *results;
    int32_t parameter_count;
    int32_t result_count;
    bool in_place;
} dt_op_info;

/* Gives the row after one, or the first after NULL, and describes it. NULL is the end. */
DT_API const struct dt_op *dt_describe_next_op(const struct dt_op *op, dt_op_info *info);

/* The same for the row of a name. NULL if there is none. */
DT_API const struct dt_op *dt_describe_op(const char *name, dt_op_info *info);

/* There is an argument for each parameter, and then the entries of a list of tensors. With no
 * `results`, the op writes to its first operand. */
DT_API dt_status dt_op_call(const struct dt_op *op, const dt_argument *arguments, int32_t count,
                            dt_handle *results);
DT_API dt_status dt_op_call_in_place(const struct dt_op *op, const dt_argument *arguments,
                                     int32_t count);

/* The strict scope. Setting it gives what restoring takes. */
DT_API int32_t dt_set_strict(int32_t on);
DT_API void dt_restore_strict(int32_t previous);
DT_API int32_t dt_is_strict(void);

DT_API dt_status dt_get_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                             dt_handle *result);
DT_API dt_status dt_set_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                             const dt_argument *value);

/* The global value as doubles, two for each complex element. */
DT_API dt_status dt_read_numbers(dt_handle tensor, double *numbers);

#endif
