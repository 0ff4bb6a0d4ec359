/* Runs one launch on the CPU, with a fiber for each thread of a block.

   Blocks run one after another, and so do the warps of a block, each as far as it can go. That is as far
   from lockstep as CUDA allows, so a missing barrier shows in one direction or the other. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef void Kernel(mlg_machine *, void **buffers);

enum { WARP = 32, MOST_THREADS = 1024, MOST_SHARED = 48 << 10, STACK_BYTES = 512 << 10 };
enum { NEW, READY, AT_BARRIER, AT_EXCHANGE, FINISHED, REFUSED };
/* `Outcome` in launcher.py has the same order. */
enum { DONE, BARRIER_SKIPPED, EXCHANGE_SKIPPED, TOO_MUCH_SHARED, BAD_ADDRESS, WROTE_OUTSIDE, TRAPPED, NO_MEMORY, UNDEFINED };

typedef struct {
    u64 size, written;
} Extent;

typedef struct {
    mlg_triple grid, block;
    int reverse, count;
    void **buffers;
    const Extent *extents; /* if not null, the kernel works on fenced copies of its buffers */
    int line, buffer;      /* of the fault, where known */
    mlg_triple at_block, at_thread;
    const char *undefined; /* what the kernel did, if that is the fault */
} Launch;

/* ---- Switching ----
   Saves the callee-saved registers and the stack pointer, and takes up those of another fiber. */

void mlg_switch(void **save, void *resume);
#ifdef __APPLE__
#define SWITCH ".text\n.p2align 4\n_mlg_switch:\n"
#else
#define SWITCH ".text\n.p2align 4\n.globl mlg_switch\n.hidden mlg_switch\nmlg_switch:\n"
#endif
#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
__asm__(SWITCH "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
               "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
               "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\npop %rax\njmp *%rax\n");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
#define PAIRS(op)                                                                                     \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n"                      \
    op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n"                  \
    op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
__asm__(SWITCH "sub sp, sp, 160\n" PAIRS("stp") "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n" PAIRS("ldp")
               "add sp, sp, 160\nret\n");
#else
#error "the emulator runs on x86-64 and on 64-bit Arm"
#endif

/* ---- Scheduling ---- */

typedef struct {
    void *stack_pointer;
    mlg_triple id;
    int state, site, line;
    unsigned mask, present;
    u64 value;
} Fiber;

static struct {
    mlg_machine machine;
    Kernel *kernel;
    void **buffers;
    Fiber fibers[MOST_THREADS], *running;
    void *scheduler;
    char *stacks;
    int stacks_taken, votes, tally;
    u64 exchanged[WARP];
    const char *undefined;
} gpu;

static void suspend(int state, int line) {
    gpu.running->state = state, gpu.running->line = line;
    mlg_switch(&gpu.running->stack_pointer, gpu.scheduler);
}

static int barrier(int site, int line, int vote) {
    gpu.running->site = site, gpu.votes += vote != 0;
    suspend(AT_BARRIER, line);
    return gpu.tally;
}

static const u64 *exchange(unsigned mask, u64 value, unsigned *present, int line) {
    gpu.running->mask = mask, gpu.running->value = value;
    suspend(AT_EXCHANGE, line);
    *present = gpu.running->present;
    return gpu.exchanged;
}

static void refuse(const char *what, int line) {
    gpu.undefined = what;
    suspend(REFUSED, line);
}

static void begin(void) {
    gpu.kernel(&gpu.machine, gpu.buffers);
    suspend(FINISHED, 0);
}

/* A thread that finishes without waiting leaves its stack to the next. */
static void resume(Fiber *fiber) {
    int is_new = fiber->state == NEW;
    if (is_new) {
        int number = gpu.stacks_taken++; /* the tops are staggered, to fall in different cache sets */
        void **frame = (void **)(gpu.stacks + (number + 1L) * STACK_BYTES - number % 64 * 320) - FRAME_WORDS;
        frame[RETURN_WORD] = (void *)begin;
        fiber->stack_pointer = frame;
    }
    gpu.running = fiber, gpu.machine.thread = fiber->id;
    mlg_switch(&gpu.scheduler, fiber->stack_pointer);
    gpu.stacks_taken -= is_new && fiber->state == FINISHED;
}

