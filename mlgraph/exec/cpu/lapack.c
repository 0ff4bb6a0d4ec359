/* A plan's LAPACK calls. Each is a kernel of one task, whose first buffer is its `Call`. Columns are contiguous.

   The library's own threads would fight ours, and their number would change the bits. So it is held to one, and
   the work is cut up here, by shape alone: a batch into shares, and a large matrix into blocks of columns. The
   routines of all four element types take the same pointers, so elements are just bytes here. */
#ifndef MLG_API
#define MLG_API
#endif

typedef long long i64;
struct MlgPool;
typedef void Kernel(void **buffers, i64 task);

typedef struct {
    void (*potrf)(char *, int *, void *, int *, int *);
    void (*getrf)(int *, int *, void *, int *, int *, int *);
    void (*laswp)(int *, void *, int *, int *, int *, int *, int *);
    void (*geqrf)(int *, int *, void *, int *, void *, void *, int *, int *);
    void (*orgqr)(int *, int *, int *, void *, int *, void *, void *, int *, int *);
    void *syevd, *gesdd; /* complex ones take a real workspace too */
    void (*trsm)(char *, char *, char *, char *, int *, int *, void *, void *, int *, void *, int *);
    void (*trsv)(char *, char *, char *, int *, void *, int *, void *, int *);
    void (*gemm)(char *, char *, int *, int *, int *, void *, void *, int *, void *, int *, void *, void *, int *);
    int (*get_threads)(void); /* null if the library is of an unknown make */
    void (*set_threads)(int);
    void (*run_tasks)(struct MlgPool *, Kernel *, void **, i64 tasks, i64 threads);
    struct MlgPool *pool;
    void *one, *minus_one;
    i64 size, threads;
    i64 batch, m, n, parts, shares, share_bytes, work, real_work, vectors;
    i64 upper, transposed, unit, offset, leading, stride; /* of a triangle */
} Call;

enum { BLOCK = 128 };

#define INT(number) (&(int){(int)(number)})
#define AT(a, row, column) ((char *)(a) + ((column) * call->n + (row)) * call->size) /* in a square */

static i64 at_most(i64 x, i64 most) { return x < most ? x : most; }
static i64 blocks_in(i64 length) { return (length + BLOCK - 1) / BLOCK; }

static void *copied(void *target, void *source, i64 number, i64 bytes) {
    return __builtin_memcpy((char *)target + number * bytes, (char *)source + number * bytes, bytes);
}

/* ---- One matrix of the batch. A step's tasks take the call, the matrix, the step's first column, and more. ---- */

static void divide_block_row(void **step, i64 task) {
    Call *call = step[0];
    i64 n = call->n, k = (i64)step[2], j = k + (task + 1) * BLOCK;
    call->trsm("L", "U", "C", "N", INT(BLOCK), INT(at_most(n - j, BLOCK)), call->one, AT(step[1], k, k), INT(n),
               AT(step[1], k, j), INT(n));
}

static void update_upper_block(void **step, i64 task) {
    Call *call = step[0];
    i64 n = call->n, k = (i64)step[2], j = (blocks_in(n) - 1 - task) * BLOCK, width = at_most(n - j, BLOCK);
    call->gemm("C", "N", INT(j + width - k - BLOCK), INT(width), INT(BLOCK), call->minus_one, AT(step[1], k, k + BLOCK),
               INT(n), AT(step[1], k, j), INT(n), call->one, AT(step[1], k + BLOCK, j), INT(n));
}

static void one_potrf(Call *call, void **buffers, i64 number, char *workspace) {
    i64 n = call->n;
    void *a = copied(buffers[1], buffers[0], number, n * n * call->size);
    int *status = (int *)buffers[2] + number;
    for (i64 k = 0; k < n; k += BLOCK) {
        call->potrf("U", INT(at_most(n - k, BLOCK)), AT(a, k, k), INT(n), status);
        if (*status) return;
        void *step[] = {call, a, (void *)k};
        call->run_tasks(call->pool, divide_block_row, step, blocks_in(n - k) - 1, call->threads);
        call->run_tasks(call->pool, update_upper_block, step, blocks_in(n - k) - 1, call->threads);
    }
}

