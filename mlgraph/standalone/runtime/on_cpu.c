/* A model's memory and workers on the CPU. */
#include "library.h"

#if !defined(MLG_NO_THREADS) && defined(__linux__)
#include <sys/mman.h>
#endif

enum { HUGE_PAGES_FROM = 4 << 20, PAGE_BYTES = 1 << 16 /* a multiple of any system's */, BLOCK_ALIGNMENT = 256 };

static char *aligned_up(char *address, i64 alignment) { return address + (-(i64)address & (alignment - 1)); }

static void ask_for_huge_pages(char *start, i64 bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGES_FROM) madvise(aligned_up(start, PAGE_BYTES), bytes - PAGE_BYTES, MADV_HUGEPAGE);
#endif
}

static i64 threads_for(int wanted) {
#ifdef MLG_NO_THREADS
    return 1;
#else
    return wanted > 0 ? wanted : sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

/* Large zeros from calloc take no memory until they are written. */
static int mlg_open(MlgModel *model, int threads, char *error) {
    const MlgLibrary *library = model->library;
    i64 bytes = library->bytes + library->log_bytes + BLOCK_ALIGNMENT;
    if (!(model->allocation = calloc(bytes, 1)))
        return mlg_fail(error, "there is not enough memory: %s needs %lld bytes", library->name, bytes);
    model->memory = aligned_up(model->allocation, BLOCK_ALIGNMENT);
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
