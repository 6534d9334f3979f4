/* Fused maps: a chain of element-wise formulas in one launch, with nothing compiled at run time.
 *
 * The interpreter computes in float32 and has few slots. The device declines the maps that it does
 * not suit, and their kernels stay apart. */
#include "device/cuda/kernels/fused.cuh"

using namespace dt;

namespace {

/* The fast kernel. A step is that of map_packs, with slots for memory: they hold packs in their own
 * dtypes, so writing one is what rounds a result. */
template <int W> __global__ void __launch_bounds__(BLOCK, 4) fuse_packs(JOB(fused_job)) {
    __shared__ uint4 slots[SLOTS][BLOCK];
    auto slot = [&](int index) { return (char *)&slots[index][threadIdx.x]; };
    auto get = [&](float(&values)[W], const fused_value &of) {
        raw bits = {{bits_as<uint32_t>(of.constant)}};
        if (of.slot != NO_SLOT) {
            bits.load_aligned(slot(of.slot));
        }
        decode(values, bits, of.dtype, of.single);
    };
    FOR_EACH_ITEM (item, job.sweep.items) {
        fused_place at(job.sweep, item);
        raw packs[MOST_LOADS][1] = {};
        UNROLLED for (int j = 0; j < MOST_LOADS; j++) {
            if (j < job.load_count) {
                fetch(packs[j], job.loads[j], offset_of(job.loads[j], at), 0);
            }
        }
        UNROLLED for (int j = 0; j < MOST_LOADS; j++) {
            if (j < job.load_count) {
                packs[j][0].store_aligned(slot(j));
            }
        }
        run_steps<W>(job, get, [&](const fused_step &step, float(&values)[W]) {
            encode(slot(step.result.slot), step.result.dtype, values);
            if (step.store >= 0) {
                const fused_array &out = job.stores[step.store];
                encode(out.data + offset_of(out, at), out.dtype, values);
            }
        });
    }
}

constexpr int DEPTH = 4;

/* The general kernel. */
__global__ void __launch_bounds__(BLOCK, 4) fuse_elements(JOB(fused_job)) {
    FOR_EACH_ITEM (item, job.sweep.items) {
        run_fused_item<DEPTH>(job, item, nullptr);
    }
}

/* ---- Planning ---- */

struct plan {
    fused_job job = {};
    int store_count = 0;
    int pattern_count = 1;
    dt_array patterns[DT_MOST_OPERANDS]; /* arrays of bytes; the first is dense */
    dt_loops loops;
};

bool has_strides_of(const dt_array *a, const dt_array *b) {
    for (int d = 0; d < a->ndim; d++) {
        if (a->shape[d] > 1 && a->stride[d] != b->stride[d]) {
            return false;
        }
    }
    return true;
}

dt_array pattern_of(const dt_array *array) {
    dt_array pattern = *array;
    pattern.dtype = DT_UINT8;
    pattern.immediate = false;
    return pattern;
}

bool add_array(plan *p, const dt_array *array, fused_array *to) {
    int j = 0;
    while (j < p->pattern_count && !has_strides_of(array, &p->patterns[j])) {
        j++;
    }
    if (j == DT_MOST_OPERANDS) {
        return false;
    }
    if (j == p->pattern_count) {
        p->patterns[p->pattern_count++] = pattern_of(array);
    }
    *to = {{(char *)array->data, {}, array->dtype, 0, false}, j, dt_dtype_size(array->dtype)};
    return true;
}

bool add_loads(plan *p, const dt_fused_map *map, fused_value *values) {
    for (int i = 0; i < map->array_count; i++) {
        const dt_array *array = &map->arrays[i];
        int slot = p->job.load_count;
        if (array->immediate) {
            values[i] = {array->data ? *(const float *)array->data : 0, NO_SLOT, DT_FLOAT32, true};
        } else if (map->reads >> i & 1) {
            if (slot == MOST_LOADS || !add_array(p, array, &p->job.loads[slot])) {
                return false;
            }
            values[i] = {0, (int8_t)p->job.load_count++, (uint8_t)array->dtype, false};
        }
    }
    if (map->link >= 0) {
        values[map->link] = {0, (int8_t)p->job.load_count, DT_FLOAT32, false};
    }
    return true;
}

bool add_steps(plan *p, const dt_fused_map *map, fused_value *values) {
    int first_register = p->job.load_count + (map->link >= 0);
    for (int s = 0; s < map->step_count; s++) {
        const dt_fused_step *from = &map->steps[s];
        const dt_array *stored = from->stored < 0 ? nullptr : &map->arrays[from->stored];
        int slot = first_register + from->result - DT_FUSED_ARRAYS;
        int store = stored ? p->store_count++ : -1;
        if (slot >= SLOTS || store == MOST_STORES ||
            (stored && !add_array(p, stored, &p->job.stores[store]))) {
            return false;
        }
        fused_value result = {0, (int8_t)slot, (uint8_t)(stored ? stored->dtype : from->rounding),
                              false};
        p->job.steps[p->job.step_count++] = {
            from->formula,
            dt_input_count(from->formula),
            {values[from->inputs[0]], values[from->inputs[1]], values[from->inputs[2]]},
            result,
            store};
        values[from->result] = result;
    }
    return true;
}

/* Fills in all but the sweep. False if the map does not fit the interpreter. */
bool translate(plan *p, const dt_fused_map *map) {
    fused_value values[DT_FUSED_VALUES] = {};
    dt_array *dense = &p->patterns[0];
    *dense = pattern_of(map->arrays);
    dt_dense_strides(dense->ndim, dense->shape, dense->stride);
    if (map->math != DT_FLOAT32 || !add_loads(p, map, values) || !add_steps(p, map, values)) {
        return false;
    }
    const dt_array *patterns[DT_MOST_OPERANDS];
    for (int j = 0; j < DT_MOST_OPERANDS; j++) {
        patterns[j] = &p->patterns[j];
    }
    dt_loops_init(&p->loops, DT_EVERY_DIM, patterns, p->pattern_count);
    return true;
}

bool plan_pack(const plan *p, fused_array *array, int width) {
    int64_t stride = p->loops.stride[0][array->pattern];
    array->single = stride == 0;
    array->bytes = array->size * (array->single ? 1 : width);
    return fits_packs(array->dtype) &&
           (array->single ||
            (stride == 1 && dt_loops_alignment(&p->loops, array->pattern, nullptr) >= width &&
             dt_alignment((uintptr_t)array->data) >= array->bytes));
}

bool suits_packs(plan *p, int width) {
    bool suits = p->loops.size[0] % width == 0;
    for (int j = 0; j < p->job.load_count; j++) {
        suits = suits && plan_pack(p, &p->job.loads[j], width);
    }
    for (int s = 0; s < p->job.step_count; s++) {
        fused_step *step = &p->job.steps[s];
        suits = suits && width * dt_dtype_size(step->result.dtype) <= DT_VECTOR_BYTES &&
                (step->store < 0 || plan_pack(p, &p->job.stores[step->store], width));
        for (fused_value &input : step->inputs) {
            if (input.slot != NO_SLOT && input.slot < p->job.load_count) {
                input.single = p->job.loads[input.slot].single;
            }
        }
    }
    return suits;
}

/* How many elements fuse_packs would take at a time, or 0 if the map does not suit it. */
int plan_packs(plan *p) {
    return suits_packs(p, 8) ? 8 : suits_packs(p, 4) ? 4 : 0;
}

dt_status translate_accepted(plan *p, const dt_fused_map *map) {
    return translate(p, map) ? (dt_status)DT_OK : dt_invalid("CUDA has declined this fused map");
}

/* The one prologue that is taken, by the norms: a residual sum, which needs no interpreter. */
bool is_plain_sum(const dt_fused_map *map) {
    bool is_sum =
        map->math == DT_FLOAT32 && map->step_count == 1 && map->steps->formula == DT_FORMULA_add;
    for (const dt_array *array = map->arrays; array < map->arrays + map->array_count; array++) {
        is_sum = is_sum && !array->immediate && array->dtype == map->steps->rounding &&
                 dt_array_is_dense(array);
    }
    return is_sum;
}

} // namespace

