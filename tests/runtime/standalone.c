/* A host for the runtime that is plain C: standalone THREADS COUNT LIMIT POLLS.

       state table: f32[8, 4]
       for i in range(COUNT) { x = x / 2 + arange(1000); table[i % 8] += 1; assert i < LIMIT }

   Each poll prints the table's sum as it was before the run. Poll number POLLS stops the run. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { LENGTH = 1000, TASKS = 10, ROWS = 8, COLUMNS = 4 };
enum { COUNT = MLG_PARAMETERS, LIMIT, X, TABLE }; /* bases */
enum { I_AT = 0, LOG_AT = 64, RECORD_BYTES = 64, LOG_BYTES = 20 * RECORD_BYTES, ROWS_AT = 16 };

static float x[LENGTH], table[ROWS][COLUMNS], spare[ROWS][COLUMNS];
static i64 arena[(LOG_AT + LOG_BYTES) / 8], failure;
static MlgPool pool;

static void advance(void **buffers, i64 task) {
    float *values = buffers[0];
    for (i64 n = task * LENGTH / TASKS; n < (task + 1) * LENGTH / TASKS; n++) values[n] = values[n] / 2 + n;
}

static void save_row(void **buffers, i64 task) {
    i64 first = *(i64 *)buffers[0] % ROWS * COLUMNS;
    *(i64 *)buffers[2] = first;
    memcpy(buffers[3], (float *)buffers[1] + first, sizeof table[0]);
}

static void update_row(void **buffers, i64 task) {
    ((float *)buffers[1])[*(i64 *)buffers[0] % ROWS * COLUMNS + task] += 1;
}

static void check_and_count(void **buffers, i64 task) {
    i64 *i = buffers[0];
    if ((*i)++ >= *(i64 *)buffers[1]) *(i64 *)buffers[2] = 1;
}

static double table_sum(void) {
    double sum = 0;
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) sum += table[row][column];
    return sum;
}

static int poll(void *host, MlgUndo *undo) {
    i64 *polls_left = host;
    mlg_rewind(undo);
    if (*polls_left > 0) printf("poll %g\n", table_sum());
    return --*polls_left == 0;
}

int main(int argc, char **argv) {
    i64 threads = atoll(argv[1]), count = atoll(argv[2]), limit = atoll(argv[3]), polls = atoll(argv[4]);
    const i64 code[] = {
        MLG_REPEAT, 61, -1, COUNT, 0,
            MLG_LAUNCH, 8, 0, (i64)advance, TASKS, 1, X, 0,
            MLG_SAVE, 24, TABLE, 0, 1, sizeof table[0], ROWS_AT, RECORD_BYTES,
                MLG_LAUNCH, 14, 1, (i64)save_row, 1, 4, MLG_FRAME, I_AT, TABLE, 0, MLG_RECORD, 0, MLG_RECORD, ROWS_AT,
                MLG_END, 2,
            MLG_LAUNCH, 10, 2, (i64)update_row, COLUMNS, 2, MLG_FRAME, I_AT, TABLE, 0,
            MLG_LAUNCH, 12, 3, (i64)check_and_count, 1, 3, MLG_FRAME, I_AT, LIMIT, 0, MLG_FIXED, (i64)&failure,
            MLG_END, 2,
        MLG_COMMIT, 2,
        MLG_END, 2,
    };
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) table[row][column] = row * COLUMNS + column;

    MlgState state = {(char *)table, sizeof table, sizeof(float), 0};
    MlgSchedule schedule = {code, 0, &pool, threads, &failure, 0, LOG_BYTES, 1, &state};
    char *bases[] = {0, (char *)arena, 0, (char *)&count, (char *)&limit, (char *)x, (char *)table};
    MlgStatus status = mlg_run(&schedule, bases, (char *)arena + LOG_AT, (char *)spare, polls ? poll : 0, &polls);

    printf("%s\n", (const char *[]){"done", "committed", "failed", "interrupted"}[status]);
    for (int n = 0; n < LENGTH; n++) printf("%.9g ", x[n]);
    printf("\n");
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) printf("%g ", table[row][column]);
    printf("\n");
    return 0;
}
