/* The CPU runtime: a thread pool, an interpreter for schedules, and the function that Python calls.
   native.py writes the words that this reads. Python's headers need not be installed, so the little
   of its stable ABI that is used is declared here. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef long long i64;
typedef void Kernel(void **buffers, i64 task);
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_SEQ_CST)
#define SWAP(x, old, value) __atomic_compare_exchange_n(&(x), &(old), value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#if defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define PAUSE() __asm__ volatile("yield")
#else
#define PAUSE()
#endif

/* Kernels flush subnormal results to zero, since some processors take a hundred times as long over them. */
#if defined(__x86_64__)
#define FLOAT_MODE() __builtin_ia32_stmxcsr()
#define SET_FLOAT_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#else
#define FLOAT_MODE() 0
#define SET_FLOAT_MODE(mode) (void)(mode)
#endif
enum { FLUSHING_MODE = 0x9F80 }; /* also rounds to nearest and traps nothing, whatever the caller had set */

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* ---- The pool ----
   Each thread starts on its own share of a kernel's tasks, so that it meets the data that it last wrote,
   and then takes from the far end of the others'. The caller waits only for tasks that have begun, so a
   worker that has no core costs nothing. */

enum { MOST_THREADS = 256, SPIN_NANOSECONDS = 200000, STACK_BYTES = 8 << 20 };

typedef struct {
    _Alignas(128) i64 range; /* the next task, and in the upper half the end */
} Share;

static struct {
    _Alignas(128) i64 round;
    Kernel *kernel;
    void **buffers;
    i64 threads;
    _Alignas(128) i64 unfinished;
    _Alignas(128) i64 in_use;
    i64 started, sleeping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Share shares[MOST_THREADS];
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

/* A task that has been claimed holds its round open, so the kernel is read only after the claim. */
static void work(i64 self) {
    i64 done = 0, threads = LOAD(pool.threads);
    for (i64 n = 0; n < threads && self < threads; n++) {
        Share *share = &pool.shares[(self + n) % threads];
        for (i64 range = LOAD(share->range); (range & 0xFFFFFFFF) < range >> 32;) {
            if (!SWAP(share->range, range, n ? range - (1LL << 32) : range + 1)) continue;
            pool.kernel(pool.buffers, n ? (range >> 32) - 1 : range & 0xFFFFFFFF);
            done++;
            range = LOAD(share->range);
        }
    }
    if (done) ADD(pool.unfinished, -done);
}

static void *worker(void *self) {
    SET_FLOAT_MODE(FLUSHING_MODE);
    for (i64 seen = 0;; work((i64)self)) {
        i64 deadline = 0;
        for (int spins = 1; LOAD(pool.round) == seen; spins++) {
            PAUSE();
            if (spins % 256) continue;
            if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
            if (nanoseconds() < deadline) {
                sched_yield();
                continue;
            }
            pthread_mutex_lock(&pool.mutex);
            ADD(pool.sleeping, 1);
            while (LOAD(pool.round) == seen) pthread_cond_wait(&pool.wake, &pool.mutex);
            ADD(pool.sleeping, -1);
            pthread_mutex_unlock(&pool.mutex);
        }
        seen = LOAD(pool.round);
    }
    return 0;
}

static void forget_workers(void) {
    pool.started = pool.sleeping = pool.in_use = pool.unfinished = 0;
    __builtin_memset(pool.shares, 0, sizeof pool.shares);
    pthread_mutex_init(&pool.mutex, 0);
    pthread_cond_init(&pool.wake, 0);
}

__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(0, 0, forget_workers); }

static void start_workers(i64 count) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    /* If one cannot start, the others take its share. */
    while (pool.started < count) pthread_create(&thread, &attributes, worker, (void *)++pool.started);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void launch(Kernel *kernel, void **buffers, i64 tasks, i64 threads) {
    i64 idle = 0;
    if (threads > tasks) threads = tasks;
    if (threads > MOST_THREADS) threads = MOST_THREADS;
    if (threads < 2 || !SWAP(pool.in_use, idle, 1)) {
        for (i64 task = 0; task < tasks; task++) kernel(buffers, task);
        return;
    }
    if (pool.started < threads - 1) start_workers(threads - 1);
    pool.kernel = kernel, pool.buffers = buffers;
    __atomic_store_n(&pool.threads, threads, __ATOMIC_RELAXED);
    __atomic_store_n(&pool.unfinished, tasks, __ATOMIC_RELAXED);
    for (i64 n = 0; n < threads; n++)
        __atomic_store_n(&pool.shares[n].range, tasks * n / threads | tasks * (n + 1) / threads << 32, __ATOMIC_RELEASE);
    ADD(pool.round, 1);
    if (LOAD(pool.sleeping)) {
        pthread_mutex_lock(&pool.mutex);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.mutex);
    }
    work(0);
    for (int spins = 1; LOAD(pool.unfinished); spins++) {
        PAUSE();
        if (spins % 1024 == 0) sched_yield();
    }
    __atomic_store_n(&pool.in_use, 0, __ATOMIC_RELEASE);
}

