/* A model's memory and workers on the CPU. */
#include "library.h"

#if !defined(MLG_NO_THREADS) && defined(__linux__)
#include <sys/mman.h>
#endif

enum { HUGE_PAGES_FROM = 4 << 20, PAGE_BYTES = 1 << 16 /* a multiple of any system's */, BLOCK_ALIGNMENT = 256 };

static void ask_for_huge_pages(char *start, i64 bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGES_FROM) madvise(mlg_aligned(start, PAGE_BYTES), bytes - PAGE_BYTES, MADV_HUGEPAGE);
#endif
}

#ifdef MLG_NO_THREADS
static i64 threads_for(int wanted) { return 1; }
#else
/* By default, the cores that this process may use, within the quota of its container. */
static i64 threads_for(int wanted) {
    if (wanted > 0) return wanted;
    i64 cores = sysconf(_SC_NPROCESSORS_ONLN), quota, period;
#ifdef CPU_COUNT
    cpu_set_t usable;
    if (!sched_getaffinity(0, sizeof usable, &usable)) cores = CPU_COUNT(&usable);
#endif
    FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "r");
    if (!limit) return cores;
    if (fscanf(limit, "%lld %lld", &quota, &period) == 2 && quota < cores * period) cores = (quota + period - 1) / period;
    fclose(limit);
    return cores;
}
#endif

/* Large zeros from calloc take no memory until they are written. */
static int mlg_open(MlgModel *model, int threads, char *error) {
    const MlgLibrary *library = model->library;
    i64 bytes = library->bytes + library->log_bytes + BLOCK_ALIGNMENT;
    if (!(model->allocation = calloc(bytes, 1)))
        return mlg_fail(error, "there is not enough memory: %s needs %lld bytes", library->name, bytes);
    model->memory = mlg_aligned(model->allocation, BLOCK_ALIGNMENT);
    model->log = model->memory + library->bytes;
    ask_for_huge_pages(model->memory, library->filled_bytes);
    MlgFixed *fixed = (MlgFixed *)model->memory;
    model->failure = fixed->failure;
    fixed->pool = &model->pool;
    fixed->threads = model->threads = threads_for(threads);
    mlg_hire(&model->pool, model->threads);
    return 0;
}

/* Waits for the work that was handed over. It fails only if the device has. */
static int mlg_finish(MlgModel *model) { return 0; }

static void mlg_close(MlgModel *model) {
    mlg_dismiss(&model->pool);
    free(model->allocation);
}
