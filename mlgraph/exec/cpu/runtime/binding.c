/* The Python binding: makes a schedule into a function, so that a step is one native call with no Python inside.

   exec/cpu/executable.py fills in an `Entry`, and `mlg_function` wraps it. A call then

   1. checks its arguments through the buffer protocol, and returns NotImplemented unless all fit exactly, which
      sends the caller to the slow path that converts them or explains;
   2. makes the result arrays;
   3. takes the model's arena, releases the GIL, and runs the schedule. Whenever that polls, the GIL comes back for
      a moment so that signals' handlers can run.

   Python's headers need not be installed, so the little of its stable ABI that is used is declared here. */
#include "runtime.h"

/* ---- Python's stable ABI ---- */

typedef struct Object Object;

typedef struct { /* Py_buffer */
    char *data;
    Object *owner;
    long length, item_size;
    int read_only, rank;
    char *format;
    long *shape, *strides, *suboffsets;
    void *internal;
} View;

typedef struct { /* PyMethodDef */
    const char *name;
    Object *(*function)(Object *, Object **, long);
    int flags;
    const char *doc;
} Method;

enum { PyBUF_WRITABLE = 1, PyBUF_STRIDES = 0x18, Py_EQ = 2, METH_FASTCALL = 0x80 };

void Py_IncRef(Object *);
void Py_DecRef(Object *); /* which takes null */
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
int PyObject_GetBuffer(Object *, View *, int);
void PyBuffer_Release(View *);
Object *PyObject_Type(Object *);
Object *PyObject_GetAttr(Object *, Object *);
int PyObject_RichCompareBool(Object *, Object *, int);
Object *PyObject_CallObject(Object *, Object *);
Object *PyObject_CallFunctionObjArgs(Object *, ...);
Object *PyCFunction_NewEx(Method *, Object *, Object *);
Object *PyTuple_New(long);
int PyTuple_SetItem(Object *, long, Object *);
long PyList_Size(Object *);
void *PyLong_AsVoidPtr(Object *);
int PyErr_CheckSignals(void);
void PyErr_Clear(void);
void PyErr_Fetch(Object **, Object **, Object **);
void PyErr_NormalizeException(Object **, Object **, Object **);
int PyException_SetTraceback(Object *, Object *);

/* ---- The pool ---- */

MlgPool mlg_pool; /* all of a process's models share its threads */

static void forget_workers(void) { __builtin_memset(&mlg_pool, 0, sizeof mlg_pool); }

__attribute__((constructor)) static void let_pool_survive_forks(void) { mlg_on_fork(forget_workers); }

/* From any float mode, for a host that walks a plan itself, as the GPU's runtime does. */
void mlg_launch(MlgPool *pool, MlgKernel *kernel, void **buffers, i64 tasks, i64 threads) {
    unsigned mode = mlg_enter_float_mode();
    mlg_run_tasks(pool, kernel, buffers, tasks, threads);
    mlg_restore_float_mode(mode);
}

/* ---- What Python fills in ---- */

enum { MOST_AXES = 16, ANY_COUNT = -1, FIRST_SIZE = -2 };

typedef struct {
    Object *dtype;
    i64 base, alignment, rank, shape[MOST_AXES]; /* from FIRST_SIZE down, these number run-time sizes */
} Argument;

typedef struct {
    i64 base, bound;
} Size;

typedef struct {
    i64 base;
    Object *make, *shape_and_type;
} Result;

/* Memory that a model's calls take in turn. Its address is null while one has it, and when there is none. */
typedef struct {
    char *address;
    Object *owner;
} Lease;

/* Through this a signal's handler that uses the model gets to see the states as they were. */
typedef struct {
    void (*rewind)(MlgUndo *);
    MlgUndo *undo;
} Paused;

typedef struct {
    MlgSchedule schedule;
    i64 log_at; /* in the arena */
    i64 base_count;
    char **bases; /* those of the states; a call adds the others */
    i64 argument_count;
    Argument *arguments;
    i64 size_count;
    Size *sizes;
    i64 result_count;
    Result *results;
    i64 unwraps; /* the one result is returned as it is, and not in a tuple */
    Object *array_type, *bfloat16_array_type, *dtype_name, *raise_failure, *not_implemented;
    Object *postponed, *raise_postponed, *postpone; /* as in exec/interrupts.py */
    Lease *arena, *spare;
    Paused *paused;
} Entry;

/* ---- Signals ---- */

typedef struct {
    Paused *paused;
    void *thread_state;
} Host;

/* Calls a function with one argument, or none, and says whether it raised. */
static int raises(Object *function, Object *argument) {
    Object *result = PyObject_CallFunctionObjArgs(function, argument, (Object *)0);
    Py_DecRef(result);
    return !result;
}

/* The poll. If a handler raises, the run ends. */
static int handlers_raise(void *context, MlgUndo *undo) {
    Host *host = context;
    PyEval_RestoreThread(host->thread_state);
    Paused outer = *host->paused;
    *host->paused = (Paused){mlg_rewind, undo};
    int raised = PyErr_CheckSignals();
    *host->paused = outer;
    host->thread_state = PyEval_SaveThread();
    return raised;
}

/* A signal may have come since the commit. What its handler raises must not seem to have stopped the call. */
static int raises_after_commit(const Entry *entry) {
    if (!PyErr_CheckSignals()) return 0;
    Object *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    int raised = raises(entry->postpone, error);
    Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
    return raised;
}