/* One kernel, for a plan that a GPU's runtime walks. */
void mlg_launch(Kernel *kernel, void **buffers, i64 tasks, i64 threads) {
    unsigned mode = FLOAT_MODE();
    SET_FLOAT_MODE(FLUSHING_MODE);
    launch(kernel, buffers, tasks, threads);
    SET_FLOAT_MODE(mode);
}

/* ---- Schedules ----
   A buffer is two words: which base it is measured from, and its offset. Base 0 is address 0, base 1 is the
   frame, and the rest are the function's parameters. */

typedef struct Object Object;
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
int PyErr_CheckSignals(void);

enum { END, LAUNCH, COPY, REPEAT, WHILE, BRANCH, CALL };
enum { DONE, FAILED, INTERRUPTED };
enum { POLL_NANOSECONDS = 50000000, COPY_CHUNK = 1 << 17 };

typedef struct {
    i64 *code, threads, *failure;
    i64 *timers; /* if not null: nanoseconds and runs, for each launch and copy */
    void *python;
    i64 last_poll, effort;
} Run;

/* Lets Python's signal handlers run now and then. If one raises, the call ends. */
static int interrupted(Run *run) {
    if (++run->effort < 64) return 0;
    i64 now = nanoseconds();
    run->effort = 0;
    if (!run->last_poll) run->last_poll = now;
    if (now - run->last_poll < POLL_NANOSECONDS) return 0;
    run->last_poll = now;
    PyEval_RestoreThread(run->python);
    int raised = PyErr_CheckSignals();
    run->python = PyEval_SaveThread();
    return raised;
}

static void copy_chunk(void **buffers, i64 task) {
    i64 start = task * COPY_CHUNK, left = (i64)buffers[2] - start;
    __builtin_memcpy((char *)buffers[1] + start, (char *)buffers[0] + start, left < COPY_CHUNK ? left : COPY_CHUNK);
}

#define BUFFER(words) (bases[(words)[0]] + (words)[1])

static int execute(Run *run, const i64 *step, char **bases) {
    for (int status = DONE;; step += step[1]) {
        const i64 *word = step + 2; /* after the step's kind and length */
        switch (step[0]) {
        case END:
            return DONE;
        case LAUNCH:   /* timer, kernel, tasks, count, buffers */
        case COPY: { /* the same, with the byte count as a third buffer */
            void *buffers[word[3] + 1];
            for (i64 n = 0; n < word[3]; n++) buffers[n] = BUFFER(word + 4 + 2 * n);
            i64 start = run->timers ? nanoseconds() : 0;
            if (step[0] == LAUNCH) launch((Kernel *)word[1], buffers, word[2], run->threads);
            else launch(copy_chunk, buffers, ((i64)buffers[2] + COPY_CHUNK - 1) / COPY_CHUNK, run->threads);
            if (run->timers) run->timers[2 * word[0]] += nanoseconds() - start, run->timers[2 * word[0] + 1]++;
            run->effort += word[2];
            if (*run->failure) return FAILED;
            break;
        }
        case REPEAT: /* the buffer that holds the count, body */
            for (i64 left = *(i64 *)BUFFER(word); left > 0 && status == DONE; left--)
                status = interrupted(run) ? INTERRUPTED : execute(run, word + 2, bases);
            break;
        case WHILE: /* condition, body */
            while (status == DONE && *BUFFER(word)) status = interrupted(run) ? INTERRUPTED : execute(run, word + 2, bases);
            break;
        case BRANCH: /* condition, length of the first body, both bodies */
            status = execute(run, word + 3 + (*BUFFER(word) ? 0 : word[2]), bases);
            break;
        case CALL: { /* where the callee starts, count, its bases */
            char *inner[word[1]];
            for (i64 n = 0; n < word[1]; n++) inner[n] = BUFFER(word + 2 + 2 * n);
            status = execute(run, run->code + word[0], inner);
        }
        }
        if (status != DONE) return status;
    }
}

/* ---- The entry ----
   It checks the arguments, makes the results and runs the schedule, with no Python in between. */

