/* The platform layer: all that the runtime needs from the system and the processor.

   That is a clock, threads, a way for them to sleep, and the floating-point mode. No other file of the runtime
   includes a system header, so a port to another system replaces platform.c and nothing else. Atomics and memcpy
   are the compiler's builtins, which GCC and Clang have everywhere. With MLG_NO_THREADS it needs no system at all. */
#ifndef MLG_PLATFORM_H
#define MLG_PLATFORM_H

#ifndef MLG_API
#define MLG_API /* `static` where all the files are one translation unit */
#endif

typedef long long i64;

#define MLG_LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define MLG_ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_SEQ_CST)
/* If it fails, `old` becomes what was found. */
#define MLG_COMPARE_AND_SWAP(x, old, value) \
    __atomic_compare_exchange_n(&(x), &(old), value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

MLG_API i64 mlg_nanoseconds(void); /* never goes back */

/* Some threads, and a place for them to sleep. Null if the system has none to give, and each may fail to start.
   They take no signal: those are for the host's own threads. To join is to wait for them all, and free the rest. */
typedef struct MlgThreads MlgThreads;
MLG_API MlgThreads *mlg_new_threads(void);
MLG_API void mlg_start_thread(MlgThreads *threads, void *(*function)(void *), void *argument);
MLG_API void mlg_join_threads(MlgThreads *threads);
enum { MLG_MOST_THREADS = 256 };

/* A forked child has only the thread that forked, and first calls this function. */
MLG_API void mlg_on_fork(void (*in_child)(void));

/* Four ways to wait, from the lightest: within the core, for another thread's turn, for a moment, and asleep. */
MLG_API void mlg_pause(void);
MLG_API void mlg_yield(void);
MLG_API void mlg_nap(void);
MLG_API void mlg_sleep_while(MlgThreads *threads, i64 *word, i64 value);
/* To be called after such a word has changed. It costs one load if nobody sleeps. */
MLG_API void mlg_wake_sleepers(MlgThreads *threads);

/* Puts this thread in the mode that kernels are written for, and returns the mode that it had. On x86-64 that
   rounds to nearest, traps nothing, and flushes subnormal results to zero, since some processors take a hundred
   times as long over them. Elsewhere the mode is left as it is. */
MLG_API unsigned mlg_enter_float_mode(void);
MLG_API void mlg_restore_float_mode(unsigned mode);

#endif