static void factor_panel(Call *call, void *a, i64 k, int *pivots) {
    i64 n = call->n, width = at_most(n - k, BLOCK);
    call->getrf(INT(n - k), INT(width), AT(a, k, k), INT(n), pivots + k, INT(0));
    for (i64 j = k; j < k + width; j++) pivots[j] += k;
}

/* The first task goes on to factor the next panel, while the others update what lies beyond it. */
static void eliminate_block(void **step, i64 task) {
    Call *call = step[0];
    void *a = step[1];
    i64 n = call->n, k = (i64)step[2], j = k + (task + 1) * BLOCK, width = at_most(n - j, BLOCK);
    call->laswp(INT(width), AT(a, 0, j), INT(n), INT(k + 1), INT(k + BLOCK), step[3], INT(1));
    call->trsm("L", "L", "N", "U", INT(BLOCK), INT(width), call->one, AT(a, k, k), INT(n), AT(a, k, j), INT(n));
    call->gemm("N", "N", INT(n - k - BLOCK), INT(width), INT(BLOCK), call->minus_one, AT(a, k + BLOCK, k), INT(n),
               AT(a, k, j), INT(n), call->one, AT(a, k + BLOCK, j), INT(n));
    if (task == 0) factor_panel(call, a, j, step[3]);
}

static void exchange_later_rows(void **step, i64 task) {
    Call *call = step[0];
    i64 n = call->n, j = task * BLOCK;
    call->laswp(INT(BLOCK), AT(step[1], 0, j), INT(n), INT(j + BLOCK + 1), INT(n), step[3], INT(1));
}

static void one_getrf(Call *call, void **buffers, i64 number, char *workspace) {
    i64 n = call->n;
    void *a = copied(buffers[1], buffers[0], number, n * n * call->size);
    void *step[] = {call, a, 0, (int *)buffers[2] + number * n};
    factor_panel(call, a, 0, step[3]);
    for (i64 k = 0; k + BLOCK < n; k += BLOCK) {
        step[2] = (void *)k;
        call->run_tasks(call->pool, eliminate_block, step, blocks_in(n - k) - 1, call->threads);
    }
    call->run_tasks(call->pool, exchange_later_rows, step, blocks_in(n) - 1, call->threads);
}

static void divide_block_of_rows(void **step, i64 task) {
    Call *call = step[0];
    i64 m = call->m, start = task * BLOCK;
    char *upper = call->upper ? "U" : "L", *unit = call->unit ? "U" : "N";
    if (m == 1)
        call->trsv(upper, call->transposed ? "N" : "T", unit, INT(call->n), step[1], INT(call->leading), step[2], INT(1));
    else
        call->trsm("R", upper, call->transposed ? "T" : "N", unit, INT(at_most(m - start, BLOCK)), INT(call->n),
                   call->one, step[1], INT(call->leading), (char *)step[2] + start * call->size, INT(m));
}

static void one_trsm(Call *call, void **buffers, i64 number, char *workspace) {
    char *a = (char *)buffers[0] + (call->offset + number * call->stride) * call->size;
    void *step[] = {call, a, copied(buffers[2], buffers[1], number, call->m * call->n * call->size)};
    call->run_tasks(call->pool, divide_block_of_rows, step, blocks_in(call->m), call->threads);
}

static void one_geqrf(Call *call, void **buffers, i64 number, char *workspace) {
    int *m = INT(call->m), *n = INT(call->n), *work = INT(call->work), *status = (int *)buffers[4] + number;
    i64 bytes = call->m * call->n * call->size;
    char *scales = (char *)buffers[3] + number * call->n * call->size;
    call->geqrf(m, n, copied(buffers[1], buffers[0], number, bytes), m, scales, workspace, work, status);
    call->orgqr(m, n, n, copied(buffers[2], buffers[1], number, bytes), m, scales, workspace, work, status);
}