unsigned dt_cuda_fused_sides(const char *op, const dt_launch *launch) {
    bool is_linear = strcmp(op, "linear") == 0;
    if (is_linear || strcmp(op, "matmul") == 0) {
        return dt_cuda_takes_epilogue(launch->results, &launch->inputs[1], is_linear) ? DT_EPILOGUE
                                                                                      : 0;
    }
    return strcmp(op, "rms_norm") == 0 || strcmp(op, "layer_norm") == 0 ? DT_PROLOGUE : 0;
}

/* The general kernel waits for one array at a time. Past one wave of blocks, that could cost more
 * than fusing saves. */
bool dt_cuda_accepts_fused(const dt_fused_map *map) {
    constexpr int64_t MOST_WITHOUT_PACKS = 1 << 19;
    if (map->link >= DT_FUSED_ARRAYS) { /* a prologue leaves a register */
        return is_plain_sum(map);
    }
    plan p;
    return translate(&p, map) && (dt_loops_numel(&p.loops) <= MOST_WITHOUT_PACKS || plan_packs(&p));
}

dt_status dt_cuda_map_fused(const dt_fused_map *map) {
    plan p;
    DT_TRY(translate_accepted(&p, map));
    int width = plan_packs(&p);
    dt_loops_widen(&p.loops, width ? width : 1);
    dt_sweep_init(&p.job.sweep, &p.loops, width ? 1 : DEPTH);
    auto kernel = width == 8 ? fuse_packs<8> : width == 4 ? fuse_packs<4> : fuse_elements;
    return launch_items("fused", kernel, p.job.sweep.items, p.job);
}

dt_status dt::plan_epilogue(fused_job *job, const dt_fused_map *map) {
    plan p;
    DT_TRY(translate_accepted(&p, map));
    dt_sweep_init(&p.job.sweep, &p.loops, 1);
    *job = p.job;
    return DT_OK;
}
