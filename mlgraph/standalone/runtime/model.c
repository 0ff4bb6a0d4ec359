/* What the header declares: a model's life, and a call of one of its graphs. */
#include "library.h"

enum { YIELDS_BEFORE_A_NAP = 1000 };

/* ---- A model ---- */

/* Why this thread's last `create` failed. As with errno, there is no model to keep it in. */
#ifdef MLG_NO_THREADS
static char mlg_create_error[MLG_ERROR_BYTES];
#else
static __thread char mlg_create_error[MLG_ERROR_BYTES];
#endif

static void mlg_destroy(MlgModel *model) {
    if (!model) return;
    mlg_close(model);
    free(model->own_allocation);
}

static MlgModel *mlg_create(const MlgLibrary *library, const char *weights_path, int threads) {
    void *allocation = calloc(1, sizeof(MlgModel) + __alignof__(MlgModel));
    if (!allocation) {
        mlg_fail(mlg_create_error, "there is not enough memory for %s", library->name);
        return 0;
    }
    MlgModel *model = (MlgModel *)mlg_aligned(allocation, __alignof__(MlgModel));
    model->own_allocation = allocation;
    model->library = library;
    if (!mlg_open(model, threads, mlg_create_error) && !mlg_load_weights(model, weights_path, mlg_create_error)) return model;
    mlg_destroy(model);
    return 0;
}

static const char *mlg_error(const MlgModel *model) { return model ? model->error : mlg_create_error; }

/* The calls of one model take turns, in the order in which they came. */
static void take_turn(MlgModel *model) {
    i64 ticket = MLG_ADD(model->tickets, 1);
    for (i64 tries = 0; MLG_LOAD(model->served) != ticket; tries++) {
        if (tries < YIELDS_BEFORE_A_NAP) mlg_yield();
        else mlg_nap();
    }
}

static void end_turn(MlgModel *model) { MLG_ADD(model->served, 1); }

static void *mlg_state(MlgModel *model, const char *name, size_t *bytes) {
    if (bytes) *bytes = 0;
    if (!model) return 0;
    for (i64 n = 0; name && n < model->library->state_count; n++) {
        const MlgNamedState *state = &model->library->states[n];
        if (strcmp(state->name, name)) continue;
        if (bytes) *bytes = state->bytes;
        return model->memory + state->at;
    }
    take_turn(model);
    mlg_fail(model->error, "%s has no state '%s': its header lists them", model->library->name, name ? name : "");
    end_turn(model);
    return 0;
}

static int mlg_save(MlgModel *model, const char *path) {
    if (!model) return 1;
    take_turn(model);
    int has_failed = mlg_finish(model) || mlg_save_weights(model, path);
    end_turn(model);
    return has_failed;
}

/* ---- A call ---- */

/* What the caller gave, in the order of the graph's tables. */
typedef struct {
    const MlgGraph *graph;
    i64 *sizes; /* with room for those of the results */
    void *const *tensors;
    const MlgRows *matrices;
    MlgHeld *held; /* for each of those, which the model takes over if the call succeeds */
} MlgCall;

static int overlap(const void *x, i64 x_bytes, const void *y, i64 y_bytes) {
    return (i64)x < (i64)y + y_bytes && (i64)y < (i64)x + x_bytes;
}

static int is_in_a_state(const MlgModel *model, const void *tensor, i64 bytes) {
    return overlap(tensor, bytes, model->memory, model->library->states_end);
}

static int check_arguments(MlgModel *model, MlgCall call) {
    const MlgGraph *graph = call.graph;
    for (i64 n = 0; n < graph->given_size_count; n++)
        if (call.sizes[n] < 0 || call.sizes[n] > graph->sizes[n].most)
            return mlg_fail(model->error, "the size %s of %s must be from 0 to its bound of %lld, but it is %lld",
                            graph->sizes[n].name, graph->name, graph->sizes[n].most, call.sizes[n]);
    for (i64 n = 0; n < graph->argument_count; n++) {
        const MlgTensor *tensor = &graph->tensors[n];
        i64 bytes = graph->bytes_of(n, call.sizes);
        if (bytes < 0)
            return mlg_fail(model->error, "these sizes give '%s' of %s a negative length", tensor->name, graph->name);
        if (bytes && tensor->base && !call.tensors[n])
            return mlg_fail(model->error, "'%s' of %s is null", tensor->name, graph->name);
        if (bytes && graph->writes_states && is_in_a_state(model, call.tensors[n], bytes))
            return mlg_fail(model->error, "'%s' of %s lies in a state, which the call may overwrite: pass a copy",
                            tensor->name, graph->name);
    }
    for (i64 n = 0; n < graph->matrix_count; n++)
        if (mlg_check_matrix(model, graph->name, &graph->matrices[n], call.matrices[n])) return 1;
    return 0;
}