/* A workspace holds elements, then reals, then integers. */
#define REALS (workspace + call->work * call->size)
#define INTEGERS (REALS + call->real_work * call->size / call->parts)
#define FIVE void *, void *, void *, void *, void *

static void one_syevd(Call *call, void **buffers, i64 number, char *workspace) {
    int *n = INT(call->n), *work = INT(call->work), *integers = INT(5 * call->n + 3), *status = (int *)buffers[3] + number;
    void *a = copied(buffers[1], buffers[0], number, call->n * call->n * call->size);
    char *job = call->vectors ? "V" : "N", *w = (char *)buffers[2] + number * call->n * call->size / call->parts;
    if (call->parts == 1)
        ((void (*)(FIVE, FIVE, void *))call->syevd)(job, "L", n, a, n, w, workspace, work, INTEGERS, integers, status);
    else
        ((void (*)(FIVE, FIVE, void *, void *, void *))call->syevd)(
            job, "L", n, a, n, w, workspace, work, REALS, INT(call->real_work), INTEGERS, integers, status);
}

static void one_gesdd(Call *call, void **buffers, i64 number, char *workspace) {
    int *m = INT(call->m), *n = INT(call->n), *work = INT(call->work), *status = (int *)buffers[5] + number;
    i64 row = call->n * call->size;
    void *a = copied(buffers[1], buffers[0], number, call->m * row);
    char *job = call->vectors ? "S" : "N", *u = (char *)buffers[2] + number * call->m * row;
    char *s = (char *)buffers[3] + number * row / call->parts, *vh = (char *)buffers[4] + number * call->n * row;
    if (call->parts == 1)
        ((void (*)(FIVE, FIVE, void *, void *, void *, void *))call->gesdd)(
            job, m, n, a, m, s, u, m, vh, n, workspace, work, INTEGERS, status);
    else
        ((void (*)(FIVE, FIVE, FIVE))call->gesdd)(job, m, n, a, m, s, u, m, vh, n, workspace, work, REALS, INTEGERS, status);
}

/* ---- The batch ---- */

typedef void Routine(Call *, void **buffers, i64 number, char *workspace);

static void run_share(void **batch, i64 share) {
    Call *call = batch[0];
    char *workspace = call->share_bytes ? (char *)batch[3] + share * call->share_bytes : 0;
    for (i64 number = call->batch * share / call->shares; number < call->batch * (share + 1) / call->shares; number++)
        ((Routine *)batch[1])(call, batch[2], number, workspace);
}

#ifdef MLG_LAPACK /* An export cannot know of another's calls, so it leaves the library at one thread. */
static void count_caller(Call *call, int change) {
    if (call->get_threads() > 1) call->set_threads(1);
}
#else
/* The library's thread count belongs to the process. The first call to begin notes it, and the last to end restores it. */
static void count_caller(Call *call, int change) {
    static char is_locked;
    static int callers, threads;
    while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) {}
    if (callers == 0) threads = call->get_threads();
    callers += change;
    if (threads > 1) call->set_threads(callers ? 1 : threads);
    __atomic_clear(&is_locked, __ATOMIC_RELEASE);
}
#endif

static void run_batch(Routine *routine, void **buffers, int tensors) {
    Call *call = buffers[0];
    void *batch[] = {call, (void *)routine, buffers + 1, call->share_bytes ? buffers[1 + tensors] : 0};
    if (call->get_threads) count_caller(call, 1);
    call->run_tasks(call->pool, run_share, batch, call->shares, call->threads);
    if (call->get_threads) count_caller(call, -1);
}

#define KERNEL(NAME, TENSORS) \
    MLG_API void mlg_##NAME(void **buffers, i64 task) { run_batch(one_##NAME, buffers, TENSORS); }
KERNEL(potrf, 3) KERNEL(getrf, 4) KERNEL(trsm, 3) KERNEL(geqrf, 5) KERNEL(syevd, 4) KERNEL(gesdd, 6)
