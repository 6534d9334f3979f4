/* Kernels that follow the order of a row: sorting, and running sums. */
#include "device/cuda/kernels/groups.cuh"

using namespace dt;

namespace {

/* ---- sort ----
 *
 * Elements become unsigned keys, and their indices break ties. Runs of up to TILE are sorted in
 * shared memory, and are then merged in pairs. A run keeps only as many as are wanted. */

constexpr int TILE = 2048;

struct alignas(DT_VECTOR_BYTES) entry {
    uint64_t key;
    int64_t index;
};

DEVICE bool precedes(entry a, entry b) {
    return a.key < b.key || (a.key == b.key && a.index < b.index);
}

struct sort_job {
    dt_sweep rows; /* over in and out */
    const char *in;
    char *out;
    int64_t stride[2];
    dt_dtype dtype;
    bool floats;
    uint64_t flip; /* all ones, to descend */
    int64_t length;
    int64_t wanted;

    int64_t width;   /* of the runs that a launch works on: a power of two */
    dt_divider runs; /* in a row */
    dt_divider kept; /* of a run */
    int capacity;    /* of a block of sort_runs, in entries */
    const entry *from;
    entry *to; /* or NULL, if the launch writes `out` */
};

DEVICE void emit(const sort_job &job, int64_t row, int64_t run_start, int64_t rank, entry value) {
    if (rank >= job.wanted) {
        return;
    }
    if (job.to) {
        job.to[row * job.length + run_start + rank] = value;
    } else {
        *(int64_t *)(job.out + place<2>(job.rows, row).offset[1] + rank * job.stride[1]) =
            value.index;
    }
}

DEVICE uint64_t key_at(const sort_job &job, int64_t row, int64_t index) {
    const char *from = job.in + place<1>(job.rows, row).offset[0] + index * job.stride[0];
    uint64_t key =
        job.floats ? dt_float_key(bits_as<uint64_t>(load_one<double, any_float>(from, job.dtype)))
                   : dt_integer_key(load_one<int64_t>(from, job.dtype));
    return key ^ job.flip;
}

/* Batcher's bitonic network, on several runs at once if they are short. */
__global__ void __launch_bounds__(BLOCK) sort_runs(JOB(sort_job)) {
    __shared__ entry tile[TILE];
    int width = (int)job.width;
    int runs_per_block = job.capacity / width;
    FOR_EACH_BLOCK (block, dt_ceil_div(job.rows.items * job.runs.value, runs_per_block)) {
        ROLLED for (int i = threadIdx.x; i < job.capacity; i += blockDim.x) {
            int64_t row = block * runs_per_block + i / width;
            int64_t index = divide(row, job.runs) * width + i % width;
            bool exists = row < job.rows.items && index < job.length;
            tile[i] = {exists ? key_at(job, row, index) : UINT64_MAX, index};
        }
        __syncthreads();
        ROLLED for (int size = 2; size <= width; size *= 2) {
            ROLLED for (int distance = size / 2; distance > 0; distance /= 2) {
                for (int pair = threadIdx.x; pair < job.capacity / 2; pair += blockDim.x) {
                    int low = 2 * pair - (pair & (distance - 1));
                    int high = distance == size / 2 ? low ^ (size - 1) : low + distance;
                    entry a = tile[low];
                    entry b = tile[high];
                    if (precedes(b, a)) {
                        tile[low] = b;
                        tile[high] = a;
                    }
                }
                __syncthreads();
            }
        }
        /* A thread reads back the places that it will fill next, so no barrier follows. */
        ROLLED for (int i = threadIdx.x; i < job.capacity; i += blockDim.x) {
            int64_t row = block * runs_per_block + i / width;
            int64_t start = divide(row, job.runs) * width;
            if (row < job.rows.items && tile[i].index < job.length) {
                emit(job, row, start, i % width, tile[i]);
            }
        }
    }
}

/* An entry's rank in a pair of runs is that in its own, plus how many of the other precede it. */
__global__ void __launch_bounds__(BLOCK) merge_runs(JOB(sort_job)) {
    FOR_EACH_ITEM (item, job.rows.items * job.runs.value * job.kept.value) {
        int64_t row = item;
        int64_t rank = divide(row, job.kept);
        int64_t start = divide(row, job.runs) * job.width;
        if (start + rank >= job.length) {
            continue;
        }
        const entry *entries = job.from + row * job.length;
        entry mine = entries[start + rank];
        int64_t other = start ^ job.width;
        int64_t low = 0;
        int64_t high = dt_min(job.kept.value, job.length - other);
        while (low < high) {
            int64_t middle = (low + high) / 2;
            if (precedes(entries[other + middle], mine)) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        emit(job, row, start & ~job.width, rank + low, mine);
    }
}

dt_status run_sort(sort_job *job) {
    scratch memory;
    entry *buffers[2] = {};
    job->width = power_of_two(job->length, TILE);
    for (int i = 0; i < 2 && job->length > job->width << i; i++) {
        DT_TRY(memory.take(job->rows.items * job->length, &buffers[i]));
    }
    job->runs = dt_make_divider(dt_ceil_div(job->length, job->width));
    int64_t entries = job->rows.items * job->runs.value * job->width;
    job->capacity = (int)dt_max(power_of_two(dt_min(entries, 2 * BLOCK), TILE), job->width);
    job->to = buffers[0];
    DT_TRY(launch("sort", sort_runs, dt_ceil_div(entries, job->capacity),
                  (int)dt_min(dt_max(job->capacity / 2, WARP), BLOCK), *job));
    for (int pass = 1; job->width < job->length; pass++, job->width *= 2) {
        job->from = job->to;
        job->to = 2 * job->width < job->length ? buffers[pass % 2] : nullptr;
        job->runs = dt_make_divider(dt_ceil_div(job->length, job->width));
        job->kept = dt_make_divider(dt_min(job->width, job->wanted));
        int64_t items = job->rows.items * job->runs.value * job->kept.value;
        DT_TRY(launch_items("sort", merge_runs, items, *job));
    }
    return DT_OK;
}

/* ---- scan ----
 *
 * A group goes along its row, with STRIDE neighbouring elements for each thread. Long rows that are
 * few are cut into segments, and a first launch finds the segments' totals. As on the CPU, floats
 * are summed in float64. */

constexpr int STRIDE = 4;
constexpr int64_t SHORTEST_SEGMENT = 1 << 13;
constexpr int64_t ENOUGH_SEGMENTS = 1024;

struct scan_job {
    grouping groups; /* the sweep is over in and out, and a row of it is a segment */
    const char *in;
    char *out; /* or NULL, to find the totals */
    int64_t stride[2];
    dt_dtype dtype[2];
    int64_t length;
    int64_t segment; /* its length */
    dt_divider segments;
    void *totals;
};

/* The sum of the values of the group's earlier threads, and in `total` that of all. */
template <class M> DEVICE M sum_before(M value, int threads, M &total) {
    int lanes = threads < WARP ? threads : WARP;
    int lane = threadIdx.x & (lanes - 1);
    for (int distance = 1; distance < lanes; distance *= 2) {
        M earlier = __shfl_up_sync(ALL_LANES, value, distance, lanes);
        value = lane >= distance ? add(earlier, value) : value;
    }
    M before = __shfl_up_sync(ALL_LANES, value, 1, lanes);
    before = lane > 0 ? before : 0;
    total = __shfl_sync(ALL_LANES, value, lanes - 1, lanes);
    if (threads > WARP) {
        __shared__ M of_warp[BLOCK / WARP];
        int mine = threadIdx.x / WARP;
        int first = (threadIdx.x & -threads) / WARP;
        if (lane == 0) {
            of_warp[mine] = total;
        }
        __syncthreads();
        total = 0;
        ROLLED for (int warp = first; warp < first + threads / WARP; warp++) {
            before = warp == mine ? add(total, before) : before;
            total = add(total, of_warp[warp]);
        }
        __syncthreads();
    }
    return before;
}

template <class M> __global__ void __launch_bounds__(BLOCK) scan_rows(JOB(scan_job)) {
    int threads = job.groups.threads;
    int lane = threadIdx.x & (threads - 1);
    M *totals = (M *)job.totals;
    FOR_EACH_ROW (item, job.groups) {
        bool exists = item < job.groups.rows.items;
        int64_t row = item;
        int64_t segment = divide(row, job.segments);
        place<2> at(job.groups.rows, row);
        int64_t begin = segment * job.segment;
        int64_t end = exists ? dt_min(begin + job.segment, job.length) : 0;
        M carried = 0;
        if (job.out && totals) {
            ROLLED for (int64_t i = lane; exists && i < segment; i += threads) {
                carried = add(carried, totals[item - segment + i]);
            }
            carried = join_group(carried, threads, [](M a, M b) { return add(a, b); });
        }
        ROLLED for (int64_t done = 0; done < job.segment; done += threads * STRIDE) {
            int64_t index = begin + done + lane * STRIDE;
            int count = at_most<STRIDE>(end - index);
            M sums[STRIDE] = {};
            if (count > 0) {
                load_some(sums, job.in + at.offset[0] + index * job.stride[0], job.dtype[0],
                          job.stride[0], count);
            }
            UNROLLED for (int i = 1; i < STRIDE; i++) {
                sums[i] = i < count ? add(sums[i - 1], sums[i]) : sums[i - 1];
            }
            M total;
            M before = add(carried, sum_before(sums[STRIDE - 1], threads, total));
            carried = add(carried, total);
            UNROLLED for (int i = 0; i < STRIDE; i++) {
                sums[i] = add(before, sums[i]);
            }
            if (job.out && count > 0) {
                store_some(job.out + at.offset[1] + index * job.stride[1], job.dtype[1],
                           job.stride[1], count, sums);
            }
        }
        if (!job.out && exists && lane == 0) {
            totals[item] = carried;
        }
    }
}

} // namespace

dt_status dt_cuda_sort(const dt_array *out, const dt_array *in, int dim, bool descending) {
    sort_job job = {};
    dt_loops rows = loops_over(~(1U << dim), in, out);
    dt_sweep_init(&job.rows, &rows, 1);
    job.in = (const char *)in->data;
    job.out = (char *)out->data;
    job.stride[0] = byte_stride(in, dim);
    job.stride[1] = byte_stride(out, dim);
    job.dtype = in->dtype;
    job.floats = dt_dtype_kind(in->dtype) == DT_KIND_FLOAT;
    job.flip = descending ? UINT64_MAX : 0;
    job.length = row_length(in, dim);
    job.wanted = row_length(out, dim);
    return job.length == 1 ? dt_cuda_fill(out, dt_element()) : run_sort(&job);
}

dt_status dt_cuda_scan(const dt_array *out, const dt_array *in, int dim, bool reverse) {
    scratch memory;
    dt_array terms = *in;
    if (dt_math_dtype(out->dtype) == DT_FLOAT32 && dt_math_dtype(in->dtype) != DT_FLOAT32) {
        DT_TRY(dt_scratch_stage(&memory, &terms, DT_FLOAT32));
    }
    scan_job job = {};
    job.length = row_length(in, dim);
    const dt_array *arrays[2] = {&terms, out};
    char *start[2];
    for (int j = 0; j < 2; j++) {
        job.dtype[j] = arrays[j]->dtype;
        job.stride[j] = reverse ? -byte_stride(arrays[j], dim) : byte_stride(arrays[j], dim);
        start[j] = (char *)arrays[j]->data - (reverse ? (job.length - 1) * job.stride[j] : 0);
    }
    job.in = start[0];
    dt_loops rows = loops_over(~(1U << dim), &terms, out);
    int64_t segments =
        dt_min(job.length / SHORTEST_SEGMENT, ENOUGH_SEGMENTS / dt_loops_numel(&rows));
    job.segments = dt_make_divider(dt_max(segments, 1));
    job.segment = dt_ceil_div(job.length, job.segments.value);
    int64_t stride = byte_stride(&terms, dim);
    job.groups = plan_groups(&rows, job.segment, dt_dtype_size(terms.dtype), STRIDE, &stride, 1);
    job.groups.rows.items *= job.segments.value;
    auto kernel = out->dtype == DT_INT64 ? scan_rows<int64_t> : scan_rows<double>;
    if (segments > 1) {
        DT_TRY(dt_scratch_take(&memory, job.groups.rows.items * 8, &job.totals));
        DT_TRY(launch_groups("scan", kernel, job));
    }
    job.out = start[1];
    return launch_groups("scan", kernel, job);
}
