/* The platform layer on POSIX: Linux and macOS. platform.h says what each function promises. */
#include "platform.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

i64 mlg_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* ---- Threads ---- */

enum { STACK_BYTES = 8 << 20 }; /* kernels keep rows and tiles there, and musl and macOS give a thread little */

void mlg_start_thread(void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* a thread inherits its creator's mask */
    pthread_create(&thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
}

/* ---- Waiting ----
   No wake-up is lost: a sleeper counts itself and then reads the word, and a waker writes the word and then reads
   the count, so at least one of them sees the other. */

static struct {
    _Alignas(128) i64 count;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} sleepers = {0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

void mlg_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void mlg_yield(void) { sched_yield(); }

void mlg_nap(void) { nanosleep(&(struct timespec){0, 200000}, 0); }

void mlg_sleep_while(i64 *word, i64 value) {
    pthread_mutex_lock(&sleepers.mutex);
    MLG_ADD(sleepers.count, 1);
    while (MLG_LOAD(*word) == value) pthread_cond_wait(&sleepers.wake, &sleepers.mutex);
    MLG_ADD(sleepers.count, -1);
    pthread_mutex_unlock(&sleepers.mutex);
}

void mlg_wake_sleepers(void) {
    if (!MLG_LOAD(sleepers.count)) return;
    pthread_mutex_lock(&sleepers.mutex);
    pthread_cond_broadcast(&sleepers.wake);
    pthread_mutex_unlock(&sleepers.mutex);
}

/* ---- Forks ---- */

static void forget_sleepers(void) {
    sleepers.count = 0;
    pthread_mutex_init(&sleepers.mutex, 0);
    pthread_cond_init(&sleepers.wake, 0);
}

void mlg_on_fork(void (*in_child)(void)) {
    pthread_atfork(0, 0, forget_sleepers);
    pthread_atfork(0, 0, in_child);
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