/* Completes each exchange that all the living lanes of its mask have reached. */
static int release_exchanges(Fiber *warp, int lanes) {
    int released = 0;
    for (int first = 0; first < lanes; first++) {
        if (warp[first].state != AT_EXCHANGE) continue;
        unsigned mask = warp[first].mask, present = 0, absent = 0;
        for (int lane = 0; lane < lanes; lane++) {
            if (!(mask >> lane & 1) || warp[lane].state == FINISHED) continue;
            if (warp[lane].state == AT_EXCHANGE && warp[lane].mask == mask) present |= 1u << lane;
            else absent = 1;
        }
        if (absent || !(present >> first & 1)) continue;
        for (int lane = 0; lane < lanes; lane++)
            if (present >> lane & 1)
                gpu.exchanged[lane] = warp[lane].value, warp[lane].present = present, warp[lane].state = READY;
        released = 1;
    }
    return released;
}

static int blame(Launch *launch, const Fiber *fiber, int outcome) {
    launch->line = fiber->line, gpu.machine.thread = fiber->id;
    return outcome;
}

static int run_block(Launch *launch, int threads) {
    int warps = (threads + WARP - 1) / WARP;
    gpu.machine.blocks_begun++;
    gpu.machine.shared_bytes = gpu.stacks_taken = gpu.votes = 0;
    for (int n = 0; n < threads; n++) gpu.fibers[n].state = NEW;
    for (;;) {
        for (int n = 0; n < warps; n++) {
            int first = (launch->reverse ? warps - 1 - n : n) * WARP;
            int lanes = threads - first < WARP ? threads - first : WARP;
            do {
                for (int lane = 0; lane < lanes; lane++) {
                    Fiber *fiber = &gpu.fibers[first + (launch->reverse ? lanes - 1 - lane : lane)];
                    if (fiber->state <= READY) resume(fiber);
                    if (fiber->state == REFUSED) return blame(launch, fiber, UNDEFINED);
                }
            } while (release_exchanges(gpu.fibers + first, lanes));
        }
        if (gpu.machine.shared_bytes > MOST_SHARED) return TOO_MUCH_SHARED;
        Fiber *waiting = 0;
        for (Fiber *fiber = gpu.fibers + threads; fiber-- > gpu.fibers;) {
            if (fiber->state == AT_EXCHANGE) return blame(launch, fiber, EXCHANGE_SKIPPED);
            if (fiber->state == AT_BARRIER) waiting = fiber;
        }
        if (!waiting) return DONE;
        for (Fiber *fiber = gpu.fibers; fiber < gpu.fibers + threads; fiber++) {
            if (fiber->state != AT_BARRIER || fiber->site != waiting->site) return blame(launch, waiting, BARRIER_SKIPPED);
            fiber->state = READY;
        }
        gpu.tally = gpu.votes, gpu.votes = 0;
    }
}

static mlg_triple unflatten(u64 number, mlg_triple size) {
    return (mlg_triple){number % size.x, number / size.x % size.y, number / size.x / size.y};
}

static int run_grid(Launch *launch) {
    int threads = launch->block.x * launch->block.y * launch->block.z, outcome = DONE;
    u64 blocks = (u64)launch->grid.x * launch->grid.y * launch->grid.z;
    for (int n = 0; n < threads; n++) gpu.fibers[n].id = unflatten(n, launch->block);
    for (u64 n = 0; n < blocks && outcome == DONE; n++) {
        gpu.machine.block = unflatten(launch->reverse ? blocks - 1 - n : n, launch->grid);
        outcome = run_block(launch, threads);
    }
    return outcome;
}

/* ---- Fences ----
   A copy of a buffer ends near the end of its pages, with unmapped memory on both sides. The rest of the
   pages holds a pattern, which shows the writes that are too near to fault. */

static const u64 FENCE_BYTES = 1ULL << 30;
enum { PATTERN = 0xA5 };

typedef struct {
    char *pages, *data;
    u64 size; /* of the pages */
} Fenced;