/* Kernels take it that nothing else lies where they write. */
static int needs_its_room(const MlgModel *model, MlgCall call, i64 result) {
    const MlgGraph *graph = call.graph;
    const void *target = call.tensors[result];
    if (graph->tensors[result].is_staged || !target) return 1;
    i64 bytes = graph->tensors[result].most_bytes;
    for (i64 n = 0; n < result; n++) {
        i64 used = n < graph->argument_count ? graph->bytes_of(n, call.sizes) : graph->tensors[n].most_bytes;
        if (!graph->tensors[n].is_staged && overlap(target, bytes, call.tensors[n], used)) return 1;
    }
    return is_in_a_state(model, target, bytes);
}

static void bind_call(MlgModel *model, MlgCall call, char **bases) {
    const MlgGraph *graph = call.graph;
    for (i64 n = 0; n < graph->base_count; n++) bases[n] = model->memory + graph->bases[n];
    bases[MLG_RECORD] = 0;
    for (i64 n = 0; n < graph->matrix_count; n++)
        call.held[n] = mlg_take_matrix(model, &graph->matrices[n], call.matrices[n], bases);
    for (i64 n = 0; n < graph->given_size_count; n++)
        mlg_copy(&model->pool, model->memory + graph->sizes[n].at, (const char *)&call.sizes[n], sizeof(i64), 1);
    for (i64 n = 0; n < graph->argument_count; n++) {
        const MlgTensor *tensor = &graph->tensors[n];
        i64 bytes = graph->bytes_of(n, call.sizes);
        if (!tensor->base || !bytes) continue; /* kernels read a first row even of an empty one */
        if (tensor->is_staged) mlg_copy(&model->pool, bases[tensor->base], (const char *)call.tensors[n], bytes, model->threads);
        else bases[tensor->base] = (char *)call.tensors[n];
    }
    for (i64 n = graph->argument_count; n < graph->tensor_count; n++)
        if (!needs_its_room(model, call, n)) bases[graph->tensors[n].base] = (char *)call.tensors[n];
}

static MlgStatus run_graph(MlgModel *model, const MlgGraph *graph, char **bases) {
    MlgState states[graph->at_risk_count + 1];
    for (i64 n = 0; n < graph->at_risk_count; n++) {
        const MlgStateAtRisk *each = &graph->at_risk[n];
        MlgState state = {model->memory + each->at, each->bytes, each->item_size, each->spare_at};
        states[n] = state;
    }
    MlgSchedule schedule = {graph->code, graph->start, &model->pool, model->threads, model->failure, 0,
                            graph->log_size, graph->at_risk_count, states, 0};
    return mlg_run(&schedule, bases, model->log, model->memory + model->library->spare_at, 0, 0);
}

static void deliver_results(MlgModel *model, MlgCall call, char **bases) {
    const MlgGraph *graph = call.graph;
    for (i64 n = graph->given_size_count; n < graph->size_count; n++)
        call.sizes[n] = *(const i64 *)mlg_fetch(&model->pool, model->memory + graph->sizes[n].at, sizeof(i64));
    for (i64 n = graph->argument_count; n < graph->tensor_count && !*model->failure; n++) {
        char *target = (char *)call.tensors[n], *made = bases[graph->tensors[n].base];
        if (target && target != made) mlg_copy(&model->pool, target, made, graph->bytes_of(n, call.sizes), model->threads);
    }
}

static int report_failure(MlgModel *model, const MlgGraph *graph) {
    char *end = model->error;
    for (const char *letter = graph->messages[model->failure[0] - 1]; *letter; letter++) {
        if (*letter == '\1') end += snprintf(end, MLG_NUMBER_BYTES + 1, "%lld", model->failure[1]);
        else *end++ = *letter;
    }
    *end = 0;
    model->failure[0] = ((MlgFixed *)model->memory)->failure[0] = 0;
    return 1;
}

static int call_in_turn(MlgModel *model, MlgCall call) {
    char *bases[call.graph->base_count];
    if (check_arguments(model, call)) return 1;
    bind_call(model, call, bases);
    MlgStatus status = run_graph(model, call.graph, bases);
    if (status == MLG_FAILED) return mlg_finish(model) || report_failure(model, call.graph);
    for (i64 n = 0; n < call.graph->matrix_count; n++) model->held[call.graph->matrices[n].number] = call.held[n];
    deliver_results(model, call, bases);
    return mlg_finish(model);
}

static int mlg_call(MlgModel *model, const MlgGraph *graph, i64 *sizes, void *const *tensors, const MlgRows *matrices) {
    if (!model) return 1;
    MlgHeld held[MLG_MATRICES + 1];
    MlgCall call = {graph, sizes, tensors, matrices, held};
    take_turn(model);
    int has_failed = call_in_turn(model, call);
    end_turn(model);
    return has_failed;
}