/* ---- A call ---- */

/* The first axis with a run-time size gives it its value. An empty one takes the slow path, for memory to read. */
static int fits_size(const Entry *entry, i64 *sizes, i64 expected, i64 size) {
    if (expected > FIRST_SIZE) return expected == ANY_COUNT || size == expected;
    i64 number = FIRST_SIZE - expected;
    if (!sizes[number]) sizes[number] = size;
    return size && size == sizes[number] && size <= entry->sizes[number].bound;
}

static int fits(const Entry *entry, i64 *sizes, const View *view, const Argument *expected) {
    if (view->rank != expected->rank || ((i64)view->data & (expected->alignment - 1))) return 0;
    for (long axis = view->rank - 1, stride = view->item_size; axis >= 0; stride *= view->shape[axis--]) {
        if (!fits_size(entry, sizes, expected->shape[axis], view->shape[axis])) return 0;
        if (view->length && view->shape[axis] > 1 && view->strides[axis] != stride) return 0;
    }
    return 1;
}

/* Views the arguments up to the first that does not fit, and returns how many did. */
static long bind_arguments(const Entry *entry, Object **given, View *views, i64 *sizes, char **bases) {
    for (i64 n = 0; n < entry->size_count; n++) {
        sizes[n] = 0;
        bases[entry->sizes[n].base] = (char *)&sizes[n];
    }
    long n = 0;
    for (; n < entry->argument_count; n++) {
        Object *type = PyObject_Type(given[n]);
        Py_DecRef(type);
        if (type != entry->array_type && type != entry->bfloat16_array_type) break;
        Object *dtype = PyObject_GetAttr(given[n], entry->dtype_name); /* no buffer's format can name bfloat16 */
        int has_dtype = dtype && PyObject_RichCompareBool(dtype, entry->arguments[n].dtype, Py_EQ) == 1;
        Py_DecRef(dtype);
        if (!has_dtype || PyObject_GetBuffer(given[n], &views[n], PyBUF_STRIDES)) {
            PyErr_Clear();
            break;
        }
        if (!fits(entry, sizes, &views[n], &entry->arguments[n])) {
            PyBuffer_Release(&views[n]);
            break;
        }
        bases[entry->arguments[n].base] = views[n].data;
    }
    return n;
}

/* What the call will return, or null with an exception set. */
static Object *make_results(const Entry *entry, char **bases) {
    Object *results = 0;
    if (!entry->unwraps && !(results = PyTuple_New(entry->result_count))) return 0;
    for (i64 n = 0; n < entry->result_count; n++) {
        View view;
        Object *array = PyObject_CallObject(entry->results[n].make, entry->results[n].shape_and_type);
        if (entry->unwraps) results = array;
        else if (array) PyTuple_SetItem(results, n, array);
        if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) {
            Py_DecRef(results);
            return 0;
        }
        bases[entry->results[n].base] = view.data;
        PyBuffer_Release(&view);
    }
    return results;
}

static Lease take(Lease *lease) {
    Lease taken = *lease;
    Py_IncRef(taken.owner);
    lease->address = 0;
    return taken;
}

static void give_back(Lease *lease, Lease taken) {
    if (lease->owner == taken.owner) lease->address = taken.address;
    Py_DecRef(taken.owner);
}

/* Runs the schedule without the GIL. Unless it ends well, an exception is set. */
static int succeeds(const Entry *entry, char **bases) {
    Lease arena = take(entry->arena), spare = entry->schedule.state_count ? take(entry->spare) : (Lease){0, 0};
    bases[MLG_FRAME] = arena.address;
    Host host = {entry->paused, PyEval_SaveThread()};
    MlgStatus status = mlg_run(&entry->schedule, bases, arena.address + entry->log_at, spare.address, handlers_raise, &host);
    PyEval_RestoreThread(host.thread_state);
    give_back(entry->arena, arena);
    if (spare.owner) give_back(entry->spare, spare);
    if (status == MLG_FAILED) raises(entry->raise_failure, 0);
    return status == MLG_DONE || (status == MLG_COMMITTED && !raises_after_commit(entry));
}

static Object *call(Object *self, Object **given, long count) {
    const Entry *entry = PyLong_AsVoidPtr(self);
    if (PyList_Size(entry->postponed) && raises(entry->raise_postponed, 0)) return 0;
    if (entry->paused->undo) mlg_rewind(entry->paused->undo); /* a signal's handler makes this call */
    char *bases[entry->base_count + 1];                       /* the last takes the arguments that go unread */
    __builtin_memcpy(bases, entry->bases, entry->base_count * sizeof *bases);
    View views[count + 1];
    i64 sizes[entry->size_count + 1];
    int has_memory = entry->arena->address && (!entry->schedule.state_count || entry->spare->address);
    long viewed = has_memory && count == entry->argument_count ? bind_arguments(entry, given, views, sizes, bases) : -1;
    Object *results = entry->not_implemented;
    if (viewed < count) {
        Py_IncRef(results);
    } else if ((results = make_results(entry, bases)) && !succeeds(entry, bases)) {
        Py_DecRef(results);
        results = 0;
    }
    while (viewed > 0) PyBuffer_Release(&views[--viewed]);
    return results;
}

/* A Python function for the entry whose address is the given integer. */
Object *mlg_function(Object *address) {
    static Method method = {"run", call, METH_FASTCALL, 0};
    return PyCFunction_NewEx(&method, address, 0);
}
