// The part of CUDA's runtime that an export calls, on the emulator. It is strict where a card may be silent: work
// waits until its stream is synchronised, fresh memory is full of NaN, and the host faults on managed memory while
// the stream that it is attached to has work. FAKE_CUDA_FAULT=N makes the Nth call that can fail, fail.
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#define abs emulated_abs // device.h has its own
#define llabs emulated_llabs

enum cudaError_t { cudaSuccess, cudaErrorUnknown };
enum { cudaMemcpyDefault = 4, cudaMemAttachGlobal = 1, cudaMemAttachSingle = 4 };
struct dim3 {
    mlg_triple size;
    dim3(unsigned x, unsigned y, unsigned z) : size{x, y, z} {}
};

typedef void FakeEntry(mlg_machine *, void **);
struct FakeKernel { const void *function; FakeEntry *entry; int count; unsigned most_threads; };
static const FakeKernel *fake_kernel(const void *function);

struct FakeLaunch { // `Launch` in fibers.c
    mlg_triple grid, block;
    int reverse, count;
    void **buffers;
    const void *extents;
    int line, buffer;
    mlg_triple at_block, at_thread;
    const char *undefined;
};
extern "C" int mlg_emulate(FakeEntry *, FakeLaunch *);

struct FakeWork { // a launch, or else a copy, or with no source a fill with zeros
    FakeWork *next;
    FakeEntry *entry;
    FakeLaunch launch;
    void *target, *staged;
    const void *source;
    size_t bytes;
};
struct FakeStream { FakeWork *first, *last; void *attached; };
typedef FakeStream *cudaStream_t;

static struct FakeAllocation { char *start; size_t bytes; } fake_allocations[64];

static FakeAllocation *fake_allocation(const void *address) {
    for (auto &each : fake_allocations)
        if (address ? each.start <= address && address < each.start + each.bytes : !each.start) return &each;
    return 0;
}

static bool fake_fault() {
    static long calls;
    const char *number = getenv("FAKE_CUDA_FAULT");
    return number && ++calls == atol(number);
}

static void fake_protect(cudaStream_t stream, int access) {
    if (stream->attached) mprotect(stream->attached, fake_allocation(stream->attached)->bytes, access);
}

static cudaError_t fake_enqueue(cudaStream_t stream, FakeWork work) {
    FakeWork *kept = (FakeWork *)malloc(sizeof work);
    *kept = work;
    if (!stream->first) fake_protect(stream, PROT_NONE);
    stream->last = (stream->first ? stream->last->next : stream->first) = kept;
    return cudaSuccess;
}

static cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    int has_failed = fake_fault();
    fake_protect(stream, PROT_READ | PROT_WRITE);
    while (FakeWork *work = stream->first) {
        if (work->entry) has_failed |= mlg_emulate(work->entry, &work->launch);
        else if (work->source) memmove(work->target, work->source, work->bytes);
        else memset(work->target, 0, work->bytes);
        stream->first = work->next;
        free(work->staged), free(work);
    }
    return has_failed ? cudaErrorUnknown : cudaSuccess;
}

static cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    if (fake_fault()) return cudaErrorUnknown;
    *stream = (cudaStream_t)calloc(1, sizeof **stream);
    return cudaSuccess;
}

static cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    if (fake_fault()) return cudaErrorUnknown;
    *memory = memset(mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0xFF, bytes);
    *fake_allocation(0) = {(char *)*memory, bytes};
    return cudaSuccess;
}

static cudaError_t cudaFree(void *memory) {
    munmap(memory, fake_allocation(memory)->bytes);
    *fake_allocation(memory) = {};
    return cudaSuccess;
}

static cudaError_t cudaStreamDestroy(cudaStream_t stream) { return free(stream), cudaSuccess; }
static cudaError_t cudaMallocManaged(void **memory, size_t bytes, unsigned) { return cudaMallocHost(memory, bytes); }
static cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }
static const char *cudaGetErrorString(cudaError_t) { return "unknown error"; }

static cudaError_t cudaStreamAttachMemAsync(cudaStream_t stream, void *memory, size_t, unsigned) {
    return stream->attached = memory, cudaSuccess;
}

static cudaError_t cudaMemsetAsync(void *target, int, size_t bytes, cudaStream_t stream) {
    return fake_enqueue(stream, {0, 0, {}, target, 0, 0, bytes});
}

// Only from pageable memory to a device's is a copy sure to have read its source on return. That is not relied on.
static cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, int, cudaStream_t stream) {
    return fake_fault() ? cudaErrorUnknown : fake_enqueue(stream, {0, 0, {}, target, 0, source, bytes});
}

static cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters, size_t, cudaStream_t stream) {
    const FakeKernel *kernel = fake_kernel(function);
    unsigned threads = block.size.x * block.size.y * block.size.z;
    if (fake_fault() || !threads || threads > kernel->most_threads || !grid.size.x || !grid.size.y || !grid.size.z)
        return cudaErrorUnknown;
    void **buffers = (void **)calloc(kernel->count + 1, sizeof *buffers);
    for (int n = 0; n < kernel->count; n++) {
        buffers[n] = *(void **)parameters[n];
        if ((size_t)buffers[n] % 16 || !fake_allocation(buffers[n])) abort(); // misaligned, or the host's own
    }
    return fake_enqueue(stream, {0, kernel->entry, {grid.size, block.size, 0, kernel->count, buffers}, 0, buffers});
}
