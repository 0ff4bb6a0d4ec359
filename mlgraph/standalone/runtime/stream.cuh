/* A GPU's stream, in the place of the pool of threads.

   The interpreter queues launches and copies, and waits only to read a count, a flag or the failure record. A GPU
   runs on after a check fails, with 0 for a bad index, so the record is read before all that could not be taken
   back: the commit, and a custom kernel, which an `assert` may protect. */
#define MLG_POOL_IS_A_STREAM

typedef const struct {
    const void *function;
    unsigned grid[3], block[3];
    int buffer_count, has_checks, is_custom;
} MlgKernel;

typedef struct MlgPool {
    cudaStream_t stream;
    cudaError_t fault;  /* the first. After one nothing more is queued, and the failure word is negative */
    const char *record; /* of failures, on the device */
    i64 failure[2];     /* as it was last read */
    char *fetched;      /* pinned: the record, and then what was asked for */
    int has_pending_checks;
} MlgPool;

static void note(MlgPool *pool, cudaError_t outcome) {
    if (outcome && !pool->fault) pool->fault = outcome, pool->failure[0] = -1;
}

static void mlg_copy(MlgPool *pool, char *target, const char *source, i64 bytes, i64 threads) {
    if (bytes && !pool->fault) note(pool, cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, pool->stream));
}

static const char *mlg_fetch(MlgPool *pool, const char *buffer, i64 bytes) {
    char *value = pool->fetched + sizeof pool->failure;
    if (!bytes && !pool->has_pending_checks) return value;
    mlg_copy(pool, value, buffer, bytes, 1);
    if (pool->has_pending_checks) mlg_copy(pool, pool->fetched, pool->record, sizeof pool->failure, 1);
    note(pool, cudaStreamSynchronize(pool->stream));
    if (pool->has_pending_checks && !pool->fault) memcpy(pool->failure, pool->fetched, sizeof pool->failure);
    pool->has_pending_checks = 0;
    return value;
}

static void mlg_run_tasks(MlgPool *pool, MlgKernel *kernel, void **buffers, i64 tasks, i64 threads) {
    if (kernel->is_custom) mlg_fetch(pool, 0, 0);
    if (pool->failure[0] || !tasks) return;
    void *parameters[kernel->buffer_count + 1];
    for (int n = 0; n < kernel->buffer_count; n++) parameters[n] = &buffers[n];
    dim3 grid(kernel->grid[0], kernel->grid[1], kernel->grid[2]), block(kernel->block[0], kernel->block[1], kernel->block[2]);
    note(pool, cudaLaunchKernel(kernel->function, grid, block, parameters, 0, pool->stream));
    pool->has_pending_checks |= kernel->has_checks;
}
