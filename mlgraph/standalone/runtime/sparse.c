/* A sparse argument is checked, copied to its rooms and transposed there. Later calls may use it again. */
#include "library.h"

typedef struct {
    const int64_t *starts;
    const int32_t *columns;
    const void *values;
} MlgRows;

#define PART(type, name) ((type *)(model->memory + matrix->name##_at))

/* Kernels trust the indices. */
static int mlg_check_matrix(MlgModel *model, const char *graph, const MlgMatrix *matrix, MlgRows given) {
    char *error = model->error;
    const char *name = matrix->name;
    if (!given.starts && model->has_matrix[matrix->number]) return 0;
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
static void transpose_pattern(MlgModel *model, const MlgMatrix *matrix) {
    const i64 *starts = PART(i64, starts);
    const int *columns = PART(int, columns);
    i64 *cursors = PART(i64, t_starts) + 1;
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
            PART(int, t_columns)[place] = (int)row;
            PART(i64, t_order)[place] = n;
        }
    }
}

static void transpose_values(MlgModel *model, const MlgMatrix *matrix, i64 count) {
    const i64 *order = PART(i64, t_order), size = matrix->item_size;
    char *target = PART(char, t_values), *source = PART(char, values);
    for (i64 n = 0; n < count; n++) {
        if (size == 4) memcpy(target + 4 * n, source + 4 * order[n], 4); /* which needs no call */
        else memcpy(target + size * n, source + size * order[n], size);
    }
}

static void mlg_take_matrix(MlgModel *model, const MlgMatrix *matrix, MlgRows given) {
    if (given.starts) {
        i64 count = given.starts[matrix->rows];
        memcpy(PART(i64, starts), given.starts, (matrix->rows + 1) * sizeof *given.starts);
        if (count) memcpy(PART(int, columns), given.columns, count * sizeof *given.columns);
        if (matrix->count_at) *PART(i64, count) = count;
        if (matrix->t_starts_at) transpose_pattern(model, matrix);
        model->has_matrix[matrix->number] = 1;
    }
    if (given.values) {
        i64 count = PART(i64, starts)[matrix->rows];
        memcpy(PART(char, values), given.values, count * matrix->item_size);
        if (matrix->t_values_at) transpose_values(model, matrix, count);
    }
}
