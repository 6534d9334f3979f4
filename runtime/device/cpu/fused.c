/* Fused maps, with nothing compiled at run time. A step is a call of its formula's own loop, on a
 * block that stays in the first cache. Cheap steps in a row share a loop: kernels/accumulate.c. */
#include "device/cpu/fused.h"

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"

enum {
    NONE = -1,
    FETCH_DISTANCE = 2048, /* bytes */
    FEWEST_FETCHED = 1 << 16,
    ARRAY_COST = 4 /* of which a formula's own cost includes two */
};

#define EACH_BIT(index, mask) \
    for (uint32_t left = (mask), index; left && (index = __builtin_ctz(left), 1); left &= left - 1)

/* One block of elements on its way through the steps. It takes no notice of where rows end, so a
 * broadcast along short rows slows only its own array. */
typedef struct block {
    const dt_cpu_fusion *fusion;
    int64_t first;
    int64_t count;
    uint32_t unfetched; /* a mask of arrays */
    const void *values[DT_FUSED_VALUES];
    dt_fused_block room[DT_FUSED_VALUES];
} block;

static bool is_constant(const dt_walk *walk, const dt_array *array) {
    for (int loop = 0; loop < walk->loops; loop++) {
        if (dt_walk_stride(walk, loop, array) != 0) {
            return false;
        }
    }
    return true;
}

static int64_t block_length(const dt_fused_map *map) {
    return DT_FUSED_BLOCK_BYTES / dt_dtype_size(map->math);
}

/* ---- Preparing ---- */

/* What does a step to an accumulator that holds a value, or NONE. */
static int operation_of(const dt_fused_step *step, int held) {
    bool is_first = step->inputs[0] == held;
    bool is_both = step->inputs[0] == step->inputs[1];
    switch (step->formula) {
    case DT_FORMULA_add:
        return is_both ? NONE : DT_ACCUMULATE_add;
    case DT_FORMULA_mul:
        return is_both ? DT_ACCUMULATE_square : DT_ACCUMULATE_mul;
    case DT_FORMULA_sub:
        return is_both ? NONE : is_first ? DT_ACCUMULATE_sub : DT_ACCUMULATE_sub_from;
    case DT_FORMULA_div:
        return is_both ? NONE : is_first ? DT_ACCUMULATE_div : DT_ACCUMULATE_div_into;
    case DT_FORMULA_maximum:
        return is_first && !is_both ? DT_ACCUMULATE_maximum : NONE;
    case DT_FORMULA_minimum:
        return is_first && !is_both ? DT_ACCUMULATE_minimum : NONE;
    case DT_FORMULA_neg:
        return DT_ACCUMULATE_neg;
    case DT_FORMULA_abs:
        return DT_ACCUMULATE_abs;
    case DT_FORMULA_relu:
        return DT_ACCUMULATE_relu;
    case DT_FORMULA_sqrt:
        return DT_ACCUMULATE_sqrt;
    default:
        return NONE;
    }
}

static void find_segments(dt_cpu_fusion *fusion) {
    const dt_fused_map *map = fusion->map;
    uint32_t constants = map->reads & ~fusion->varying;
    dt_accumulator_step *next = fusion->operations;
    dt_fused_segment *open = NULL;
    fusion->segment_count = 0;
    for (const dt_fused_step *step = map->steps; step < map->steps + map->step_count; step++) {
        bool rounds = step->rounding == DT_BFLOAT16;
        bool suits = map->math == DT_FLOAT32 && (rounds || step->rounding == DT_FLOAT32);
        int held = open ? open->last->result : NONE;
        if (open && suits && operation_of(step, held) != NONE) {
            next--; /* to its store */
        } else {
            held = step->inputs[0];
            open = &fusion->segments[fusion->segment_count++];
            *open = (dt_fused_segment){step, .operations = next, .first = held};
        }
        open->last = step;
        int operation = suits ? operation_of(step, held) : NONE;
        if (operation == NONE) {
            open->operations = NULL;
        } else {
            uint8_t other = step->inputs[step->inputs[0] == held];
            bool is_constant = other != held && (constants >> other & 1);
            *next++ = (dt_accumulator_step){(uint8_t)(operation + is_constant), other};
            *next = (dt_accumulator_step){DT_ACCUMULATE_round, 0};
            next += rounds;
            *next++ = (dt_accumulator_step){DT_ACCUMULATE_store, 0};
        }
        open = operation != NONE && step->hands_on ? open : NULL;
    }
}

