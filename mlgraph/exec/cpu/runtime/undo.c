/* The undo log, which lets a run write its states in place and still leave them untouched if it fails.

   Before a kernel overwrites some rows of a state, another saves them in a record. Records follow each other in a
   log of fixed size, with a tag at each end so that it can be read in both directions:

       | tag | the first element of each row | the old rows | tag | tag | ...

   When a record does not fit, its state is copied whole to the spare memory, and needs no more records.

   To rewind is to exchange what was saved with what is there now, the latest first. That leaves the new values in
   the log, so the same exchanges in the opposite order let the run go on. */
#include "runtime.h"

typedef struct {
    const MlgRecordLayout *layout;
    const MlgState *state;
} Tag;

char *mlg_new_record(MlgUndo *undo, char *buffer, const MlgRecordLayout *layout, MlgPool *pool, i64 threads) {
    i64 n = 0;
    while (n < undo->state_count && undo->states[n].data != buffer) n++;
    if (n == undo->state_count || undo->is_copied[n]) return 0;
    const MlgState *state = &undo->states[n];
    if (!layout->size || layout->size > undo->limit - undo->end) {
        mlg_copy(pool, undo->spare + state->spare_at, buffer, state->bytes, threads);
        undo->is_copied[n] = 1;
        return 0;
    }
    Tag tag = {layout, state}, *first = (Tag *)undo->end;
    undo->end += layout->size;
    *first = ((Tag *)undo->end)[-1] = tag;
    return (char *)(first + 1);
}

static void exchange(char *a, char *b, i64 bytes) {
    char held[4096];
    for (i64 size; bytes; a += size, b += size, bytes -= size) {
        size = bytes < (i64)sizeof held ? bytes : (i64)sizeof held;
        __builtin_memcpy(held, a, size);
        __builtin_memcpy(a, b, size);
        __builtin_memcpy(b, held, size);
    }
}

static void exchange_copies(const MlgUndo *undo) {
    for (i64 n = 0; n < undo->state_count; n++) {
        const MlgState *state = &undo->states[n];
        if (undo->is_copied[n]) exchange(state->data, undo->spare + state->spare_at, state->bytes);
    }
}

static void exchange_row(Tag *first, i64 row) {
    const MlgRecordLayout *layout = first->layout;
    char *record = (char *)(first + 1);
    char *place = first->state->data + ((i64 *)record)[row] * first->state->item_size;
    exchange(place, record + layout->rows_at + row * layout->row_bytes, layout->row_bytes);
}

void mlg_rewind(MlgUndo *undo) {
    if (undo->is_rewound) return;
    undo->is_rewound = 1;
    if (undo->peers) undo->peers->drain(undo->peers); /* MPI may be reading a state */
    exchange_copies(undo); /* a copy is later than all of its state's records */
    for (char *at = undo->end; at > undo->start;) {
        const MlgRecordLayout *layout = ((Tag *)at)[-1].layout;
        at -= layout->size;
        for (i64 row = layout->rows; row--;) exchange_row((Tag *)at, row);
    }
}

void mlg_replay(MlgUndo *undo) {
    if (!undo->is_rewound) return;
    undo->is_rewound = 0;
    for (char *at = undo->start; at < undo->end; at += ((Tag *)at)->layout->size)
        for (i64 row = 0; row < ((Tag *)at)->layout->rows; row++) exchange_row((Tag *)at, row);
    exchange_copies(undo);
}
