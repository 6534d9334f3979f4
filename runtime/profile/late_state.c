/* Telling parameters and their state apart by their places in an optimizer's work. */
#include "profile/late_state.h"

enum {
    PARAMETER = 1,
    STATE
};

/* Gives false at a parameter's second step. */
static bool mark_buffers(const dt_ir *graph, char *roles, dt_late_state *found) {
    for (int64_t node = 0; node < graph->nodes.count; node++) {
        const dt_ir_operation *operation = dt_ir_operation_at(graph, node);
        if (operation->kind != DT_IR_WORK || operation->work.kind != DT_WORK_UPDATE) {
            continue;
        }
        dt_view views[DT_WORK_TENSORS];
        dt_ir_views(graph, node, views);
        found->site = operation->site;
        for (int i = 0; i < operation->view_count; i++) {
            if (views[i].spec && (operation->work.writes >> i & 1)) {
                if (roles[views[i].buffer]) {
                    return false;
                }
                roles[views[i].buffer] = i == 0 ? PARAMETER : STATE;
            }
        }
    }
    return true;
}

/* An op in place is taken to set the first values. */
static bool reads_parameter(const dt_ir *graph, int64_t node, const char *roles) {
    const dt_ir_operation *operation = dt_ir_operation_at(graph, node);
    const int32_t *buffer = &graph->buffers.items[graph->nodes.items[node].first];
    bool is_call = operation->kind == DT_IR_CALL && operation->call == DT_CALL_PLAIN;
    for (int i = 0; is_call && i < operation->view_count; i++) {
        if (operation->views[i].spec && roles[*buffer++] == PARAMETER &&
            i >= operation->result_count) {
            return true;
        }
    }
    return false;
}

dt_status dt_find_late_state(const dt_ir *graph, dt_late_state *found) {
    *found = (dt_late_state){0};
    char *roles = calloc(dt_tensor_memory.storages_made + 1, 1);
    dt_status status = roles ? DT_OK : dt_no_memory();
    int64_t end = roles && mark_buffers(graph, roles, found) ? graph->nodes.count : 0;
    while (found->start < end && !reads_parameter(graph, found->start, roles)) {
        found->start++;
    }
    for (int64_t node = found->start; status == DT_OK && node < end; node++) {
        if (dt_ir_operation_at(graph, node)->kind == DT_IR_ALLOCATE &&
            roles[graph->buffers.items[graph->nodes.items[node].first]] == STATE) {
            status = DT_LIST_ADD(&found->allocations, node);
        }
    }
    free(roles);
    return status;
}
