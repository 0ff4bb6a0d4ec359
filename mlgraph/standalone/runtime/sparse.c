/* A sparse argument is checked, copied to its rooms and transposed there. Later calls may use it again, so a
   new one goes to the other rooms, and replaces the old only if its call succeeds. */
#include "library.h"

typedef struct {
    const int64_t *starts;
    const int32_t *columns;
    const void *values;
} MlgRows;

/* Kernels trust the indices. */
static int mlg_check_matrix(MlgModel *model, const char *graph, const MlgMatrix *matrix, MlgRows given) {
    char *error = model->error;
    const char *name = matrix->name;
    if (!given.starts && given.columns) return mlg_fail(error, "'%s' of %s has columns, but no starts", name, graph);
    if (!given.starts && model->held[matrix->number].pattern) return 0;
    if (!given.starts) return mlg_fail(error, "the starts of '%s' of %s are null, and no call has given them", name, graph);
    if (given.starts[0]) return mlg_fail(error, "the starts of '%s' of %s must begin with 0", name, graph);
    for (i64 row = 0; row < matrix->rows; row++)
        if (given.starts[row + 1] < given.starts[row])
            return mlg_fail(error, "row %lld of '%s' of %s ends before it starts", row, name, graph);
    i64 count = given.starts[matrix->rows];
    if (count < matrix->least || count > matrix->most)
        return mlg_fail(error, "'%s' of %s stores %lld values, but was exported for %s %lld: see %s.stored=N", name, graph,
                        count, matrix->least ? "exactly" : "at most", matrix->most, name);
    if (count && (!given.columns || !given.values))
        return mlg_fail(error, "the columns or the values of '%s' of %s are null", name, graph);
    for (i64 n = 0; n < count; n++)
        if (given.columns[n] < 0 || given.columns[n] >= matrix->columns)
            return mlg_fail(error, "'%s' of %s has index %lld, which is out of range for size %lld", name, graph,
                            (i64)given.columns[n], matrix->columns);
    return 0;
}

/* A counting sort. Each start serves as its column's cursor, and so ends as the next one's start. */
static void transpose_pattern(const MlgMatrix *matrix, char **parts) {
    const i64 *starts = (i64 *)parts[MLG_STARTS];
    const int *columns = (int *)parts[MLG_COLUMNS];
    i64 *cursors = (i64 *)parts[MLG_T_STARTS] + 1;
    memset(cursors, 0, matrix->columns * sizeof *cursors);
    for (i64 n = 0; n < starts[matrix->rows]; n++) cursors[columns[n]]++;
    for (i64 column = 0, start = 0; column < matrix->columns; column++) {
        i64 count = cursors[column];
        cursors[column] = start;
        start += count;
    }
    for (i64 row = 0; row < matrix->rows; row++) {
        for (i64 n = starts[row]; n < starts[row + 1]; n++) {
            i64 place = cursors[columns[n]]++;
            ((int *)parts[MLG_T_COLUMNS])[place] = (int)row;
            ((i64 *)parts[MLG_T_ORDER])[place] = n;
        }
    }
}

static void transpose_values(char **parts, i64 count, i64 size) {
    const i64 *order = (i64 *)parts[MLG_T_ORDER];
    char *target = parts[MLG_T_VALUES], *source = parts[MLG_VALUES];
    for (i64 n = 0; n < count; n++) {
        if (size == 4) memcpy(target + 4 * n, source + 4 * order[n], 4); /* which needs no call */
        else memcpy(target + size * n, source + size * order[n], size);
    }
}

/* Gives the bases the matrix's parts, and returns which rooms those are. */
static MlgHeld mlg_take_matrix(MlgModel *model, const MlgMatrix *matrix, MlgRows given, char **bases) {
    MlgHeld held = model->held[matrix->number];
    if (given.starts) held.pattern = held.pattern % 2 + 1;
    if (given.starts || given.values) held.values = held.values % 2 + 1;
    char *parts[MLG_PARTS];
    for (int n = 0; n < MLG_PARTS; n++) {
        int room = n < MLG_VALUES ? held.pattern : held.values;
        parts[n] = model->memory + matrix->parts[n].at + (room - 1) * matrix->parts[n].bytes;
        if (matrix->parts[n].base) bases[matrix->parts[n].base] = parts[n];
    }
    if (given.starts) {
        i64 count = *(i64 *)parts[MLG_COUNT] = given.starts[matrix->rows];
        memcpy(parts[MLG_STARTS], given.starts, (matrix->rows + 1) * sizeof *given.starts);
        if (count) memcpy(parts[MLG_COLUMNS], given.columns, count * sizeof *given.columns);
        if (matrix->parts[MLG_T_STARTS].bytes) transpose_pattern(matrix, parts);
    }
    if (given.values) {
        i64 count = *(i64 *)parts[MLG_COUNT];
        memcpy(parts[MLG_VALUES], given.values, count * matrix->item_size);
        if (matrix->parts[MLG_T_VALUES].bytes) transpose_values(parts, count, matrix->item_size);
    }
    return held;
}
