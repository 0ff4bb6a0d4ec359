/* Collectives over MPI, which go on while kernels run. exec/ranks/mpi.py has the protocol.

   A launch only queues its transfer. Each then passes through three stages, in the order of the queue:

       finished   <=   started   <=   queued
              data in flight   waiting for its meeting

   One meeting is under way at a time, and the data leaves as soon as it ends. So every rank posts the same
   operations in the same order, however far ahead its kernels are. MPI moves only inside its own calls, so the
   interpreter calls `advance` after every launch.

   MPI takes scratch memory of a reduction's size, so a large one goes piece by piece, and has started once its
   last piece has. For 64 MB that is three times as fast.

   No header of MPI's is needed, and any MPI will do. Python gives the addresses of the functions that mpi4py
   uses. A handle is an int in one MPI and a pointer in another, and either travels in a word. */
#include "runtime.h"

enum { CONCLUDED, OPEN, SPLIT };
enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, COMMIT };
enum { QUEUE = 64, PIECE_BYTES = 4 << 20, BUSY_NANOSECONDS = 20000000 };

typedef i64 Handle;
typedef int Reduce(const void *, void *, int, Handle type, Handle op, Handle comm, Handle *request);
typedef int Gather(const void *, int, Handle type, void *, int, Handle, Handle comm, Handle *request);

typedef struct Group Group;

typedef struct {
    Group *group;
    i64 operation, count, is_in_place, item_size, timer, tag;
    Handle type, op;
    const char *site;
} Collective;

typedef struct {
    const Collective *collective;
    char *source, *target;
    i64 sent; /* elements */
    Handle request;
} Transfer;

typedef struct {
    i64 activity, state;
    const char *site; /* of the meeting that split, as is the tag */
    i64 tag;
} Progress;

struct Group {
    MlgPeers peers;
    /* From Python. */
    Reduce *all_reduce, *reduce_scatter;
    Gather *all_gather;
    int (*test)(Handle *request, int *is_done, void *status);
    int (*probe)(int source, int tag, Handle comm, int *has_come, void *status);
    Handle comm, int64, max;
    void *in_place;
    i64 any_source, any_tag;
    Progress *progress;
    /* Zero to begin with. */
    i64 finished, started, queued, is_meeting, words[5], status[16];
    Handle meeting;
    Transfer queue[QUEUE];
};

const i64 mlg_group_bytes = sizeof(Group);

static int is_done(Group *group, Handle *request) {
    int done;
    group->test(request, &done, group->status);
    return done;
}

static void call_meeting(Group *group, const Collective *collective) {
    i64 key = group->progress->activity << 32 | collective->tag, *words = group->words;
    words[0] = key, words[1] = -key, words[2] = words[3] = words[4] = 0;
    group->all_reduce(group->in_place, words, 5, group->int64, group->max, group->comm, &group->meeting);
    group->is_meeting = 1;
}

/* Sends a transfer, or its next piece, and says whether that was the last. */
static int send(Group *group, Transfer *transfer) {
    const Collective *it = transfer->collective;
    i64 left = it->count - transfer->sent, offset = transfer->sent * it->item_size;
    int count = it->operation == ALL_REDUCE && left * it->item_size > PIECE_BYTES ? PIECE_BYTES / it->item_size : left;
    void *source = it->is_in_place ? group->in_place : transfer->source + offset, *target = transfer->target + offset;
    if (it->operation == COMMIT) group->progress->state = CONCLUDED;
    else if (it->operation == ALL_GATHER)
        group->all_gather(source, count, it->type, target, count, it->type, group->comm, &transfer->request);
    else {
        Reduce *reduce = it->operation == ALL_REDUCE ? group->all_reduce : group->reduce_scatter;
        reduce(source, target, count, it->type, it->op, group->comm, &transfer->request);
    }
    return (transfer->sent += count) == it->count;
}

/* Whether the meeting for a transfer has ended in agreement. If it splits, the queue ends before that one. */
static int have_agreed(Group *group, const Collective *collective) {
    if (!group->is_meeting) call_meeting(group, collective);
    if (!is_done(group, &group->meeting)) return 0;
    group->is_meeting = 0;
    if (group->words[0] == -group->words[1] && !group->words[2]) return 1;
    *group->progress = (Progress){group->progress->activity, SPLIT, collective->site, collective->tag};
    group->queued = group->started;
    return 0;
}

static void note_oldest(Group *group) {
    int is_idle = group->finished == group->queued;
    group->peers.timer = is_idle ? -1 : group->queue[group->finished % QUEUE].collective->timer;
}

static int advance(MlgPeers *peers) {
    Group *group = (Group *)peers;
    while (group->started < group->queued) {
        Transfer *next = &group->queue[group->started % QUEUE];
        if (!(next->sent ? is_done(group, &next->request) : have_agreed(group, next->collective))) break;
        group->started += send(group, next);
    }
    for (; group->finished < group->started; group->finished++) {
        Transfer *oldest = &group->queue[group->finished % QUEUE];
        if (oldest->collective->operation != COMMIT && !is_done(group, &oldest->request)) break;
    }
    note_oldest(group);
    return group->progress->state == SPLIT;
}

/* Until a stage has passed so many, or all that are queued. A rank that is late may need this core. */
static void wait_until(Group *group, const i64 *stage, i64 count) {
    i64 start = 0;
    for (int spins = 1; advance(&group->peers), *stage < count && *stage < group->queued; spins++) {
        if (spins % 64) continue;
        if (!start) start = mlg_nanoseconds();
        int is_idle = group->is_meeting && group->finished == group->started;
        if (is_idle && mlg_nanoseconds() - start > BUSY_NANOSECONDS) mlg_nap();
        else mlg_yield();
    }
}

static void enqueue(Group *group, Transfer transfer) {
    if (group->queued - group->finished == QUEUE) wait_until(group, &group->finished, group->finished + 1);
    if (group->progress->state == OPEN) group->queue[group->queued++ % QUEUE] = transfer;
    note_oldest(group);
}

static int commit(MlgPeers *peers) {
    static const Collective end = {.operation = COMMIT, .timer = -1, .site = "the end"};
    Group *group = (Group *)peers;
    enqueue(group, (Transfer){.collective = &end});
    wait_until(group, &group->started, group->queued);
    return group->progress->state == SPLIT;
}

/* A signal's handler may get here, and MPI must still add as it does on the other ranks. */
static void drain(MlgPeers *peers) {
    Group *group = (Group *)peers;
    unsigned float_mode = mlg_enter_float_mode();
    wait_until(group, &group->finished, group->queued);
    mlg_restore_float_mode(float_mode);
}

static int is_alarmed(MlgPeers *peers) {
    Group *group = (Group *)peers;
    int has_come;
    group->probe(group->any_source, group->any_tag, group->comm, &has_come, group->status);
    return has_come;
}

void mlg_join(Group *group) { group->peers = (MlgPeers){advance, commit, drain, is_alarmed, -1}; }

/* ---- The kernels. Each takes its `Collective`, and then the source and the target, or one that is both. ---- */

void mlg_start(void **buffers, i64 task) {
    const Collective *it = buffers[0];
    (void)task;
    enqueue(it->group, (Transfer){it, buffers[1], buffers[it->is_in_place ? 1 : 2], 0, 0});
}

void mlg_wait(void **buffers, i64 task) {
    const Collective *it = buffers[0];
    Group *group = it->group;
    (void)task;
    i64 count = group->queued;
    while (count > group->finished && group->queue[(count - 1) % QUEUE].target != buffers[it->is_in_place ? 1 : 2])
        count--;
    wait_until(group, &group->finished, count);
}
