/* A pool of threads, which runs one kernel at a time by work stealing.

   A launch is a round. The caller deals the tasks into one range for each thread and counts the round up, which the
   workers watch for. Each thread takes from the front of its own range, so that it meets the data that it last
   wrote, and then steals from the back of the others':

       dealt:   thread 0 [0 1 2 3]   thread 1 [4 5 6 7], and it has no core
       run:     thread 0 takes 0 1 2 3, and then 7 6 5 4

   A range is one word, so one compare-and-swap claims a task. The caller waits only for tasks that have begun, so a
   worker that is late, or never started, costs nothing. A caller that finds the pool in use runs its tasks alone. */
#include "runtime.h"

enum { SPIN_NANOSECONDS = 200000, COPY_CHUNK = 1 << 17 };

#define RANGE(next, end) ((next) | (end) << 32)
#define NEXT_OF(range) ((range) & 0xFFFFFFFF)
#define END_OF(range) ((range) >> 32)

/* A task that has been claimed holds its round open, so the kernel is read only after the claim. */
static void take_tasks(MlgPool *pool, i64 self) {
    i64 done = 0, threads = MLG_LOAD(pool->threads);
    if (self >= threads) return;
    for (i64 distance = 0; distance < threads; distance++) {
        i64 *share = &pool->shares[(self + distance) % threads].range;
        for (i64 range = MLG_LOAD(*share); NEXT_OF(range) < END_OF(range);) {
            i64 rest = distance ? range - RANGE(0, 1LL) : range + 1;
            if (!MLG_COMPARE_AND_SWAP(*share, range, rest)) continue;
            pool->kernel(pool->buffers, distance ? END_OF(range) - 1 : NEXT_OF(range));
            done++;
            range = MLG_LOAD(*share);
        }
    }
    if (done) MLG_ADD(pool->unfinished, -done);
}

/* Kernels follow each other within microseconds, so a worker spins for a while before it sleeps. */
static void wait_for_round_after(MlgPool *pool, i64 seen) {
    i64 deadline = 0;
    for (int spins = 1; MLG_LOAD(pool->round) == seen; spins++) {
        mlg_pause();
        if (spins % 256) continue;
        if (!deadline) deadline = mlg_nanoseconds() + SPIN_NANOSECONDS;
        if (mlg_nanoseconds() < deadline) mlg_yield();
        else mlg_sleep_while(pool->workers, &pool->round, seen);
    }
}

static void start_round(MlgPool *pool) {
    MLG_ADD(pool->round, 1);
    if (pool->workers) mlg_wake_sleepers(pool->workers);
}

static void *worker(void *argument) {
    struct MlgShare *share = argument;
    MlgPool *pool = share->pool;
    mlg_enter_float_mode();
    for (i64 seen = 0;;) {
        wait_for_round_after(pool, seen);
        seen = MLG_LOAD(pool->round);
        if (MLG_LOAD(pool->is_closed)) return 0;
        take_tasks(pool, share - pool->shares);
    }
}

/* One that cannot be started is not asked for again. */
void mlg_hire(MlgPool *pool, i64 threads) {
    while (pool->hired < threads - 1 && pool->hired < MLG_MOST_THREADS - 1) {
        if (!pool->hired) pool->workers = mlg_new_threads();
        struct MlgShare *share = &pool->shares[++pool->hired];
        share->pool = pool;
        if (pool->workers) mlg_start_thread(pool->workers, worker, share);
    }
}

void mlg_dismiss(MlgPool *pool) {
    MLG_ADD(pool->is_closed, 1);
    start_round(pool);
    if (pool->workers) mlg_join_threads(pool->workers);
}

static void share_tasks(MlgPool *pool, MlgKernel *kernel, void **buffers, i64 tasks, i64 threads) {
    i64 idle = 0;
    if (threads > tasks) threads = tasks;
    if (threads > MLG_MOST_THREADS) threads = MLG_MOST_THREADS;
    if (threads < 2 || !MLG_COMPARE_AND_SWAP(pool->in_use, idle, 1)) {
        for (i64 task = 0; task < tasks; task++) kernel(buffers, task);
        return;
    }
    mlg_hire(pool, threads);
    pool->kernel = kernel;
    pool->buffers = buffers;
    __atomic_store_n(&pool->threads, threads, __ATOMIC_RELAXED);
    __atomic_store_n(&pool->unfinished, tasks, __ATOMIC_RELAXED);
    for (i64 n = 0; n < threads; n++) {
        i64 range = RANGE(tasks * n / threads, tasks * (n + 1) / threads);
        __atomic_store_n(&pool->shares[n].range, range, __ATOMIC_RELEASE);
    }
    start_round(pool);
    take_tasks(pool, 0);
    for (int spins = 1; MLG_LOAD(pool->unfinished); spins++) {
        mlg_pause();
        if (spins % 1024 == 0) mlg_yield();
    }
    __atomic_store_n(&pool->in_use, 0, __ATOMIC_RELEASE);
}

/* Short enough to be inlined, so that a small step does without the pool. */
void mlg_run_tasks(MlgPool *pool, MlgKernel *kernel, void **buffers, i64 tasks, i64 threads) {
    if (tasks == 1) kernel(buffers, 0);
    else share_tasks(pool, kernel, buffers, tasks, threads);
}

static void copy_chunk(void **buffers, i64 task) {
    i64 start = task * COPY_CHUNK, left = (i64)buffers[2] - start;
    __builtin_memcpy((char *)buffers[1] + start, (char *)buffers[0] + start, left < COPY_CHUNK ? left : COPY_CHUNK);
}

void mlg_copy(MlgPool *pool, char *target, const char *source, i64 bytes, i64 threads) {
    void *buffers[] = {(void *)source, target, (void *)bytes};
    if (bytes <= COPY_CHUNK) __builtin_memcpy(target, source, bytes);
    else share_tasks(pool, copy_chunk, buffers, (bytes + COPY_CHUNK - 1) / COPY_CHUNK, threads);
}

const char *mlg_fetch(MlgPool *pool, const char *buffer, i64 bytes) { return buffer; }