const dt_cpu_fusion *dt_cpu_prepare_fusion(dt_cpu_fusion *room, const dt_fused_map *map) {
    if (!map) {
        return NULL;
    }
    dt_walk *walk = &room->walk;
    dt_walk_init(walk, DT_ALL_DIMS, map->arrays, map->arrays, map->array_count);
    room->map = map;
    room->cost = (int64_t)ARRAY_COST * map->array_count;
    for (const dt_fused_step *step = map->steps; step < map->steps + map->step_count; step++) {
        bool is_cast = step->formula == DT_FORMULA_identity;
        room->cost += is_cast ? ARRAY_COST : dt_cpu_formula_cost(step->formula) - 2 * ARRAY_COST;
    }
    room->dense = room->varying = room->fetched = room->streamed = 0;
    for (int i = 0; i < map->array_count; i++) {
        room->dense |= (uint32_t)(dt_dense_count(&map->arrays[i]) >= 0) << i;
    }
    EACH_BIT (i, map->reads) {
        const dt_array *array = &map->arrays[i];
        if (is_constant(walk, array)) {
            dt_cpu_move(&room->constants[i], map->math, 1, array->data, array->dtype, 0,
                        dt_min(walk->numel, block_length(map)));
        } else {
            room->varying |= 1U << i;
            bool is_long = array->dtype == DT_FLOAT32 && walk->numel >= FEWEST_FETCHED;
            room->fetched |= room->dense & (uint32_t)is_long << i;
        }
    }
    find_segments(room);
    return room;
}

/* ---- One block ---- */

/* Where the block lies in an array, if that is in one run. Otherwise it has no data. */
static dt_matrix find_run(const block *b, int index) {
    const dt_array *array = &b->fusion->map->arrays[index];
    if (b->fusion->dense >> index & 1) {
        return dt_matrix_from((dt_matrix){array->data, array->dtype, 0, 1}, 0, b->first);
    }
    dt_walker walker;
    dt_walker_init(&walker, &b->fusion->walk, b->first);
    return dt_walker_run(&walker, b->count) == b->count ? dt_walker_matrix(&walker, array)
                                                        : (dt_matrix){0};
}

/* Copies a block that lies in several runs. */
static void copy_runs(const block *b, int index, char *values, bool stores) {
    const dt_fused_map *map = b->fusion->map;
    dt_walker walker;
    dt_walker_init(&walker, &b->fusion->walk, b->first);
    for (int64_t left = b->count; left > 0;) {
        int64_t count = dt_walker_runs(&walker, left);
        if (stores) {
            dt_walker_store(&walker, &map->arrays[index], values, map->math, count);
        } else {
            dt_walker_load(&walker, values, map->math, &map->arrays[index], count);
        }
        dt_walker_advance(&walker, count);
        values += count * dt_dtype_size(map->math);
        left -= count;
    }
}

static const void *load(block *b, int index) {
    dt_matrix run = find_run(b, index);
    char *room = b->room[index].bytes;
    if (run.data) {
        return dt_cpu_stage(room, b->fusion->map->math, run.data, run.dtype, run.column_stride,
                            b->count);
    }
    copy_runs(b, index, room, false);
    return room;
}

/* Leaves in `to`, as `math`, what the elements would be in `dtype`. */
static void round_to(dt_dtype dtype, void *to, dt_dtype math, const void *from, dt_dtype from_dtype,
                     int64_t count) {
    dt_buffer rounded;
    dt_cpu_move(to, math, 1, dt_cpu_stage(&rounded, dtype, from, from_dtype, 1, count), dtype, 1,
                count);
}

static void apply(block *b, const dt_fused_step *step, void *out) {
    dt_dtype math = b->fusion->map->math;
    const void *from = b->values[step->inputs[0]];
    if (step->formula != DT_FORMULA_identity) {
        dt_cpu_kernels.map[step->formula][math](out, from, b->values[step->inputs[1]],
                                                b->values[step->inputs[2]], b->count);
        from = out;
    }
    if (step->rounding != math || from != out) {
        round_to(step->rounding, out, math, from, math, b->count);
    }
    b->values[step->result] = out;
}

/* Memory would stand idle while the steps compute, so the first call asks for a later block. */
static void accumulate(block *b, const dt_fused_segment *segment, void *out, bool streams) {
    uintptr_t fetched[DT_FUSED_ARRAYS];
    dt_accumulation work = {out,     b->values[segment->first], b->values, segment->operations,
                            fetched, .streams = streams};
    EACH_BIT (i, b->unfetched) {
        fetched[work.fetched_count++] = (uintptr_t)b->values[i] + FETCH_DISTANCE;
    }
    b->unfetched = 0;
    dt_cpu_kernels.accumulate(&work, b->count);
    b->values[segment->last->result] = out;
}