static int fence(Fenced *copy, const void *buffer, Extent extent) {
    u64 page = sysconf(_SC_PAGESIZE), padded = (extent.size + 15) / 16 * 16;
    copy->size = (padded + page - 1) / page * page;
    char *start = mmap(0, copy->size + 2 * FENCE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NO_MEMORY;
    copy->pages = start + FENCE_BYTES, copy->data = copy->pages + copy->size - padded;
    if (mprotect(copy->pages, copy->size, PROT_READ | PROT_WRITE)) return NO_MEMORY;
    memset(copy->pages, PATTERN, copy->size);
    memcpy(copy->data, buffer, extent.size);
    if (!extent.written) mprotect(copy->pages, copy->size, PROT_READ);
    return DONE;
}

static int is_intact(const char *start, const char *end) {
    while (start < end && *start == (char)PATTERN) start++;
    return start == end;
}

static struct {
    sigjmp_buf escape;
    pthread_t thread;
    char *address;
    struct sigaction before[NSIG];
    char stack[64 << 10]; /* for the handler, in case the fault is a stack overflow */
} faults;
static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

static void on_fault(int signal, siginfo_t *info, void *context) {
    if (!pthread_equal(pthread_self(), faults.thread)) { /* not ours: it recurs, under the old handler */
        sigaction(signal, &faults.before[signal], 0);
        return;
    }
    faults.address = info->si_addr;
    siglongjmp(faults.escape, signal == SIGSEGV || signal == SIGBUS ? BAD_ADDRESS : TRAPPED);
}

static int run_catching_faults(Launch *launch) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    stack_t own = {.ss_sp = faults.stack, .ss_size = sizeof faults.stack}, before;
    faults.thread = pthread_self();
    sigaltstack(&own, &before);
    for (int n = 0; n < SIGNAL_COUNT; n++) sigaction(SIGNALS[n], &action, &faults.before[SIGNALS[n]]);
    int outcome;
    switch (sigsetjmp(faults.escape, 1)) {
    case DONE: outcome = run_grid(launch); break;
    case BAD_ADDRESS: outcome = BAD_ADDRESS; break;
    default: outcome = TRAPPED;
    }
    for (int n = 0; n < SIGNAL_COUNT; n++) sigaction(SIGNALS[n], &faults.before[SIGNALS[n]], 0);
    sigaltstack(&before, 0);
    return outcome;
}

static int run_fenced(Launch *launch) {
    Fenced copies[launch->count + 1];
    void *buffers[launch->count + 1];
    int outcome = DONE;
    memset(copies, 0, sizeof copies);
    for (int n = 0; n < launch->count && outcome == DONE; n++) {
        outcome = fence(&copies[n], launch->buffers[n], launch->extents[n]);
        buffers[n] = copies[n].data;
    }
    gpu.buffers = buffers;
    if (outcome == DONE) outcome = run_catching_faults(launch);
    for (int n = 0; n < launch->count; n++) {
        Fenced copy = copies[n];
        char *end = copy.pages + copy.size;
        if (outcome == BAD_ADDRESS && faults.address >= copy.pages - FENCE_BYTES && faults.address < end + FENCE_BYTES)
            launch->buffer = n;
        if (outcome == DONE && !(is_intact(copy.pages, copy.data) && is_intact(copy.data + launch->extents[n].size, end)))
            outcome = WROTE_OUTSIDE, launch->buffer = n;
    }
    for (int n = 0; n < launch->count && copies[n].pages; n++) {
        if (outcome == DONE && launch->extents[n].written) memcpy(launch->buffers[n], copies[n].data, launch->extents[n].size);
        munmap(copies[n].pages - FENCE_BYTES, copies[n].size + 2 * FENCE_BYTES);
    }
    return outcome;
}

/* ---- The entry ----
   Shared memory is static, so launches take turns. */

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static void forget_turn(void) { pthread_mutex_init(&turn, 0); }
__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(0, 0, forget_turn); }

static int make_stacks(void) {
    char *stacks = mmap(0, (u64)MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) return NO_MEMORY;
    for (u64 n = 0; n < MOST_THREADS; n++) mprotect(stacks + n * STACK_BYTES, sysconf(_SC_PAGESIZE), PROT_NONE);
    gpu.stacks = stacks;
    return DONE;
}

int mlg_emulate(Kernel *kernel, Launch *launch) {
    pthread_mutex_lock(&turn);
    int outcome = gpu.stacks ? DONE : make_stacks();
    gpu.kernel = kernel, gpu.buffers = launch->buffers;
    gpu.machine.grid_size = launch->grid, gpu.machine.block_size = launch->block;
    gpu.machine.barrier = barrier, gpu.machine.exchange = exchange, gpu.machine.refuse = refuse;
    launch->line = 0, launch->buffer = -1;
    if (outcome == DONE) outcome = launch->extents ? run_fenced(launch) : run_grid(launch);
    launch->at_block = gpu.machine.block, launch->at_thread = gpu.machine.thread, launch->undefined = gpu.undefined;
    pthread_mutex_unlock(&turn);
    return outcome;
}
