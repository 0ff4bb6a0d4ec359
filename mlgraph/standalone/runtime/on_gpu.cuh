/* A model's memory and stream on a GPU.

   The block is managed memory, so that the caller can reach the states, and the host can read the weights, transpose
   a matrix and rewind a call. It does those only while the stream is idle, as a card that shares its memory with the
   host demands. But it writes tags to the undo log meanwhile, so that is pinned. */
#include "library.h"

/* No pragma stops nvcc from fusing a multiply with an add, so this finds out whether it did. */
static __global__ void __launch_bounds__(1) mlg_multiply_and_add(float *x) {
    x[0] = x[0] * x[1] + x[2];
}

static int fuses_multiply_adds(MlgModel *model) {
    static MlgKernel kernel = {(const void *)mlg_multiply_and_add, {1, 1, 1}, {1, 1, 1}, 1, 0, 0};
    float *x = (float *)model->log;
    void *buffers[] = {x};
    x[0] = x[1] = 4097, x[2] = -4096 * 4098.0f; /* the square is one more than a float can hold */
    mlg_run_tasks(&model->pool, &kernel, buffers, 1, 1);
    note(&model->pool, cudaStreamSynchronize(model->pool.stream));
    return x[0] != 0;
}

static int mlg_open(MlgModel *model, int threads, char *error) {
    const MlgLibrary *library = model->library;
    MlgPool *pool = &model->pool;
    i64 log_bytes = library->log_bytes + 16, fetched_bytes = sizeof pool->failure + library->fetched_bytes;
    note(pool, cudaStreamCreate(&pool->stream));
    if (!pool->fault) note(pool, cudaMallocHost((void **)&model->log, log_bytes + fetched_bytes));
    if (!pool->fault) note(pool, cudaMallocManaged(&model->allocation, library->bytes, cudaMemAttachGlobal));
    if (!pool->fault) note(pool, cudaStreamAttachMemAsync(pool->stream, model->allocation, 0, cudaMemAttachSingle));
    if (!pool->fault) note(pool, cudaMemsetAsync(model->allocation, 0, library->bytes, pool->stream));
    int fuses = !pool->fault && fuses_multiply_adds(model);
    if (pool->fault) return mlg_fail(error, "%s cannot use the GPU: %s", library->name, cudaGetErrorString(pool->fault));
    if (fuses) return mlg_fail(error, "%s.cu must be built with nvcc --fmad=false", library->name);
    pool->record = model->memory = (char *)model->allocation;
    pool->fetched = model->log + log_bytes;
    model->failure = pool->failure;
    return 0;
}

static int mlg_finish(MlgModel *model) {
    MlgPool *pool = &model->pool;
    note(pool, cudaStreamSynchronize(pool->stream));
    if (!pool->fault) return 0;
    return mlg_fail(model->error, "the GPU has failed, and the model's state is lost: %s", cudaGetErrorString(pool->fault));
}

static void mlg_close(MlgModel *model) {
    if (model->allocation) cudaFree(model->allocation);
    if (model->log) cudaFreeHost(model->log);
    if (model->pool.stream) cudaStreamDestroy(model->pool.stream);
}
