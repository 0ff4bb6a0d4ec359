/* The interpreter: walks the words of a schedule, which runtime.h describes, and hands each launch to the pool.

   Bodies and callees are recursive calls, so all its state is on the stack, and runs may nest or overlap. It leaves
   early for three reasons, and rewinds the states for each:

   1. A check has failed. Kernels do not stop, so the failure word is read before each step.
   2. The host says so, when it is polled. That is every 50 ms, and once more at the commit unless the run has been
      short, since that is the last chance. Even the clock is read only after some effort, counted in tasks and
      iterations, so a small step never reads it.
   3. Another rank has failed, or gone another way. That shows after a launch, at a poll or at the commit. */
#include "runtime.h"

enum { POLL_NANOSECONDS = 50000000, LAST_POLL_NANOSECONDS = 2000000, POLL_EFFORT = 64 };

typedef struct {
    MlgSchedule schedule;
    MlgUndo undo;
    MlgPoll *poll;
    void *host;
    unsigned hosts_float_mode;
    i64 last_poll, effort, is_committed, is_alarmed;
} Run;

static int host_says_stop(Run *run, i64 interval) {
    i64 now = mlg_nanoseconds();
    run->effort = 0;
    if (!run->last_poll) run->last_poll = now;
    if (now - run->last_poll < interval) return 0;
    run->last_poll = now;
    MlgPeers *peers = run->schedule.peers;
    if (peers && (run->is_alarmed = peers->is_alarmed(peers))) return 1;
    if (!run->poll) return 0;
    mlg_restore_float_mode(run->hosts_float_mode);
    int stops = run->poll(run->host, &run->undo);
    run->hosts_float_mode = mlg_enter_float_mode();
    if (!stops) mlg_replay(&run->undo);
    return stops;
}

static int is_interrupted(Run *run, i64 effort) {
    run->effort += effort;
    return run->effort >= POLL_EFFORT && !run->is_committed && host_says_stop(run, POLL_NANOSECONDS);
}

/* Flags are all clear if the first is, and each equals the next. The C library compares many at a time. */
static int is_any_set(const char *flags, i64 count) {
    return count && (*flags || __builtin_memcmp(flags, flags + 1, count - 1));
}

/* In integers, since a base may be address 0. */
#define BUFFER(words) ((char *)((i64)bases[(words)[0]] + (words)[1]))
#define FETCHED(words, bytes) mlg_fetch(schedule->pool, BUFFER(words), bytes)

/* Moves the collectives on. That is their time, and not the last kernel's. */
static int have_ranks_split(const MlgSchedule *schedule) {
    i64 timer = schedule->peers->timer, start = schedule->timers ? mlg_nanoseconds() : 0;
    int have_split = schedule->peers->advance(schedule->peers);
    if (schedule->timers && timer >= 0) schedule->timers[2 * timer] += mlg_nanoseconds() - start;
    return have_split;
}

static MlgStatus launch_or_copy(Run *run, i64 kind, const i64 *word, char **bases) {
    const MlgSchedule *schedule = &run->schedule;
    i64 timer = word[0], tasks = word[2], count = word[3];
    /* The log's last record must be filled before the host may rewind. */
    if (!bases[MLG_RECORD] && is_interrupted(run, tasks)) return MLG_INTERRUPTED;
    void *buffers[count + 1];
    for (i64 n = 0; n < count; n++) buffers[n] = BUFFER(word + 4 + 2 * n);
    i64 start = schedule->timers ? mlg_nanoseconds() : 0;
    if (kind == MLG_COPY) mlg_copy(schedule->pool, BUFFER(word + 6), BUFFER(word + 4), word[1], schedule->threads);
    else mlg_run_tasks(schedule->pool, (MlgKernel *)word[1], buffers, tasks, schedule->threads);
    if (schedule->timers) {
        schedule->timers[2 * timer] += mlg_nanoseconds() - start;
        schedule->timers[2 * timer + 1]++;
    }
    return !*schedule->failure && schedule->peers && have_ranks_split(schedule) ? MLG_FAILED : MLG_DONE;
}

static int has_failed(Run *run) {
    mlg_fetch(run->schedule.pool, 0, 0);
    return *run->schedule.failure != 0;
}

static MlgStatus execute(Run *run, const i64 *step, char **bases) {
    const MlgSchedule *schedule = &run->schedule;
    MlgStatus status = MLG_DONE;
    for (; status == MLG_DONE; step += step[1]) {
        if (*schedule->failure) return MLG_FAILED;
        const i64 *word = step + 2; /* after the step's kind and length */
        switch (step[0]) {
        case MLG_END:
            return MLG_DONE;
        case MLG_LAUNCH:
        case MLG_COPY:
            status = launch_or_copy(run, step[0], word, bases);
            break;
        case MLG_REPEAT: {
            i64 left = word[0] < 0 ? *(const i64 *)FETCHED(word + 1, sizeof left) : word[0];
            for (; left > 0 && status == MLG_DONE; left--)
                status = is_interrupted(run, 1) ? MLG_INTERRUPTED : execute(run, word + 3, bases);
            break;
        }
        case MLG_WHILE:
            while (status == MLG_DONE && is_any_set(FETCHED(word, word[2]), word[2]))
                status = is_interrupted(run, 1) ? MLG_INTERRUPTED : execute(run, word + 3, bases);
            break;
        case MLG_BRANCH:
            status = execute(run, word + 3 + (*FETCHED(word, 1) ? 0 : word[2]), bases);
            break;
        case MLG_CALL: {
            char *callees_bases[word[1]];
            for (i64 n = 0; n < word[1]; n++) callees_bases[n] = BUFFER(word + 2 + 2 * n);
            status = execute(run, schedule->code + word[0], callees_bases);
            break;
        }
        case MLG_SAVE: {
            const MlgRecordLayout *layout = (const MlgRecordLayout *)(word + 2);
            bases[MLG_RECORD] = mlg_new_record(&run->undo, BUFFER(word), layout, schedule->pool, schedule->threads);
            if (bases[MLG_RECORD]) status = execute(run, word + 6, bases);
            bases[MLG_RECORD] = 0;
            break;
        }
        case MLG_COMMIT:
            if (has_failed(run)) return MLG_FAILED;
            if (run->last_poll && host_says_stop(run, LAST_POLL_NANOSECONDS)) return MLG_INTERRUPTED;
            if (schedule->peers && schedule->peers->commit(schedule->peers)) return MLG_FAILED;
            run->is_committed = 1;
            run->undo.state_count = 0;
        }
    }
    return status;
}

MlgStatus mlg_run(const MlgSchedule *schedule, char **bases, char *log, char *spare, MlgPoll *poll, void *host) {
    char is_copied[schedule->state_count + 1];
    for (i64 n = 0; n < schedule->state_count; n++) is_copied[n] = 0;
    MlgUndo undo = {schedule->states, schedule->state_count, is_copied, spare,
                    log, log, log + schedule->log_size, 0, schedule->peers};
    Run run = {*schedule, undo, poll, host, mlg_enter_float_mode(), 0, 0, 0, 0};
    MlgStatus status = execute(&run, schedule->code + schedule->start, bases);
    if (has_failed(&run) || run.is_alarmed) status = MLG_FAILED;
    if (status != MLG_DONE && *schedule->failure >= 0) mlg_rewind(&run.undo);
    mlg_restore_float_mode(run.hosts_float_mode);
    return status == MLG_DONE && run.is_committed ? MLG_COMMITTED : status;
}