typedef struct {
    char *data;
    Object *owner;
    long length, item_size;
    int read_only, rank;
    char *format;
    long *shape, *strides, *suboffsets;
    void *internal;
} View;

int PyObject_GetBuffer(Object *, View *, int);
void PyBuffer_Release(View *), PyErr_Clear(void), Py_IncRef(Object *), Py_DecRef(Object *);
Object *PyObject_Type(Object *), *PyObject_CallObject(Object *, Object *), *PyTuple_New(long);
Object *PyCFunction_NewEx(void *, Object *, Object *);
int PyTuple_SetItem(Object *, long, Object *);
void *PyLong_AsVoidPtr(Object *);

enum { WRITABLE = 1, WITH_FORMAT = 4, WITH_STRIDES = 0x18, MOST_AXES = 16 };

typedef struct {
    i64 base, kind, item_size, rank, shape[MOST_AXES]; /* a negative size matches any */
} Argument;

typedef struct {
    i64 base;
    Object *shape_and_type;
} Result;

typedef struct {
    i64 *code, start, threads, *failure, *timers;
    i64 base_count;
    char **bases;
    i64 argument_count;
    Argument *arguments;
    i64 result_count;
    Result *results;
    i64 unwraps; /* the one result is returned as it is, and not in a tuple */
    Object *array_type, *make_array, *raise_failure, *mismatch;
} Entry;

static int fits(const View *view, const Argument *expected) {
    char kind = view->format[0] == 'q' ? 'l' : view->format[0];
    if (kind != expected->kind || view->format[1] || view->item_size != expected->item_size) return 0;
    if (view->rank != expected->rank || ((i64)view->data & (view->item_size - 1))) return 0;
    for (long axis = view->rank - 1, stride = view->item_size; axis >= 0; stride *= view->shape[axis--]) {
        if (expected->shape[axis] >= 0 && view->shape[axis] != expected->shape[axis]) return 0;
        if (view->length && view->shape[axis] > 1 && view->strides[axis] != stride) return 0;
    }
    return 1;
}

static Object *call(Object *self, Object **given, long count) {
    const Entry *entry = PyLong_AsVoidPtr(self);
    char *bases[entry->base_count + 1]; /* the last takes the arguments that go unread */
    View views[count + 1];
    Object *results = 0;
    long viewed = 0;
    __builtin_memcpy(bases, entry->bases, entry->base_count * sizeof *bases);
    int matches = count == entry->argument_count;
    while (matches && viewed < count) {
        Object *type = PyObject_Type(given[viewed]);
        Py_DecRef(type);
        matches = type == entry->array_type && !PyObject_GetBuffer(given[viewed], &views[viewed], WITH_FORMAT | WITH_STRIDES);
        if (!matches) break;
        matches = fits(&views[viewed], &entry->arguments[viewed]);
        bases[entry->arguments[viewed].base] = views[viewed].data;
        viewed++;
    }
    if (!matches) {
        PyErr_Clear();
        Py_IncRef(results = entry->mismatch);
        goto release;
    }
    if (!entry->unwraps && !(results = PyTuple_New(entry->result_count))) goto release;
    for (i64 n = 0; n < entry->result_count; n++) {
        View view;
        Object *array = PyObject_CallObject(entry->make_array, entry->results[n].shape_and_type);
        if (array && !entry->unwraps) PyTuple_SetItem(results, n, array);
        if (entry->unwraps) results = array;
        if (!array || PyObject_GetBuffer(array, &view, WRITABLE)) goto fail;
        bases[entry->results[n].base] = view.data;
        PyBuffer_Release(&view);
    }
    Run run = {entry->code, entry->threads, entry->failure, entry->timers, PyEval_SaveThread(), 0, 0};
    unsigned mode = FLOAT_MODE();
    SET_FLOAT_MODE(FLUSHING_MODE);
    int status = execute(&run, entry->code + entry->start, bases);
    SET_FLOAT_MODE(mode);
    PyEval_RestoreThread(run.python);
    if (status == DONE) goto release;
    if (status == FAILED) PyObject_CallObject(entry->raise_failure, 0);
fail:
    Py_DecRef(results);
    results = 0;
release:
    while (viewed) PyBuffer_Release(&views[--viewed]);
    return results;
}

/* A Python function for the entry whose address is the given integer. */
Object *mlg_function(Object *address) {
    enum { FASTCALL = 0x80 };
    static struct { const char *name; void *function; int flags; const char *doc; } method = {"run", call, FASTCALL, 0};
    return PyCFunction_NewEx(&method, address, 0);
}
