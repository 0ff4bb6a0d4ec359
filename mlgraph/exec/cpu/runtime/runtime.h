/* Runs a schedule: kernels, and the loops, branches and calls around them. It needs no Python, and allocates nothing.

   A schedule is an array of words. Each step is its kind, its length in words, and its operands. A body is a list
   of steps that ends with MLG_END, and lies inside the step that owns it. A buffer is two words: the number of a
   base, and an offset from it. So one array serves every call, and a host only fills in the bases:

       for _ in range(*count):      MLG_REPEAT, 15,  -1, 3, 0,
           kernel(x), in 8 tasks        MLG_LAUNCH, 8,  0, kernel, 8, 1,  4, 0,
                                        MLG_END, 2,
                                    MLG_END, 2

       char *bases[] = {0, arena, 0, (char *)&count, (char *)x};
       mlg_run(&schedule, bases, 0, 0, 0, 0);

   A run that fails or is interrupted leaves the states as they were. exec/cpu/words.py writes the words from a plan. */
#ifndef MLG_RUNTIME_H
#define MLG_RUNTIME_H

#include "platform.h"

/* ---- pool.c ----
   What does the work. An export for a GPU has a stream in its place, whose work is still to come when these return. */

#ifndef MLG_POOL_IS_A_STREAM
/* A kernel's tasks are independent, so they may run in any order and on any thread. */
typedef void MlgKernel(void **buffers, i64 task);

/* All zeros is a pool with no workers yet. Processors fetch cache lines in pairs, so what different threads write
   is 128 bytes apart. */
typedef struct MlgPool {
    _Alignas(128) i64 round;
    MlgKernel *kernel;
    void **buffers;
    i64 threads, is_closed;
    _Alignas(128) i64 unfinished;
    _Alignas(128) i64 in_use;
    i64 hired;
    MlgThreads *workers;
    struct MlgShare {
        _Alignas(128) i64 range;
        struct MlgPool *pool;
    } shares[MLG_MOST_THREADS];
} MlgPool;

/* Starts the workers that so many threads lack, which a launch would otherwise do. The second ends them all. */
MLG_API void mlg_hire(MlgPool *pool, i64 threads);
MLG_API void mlg_dismiss(MlgPool *pool);
#endif

/* Runs each task once, on up to so many threads. The caller is one of them, and is in the kernels' float mode. */
MLG_API void mlg_run_tasks(MlgPool *pool, MlgKernel *kernel, void **buffers, i64 tasks, i64 threads);
MLG_API void mlg_copy(MlgPool *pool, char *target, const char *source, i64 bytes, i64 threads);
/* Where the host can read a buffer, as the work so far leaves it. The failure word is then up to date too. */
MLG_API const char *mlg_fetch(MlgPool *pool, const char *buffer, i64 bytes);

/* ---- collectives.c ---- */

/* The other processes of a job. A nonzero answer fails the run. */
typedef struct MlgPeers MlgPeers;
struct MlgPeers {
    int (*advance)(MlgPeers *);    /* the collectives that are under way; nonzero if the ranks have split */
    int (*commit)(MlgPeers *);     /* waits until all ranks have got this far, or one has not */
    void (*drain)(MlgPeers *);     /* waits until no collective uses the arena or a state */
    int (*is_alarmed)(MlgPeers *); /* whether a rank that has failed is waiting for this one */
    i64 timer;                     /* of the oldest collective that is under way */
};

/* ---- undo.c ---- */

typedef struct {
    char *data;
    i64 bytes, item_size;
    i64 spare_at; /* where in the spare memory it may be copied whole */
} MlgState;

/* As `Record` in core/plan.py. A size of 0 asks for a copy of the whole state. */
typedef struct {
    i64 rows, row_bytes, rows_at, size;
} MlgRecordLayout;

typedef struct {
    const MlgState *states;
    i64 state_count;
    char *is_copied; /* for each state */
    char *spare;
    char *start, *end, *limit; /* of the log */
    int is_rewound;
    MlgPeers *peers;
} MlgUndo;

/* Where to write a record of a buffer's rows. Null if it needs none, or has been copied whole in its stead. */
MLG_API char *mlg_new_record(MlgUndo *undo, char *buffer, const MlgRecordLayout *layout, MlgPool *pool, i64 threads);
/* The first puts the states back as they were, and the second takes that back. A repeat of either does nothing. */
MLG_API void mlg_rewind(MlgUndo *undo);
MLG_API void mlg_replay(MlgUndo *undo);

/* ---- interpreter.c ---- */

/* The first bases: the one that constants are counted from, which may be address 0; the function's frame in the
   arena; and the record that a save is filling, which is null otherwise. The function's parameters follow. */
enum { MLG_FIXED, MLG_FRAME, MLG_RECORD, MLG_PARAMETERS };

enum {
    MLG_END,
    MLG_LAUNCH, /* timer, kernel, tasks, count, so many buffers */
    MLG_COPY,   /* timer, bytes, tasks, 2, source, target */
    MLG_REPEAT, /* a count, the buffer of an i64 that is the count if that is negative, body */
    MLG_WHILE,  /* the buffer of some one-byte flags, their number, body */
    MLG_BRANCH, /* condition, length of the first body, body if true, body if false */
    MLG_CALL,   /* where in the code the callee starts, count, so many buffers that are its bases */
    MLG_SAVE,   /* the buffer of a state, record layout, a body that fills the record */
    MLG_COMMIT, /* nothing after this fails, is interrupted or is saved */
};

typedef struct {
    const i64 *code;
    i64 start; /* of the entry function, in the code */
    MlgPool *pool;
    i64 threads;
    const i64 *failure; /* the number of a check that has failed, or negative if the device has. The host clears it */
    i64 *timers;        /* null, or for each timer the nanoseconds and the runs, which are added to */
    i64 log_size;       /* of the undo log */
    i64 state_count;
    const MlgState *states; /* that are written before the commit */
    MlgPeers *peers;        /* null for a process that is alone */
} MlgSchedule;

/* MLG_COMMITTED is MLG_DONE for a run that passed a commit. */
typedef enum { MLG_DONE, MLG_COMMITTED, MLG_FAILED, MLG_INTERRUPTED } MlgStatus;

/* A long run calls this now and then, between two steps, and stops unless it returns 0. To see the states as they
   were before the run, it may call mlg_rewind. */
typedef int MlgPoll(void *host, MlgUndo *undo);

/* `spare` has room for a copy of every state, and is untouched unless one is copied. `poll` may be null. */
MLG_API MlgStatus mlg_run(const MlgSchedule *schedule, char **bases, char *log, char *spare, MlgPoll *poll, void *host);

#endif
