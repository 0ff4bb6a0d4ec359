/* The platform layer on POSIX: Linux and macOS. platform.h says what each function promises. */
#include "platform.h"

#ifdef MLG_NO_THREADS /* nothing waits, so there is no clock either */

i64 mlg_nanoseconds(void) { return 0; }
MlgThreads *mlg_new_threads(void) { return 0; }
void mlg_start_thread(MlgThreads *threads, void *(*function)(void *), void *argument) {}
void mlg_join_threads(MlgThreads *threads) {}
void mlg_on_fork(void (*in_child)(void)) {}
void mlg_yield(void) {}
void mlg_nap(void) {}
void mlg_sleep_while(MlgThreads *threads, i64 *word, i64 value) {}
void mlg_wake_sleepers(MlgThreads *threads) {}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

i64 mlg_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* ---- Threads ---- */

enum { STACK_BYTES = 8 << 20 }; /* kernels keep rows and tiles there, and musl and macOS give a thread little */

struct MlgThreads {
    pthread_t started[MLG_MOST_THREADS];
    i64 count, sleepers;
    pid_t process; /* a forked child has none of the threads, and must not wait for them or their locks */
    pthread_mutex_t mutex;
    pthread_cond_t wake;
};

MlgThreads *mlg_new_threads(void) {
    MlgThreads *threads = (MlgThreads *)__builtin_calloc(1, sizeof *threads);
    if (!threads) return 0;
    threads->process = getpid();
    pthread_mutex_init(&threads->mutex, 0);
    pthread_cond_init(&threads->wake, 0);
    return threads;
}

void mlg_start_thread(MlgThreads *threads, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* a thread inherits its creator's mask */
    if (!pthread_create(&threads->started[threads->count], &attributes, function, argument)) threads->count++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
}

void mlg_join_threads(MlgThreads *threads) {
    if (threads->process == getpid()) {
        for (i64 n = 0; n < threads->count; n++) pthread_join(threads->started[n], 0);
        pthread_mutex_destroy(&threads->mutex);
        pthread_cond_destroy(&threads->wake);
    }
    __builtin_free(threads);
}

void mlg_on_fork(void (*in_child)(void)) { pthread_atfork(0, 0, in_child); }

/* ---- Waiting ----
   No wake-up is lost: a sleeper counts itself and then reads the word, and a waker writes the word and then reads
   the count, so at least one of them sees the other. */

void mlg_yield(void) { sched_yield(); }

void mlg_nap(void) {
    struct timespec moment = {0, 200000};
    nanosleep(&moment, 0);
}

void mlg_sleep_while(MlgThreads *threads, i64 *word, i64 value) {
    pthread_mutex_lock(&threads->mutex);
    MLG_ADD(threads->sleepers, 1);
    while (MLG_LOAD(*word) == value) pthread_cond_wait(&threads->wake, &threads->mutex);
    MLG_ADD(threads->sleepers, -1);
    pthread_mutex_unlock(&threads->mutex);
}

void mlg_wake_sleepers(MlgThreads *threads) {
    if (!MLG_LOAD(threads->sleepers) || threads->process != getpid()) return;
    pthread_mutex_lock(&threads->mutex);
    pthread_cond_broadcast(&threads->wake);
    pthread_mutex_unlock(&threads->mutex);
}
#endif

void mlg_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* ---- The floating-point mode ---- */

#if defined(__x86_64__)
enum { KERNEL_MXCSR = 0x9F80 };

unsigned mlg_enter_float_mode(void) {
    unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(KERNEL_MXCSR);
    return before;
}

void mlg_restore_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
unsigned mlg_enter_float_mode(void) { return 0; }

void mlg_restore_float_mode(unsigned mode) { (void)mode; }
#endif