static void run_segment(block *b, const dt_fused_segment *segment) {
    const dt_fused_map *map = b->fusion->map;
    const dt_fused_step *last = segment->last;
    bool stores = last->stored != NONE;
    dt_matrix run = stores ? find_run(b, last->stored) : (dt_matrix){0};
    bool accumulates = segment->operations && b->count % DT_ACCUMULATOR_LENGTH == 0;
    bool streams = stores && (b->fusion->streamed >> last->stored & 1);
    bool direct = streams ? accumulates && last == &map->steps[map->step_count - 1] &&
                                (uintptr_t)run.data % DT_CACHE_LINE == 0
                          : run.dtype == map->math && run.column_stride == 1;
    void *out = direct ? run.data : b->room[last->result].bytes;
    if (accumulates) {
        accumulate(b, segment, out, streams && direct);
    }
    for (const dt_fused_step *step = segment->steps; !accumulates && step <= last; step++) {
        apply(b, step, step == last ? out : b->room[step->result].bytes);
    }
    if (direct || !stores) {
        return;
    }
    if (streams) {
        dt_cpu_stream(run.data, out, b->count * dt_dtype_size(map->math));
    } else if (run.data) {
        dt_cpu_move(run.data, run.dtype, run.column_stride, out, map->math, 1, b->count);
    } else {
        copy_runs(b, last->stored, out, true);
    }
}

static void run_block(block *b) {
    const dt_cpu_fusion *fusion = b->fusion;
    EACH_BIT (i, fusion->varying) {
        b->values[i] = load(b, (int)i);
    }
    b->unfetched = fusion->fetched;
    for (int i = 0; i < fusion->segment_count; i++) {
        run_segment(b, &fusion->segments[i]);
    }
}

/* ---- Ranges ---- */

/* `to` is a prologue's and `from` an epilogue's. */
static void run_range(const dt_cpu_fusion *fusion, int64_t first, int64_t count, char *to,
                      const char *from, dt_dtype dtype) {
    const dt_fused_map *map = fusion->map;
    int64_t most = block_length(map);
    block b;
    b.fusion = fusion;
    EACH_BIT (i, map->reads & ~fusion->varying) {
        b.values[i] = &fusion->constants[i];
    }
    for (int64_t done = 0; done < count; done += b.count) {
        int64_t offset = done * dt_dtype_size(dtype);
        b.first = first + done;
        b.count = dt_min(count - done, most);
        if (b.count > DT_ACCUMULATOR_LENGTH) {
            b.count -= b.count % DT_ACCUMULATOR_LENGTH;
        }
        if (from && dtype == map->math && map->arrays[map->link].dtype == dtype) {
            b.values[map->link] = from + offset;
        } else if (from) {
            round_to(map->arrays[map->link].dtype, &b.room[map->link], map->math, from + offset,
                     dtype, b.count);
            b.values[map->link] = &b.room[map->link];
        }
        run_block(&b);
        if (to) {
            dt_cpu_move(to + offset, dtype, 1, b.values[map->link], map->math, 1, b.count);
        }
    }
}

void dt_cpu_run_prologue(const dt_cpu_fusion *fusion, int64_t first, int64_t count, void *to,
                         dt_dtype dtype) {
    run_range(fusion, first, count, to, NULL, dtype);
}

void dt_cpu_run_epilogue(const dt_cpu_fusion *fusion, int64_t first, int64_t count,
                         const void *from, dt_dtype dtype) {
    run_range(fusion, first, count, NULL, from, dtype);
}

void dt_cpu_run_epilogue_on_tile(const dt_cpu_fusion *fusion, int64_t first, int64_t step,
                                 dt_matrix tile, int64_t height, int64_t width) {
    int64_t together = width == step ? height : 1;
    for (int64_t row = 0; row < height; row += together) {
        dt_cpu_run_epilogue(fusion, first + row * step, together * width,
                            dt_matrix_from(tile, row, 0).data, tile.dtype);
    }
}

/* An item is an accumulator's worth of elements, so that every thread's stores are aligned. */
static void map_elements(const void *context, int thread, int64_t begin, int64_t end) {
    const dt_cpu_fusion *fusion = context;
    (void)thread;
    begin *= DT_ACCUMULATOR_LENGTH;
    end = dt_min(end * DT_ACCUMULATOR_LENGTH, fusion->walk.numel);
    run_range(fusion, begin, end - begin, NULL, NULL, fusion->map->math);
    if (fusion->streamed) {
        dt_cpu_end_stream();
    }
}

dt_status dt_cpu_map_fused(const dt_fused_map *map) {
    dt_cpu_fusion fusion;
    dt_cpu_prepare_fusion(&fusion, map);
    EACH_BIT (i, fusion.dense & ~map->reads) {
        const dt_array *array = &map->arrays[i];
        if (array->dtype == map->math && dt_walk_should_stream(&fusion.walk, array, NULL, 0)) {
            fusion.streamed |= 1U << i;
        }
    }
    dt_cpu_parallel(map_elements, &fusion, dt_ceil_div(fusion.walk.numel, DT_ACCUMULATOR_LENGTH),
                    fusion.cost * DT_ACCUMULATOR_LENGTH);
    return DT_OK;
}

unsigned dt_cpu_fused_sides(const char *op, const struct dt_launch *launch) {
    (void)op;
    (void)launch;
    return DT_PROLOGUE | DT_EPILOGUE;
}
