/* The tables that describe an export, and a model of it.

   A model has one block of memory, and each `at` below is an offset in it:

       | MlgFixed | the weights: states, then constants | the arena | spare | rooms |

   The graphs share the arena, and the spare memory in which a call may keep a copy of its states. Each argument or
   result that cannot always stay in the caller's memory has a room of its own. */
#include "runtime.h"

typedef struct {
    i64 failure[2]; /* the number of the check that failed, counted from 1, and the offending value */
    MlgPool *pool;
    i64 threads;
} MlgFixed;

typedef struct {
    const char *name;
    i64 at, bytes;
} MlgNamedState;

/* A state that a graph writes while it may yet fail. */
typedef struct {
    i64 at, bytes, item_size, spare_at;
} MlgStateAtRisk;

/* A run-time size, and where the kernels find it or leave it. */
typedef struct {
    const char *name;
    i64 at, most;
} MlgSize;

/* A dense argument or result. Its base is 0 if no kernel reads it, and leads to its room unless a call says more. */
typedef struct {
    const char *name;
    i64 base, most_bytes;
    int is_staged; /* it always goes through its room */
} MlgTensor;

/* The parts of a sparse matrix: first those of its pattern, and then its values. */
enum { MLG_COUNT, MLG_STARTS, MLG_COLUMNS, MLG_T_STARTS, MLG_T_COLUMNS, MLG_T_ORDER, MLG_VALUES, MLG_T_VALUES, MLG_PARTS };

/* A sparse argument. Each part that is needed has two rooms of so many bytes, side by side, which take turns. */
typedef struct {
    const char *name;
    i64 number; /* among all of the export's */
    i64 rows, columns, item_size;
    i64 least, most; /* stored values */
    struct {
        i64 base, at, bytes;
    } parts[MLG_PARTS];
} MlgMatrix;

/* Which rooms hold a matrix: 1 or 2, or 0 before any call has given one. */
typedef struct {
    char pattern, values;
} MlgHeld;

typedef struct {
    const char *name;
    const i64 *code;
    i64 start, log_size, writes_states;
    i64 base_count;
    const i64 *bases; /* as offsets */
    i64 at_risk_count;
    const MlgStateAtRisk *at_risk;
    i64 given_size_count, size_count;
    const MlgSize *sizes; /* those that the caller gives, and then those of the results */
    i64 argument_count, tensor_count;
    const MlgTensor *tensors;                     /* the arguments, and then the results */
    i64 (*bytes_of)(i64 tensor, const i64 *size); /* negative if an axis would be */
    i64 matrix_count;
    const MlgMatrix *matrices;
    const char *const *messages; /* for each check. A \1 stands for the offending value */
} MlgGraph;

typedef struct {
    const char *name;
    unsigned char identity[16]; /* a digest of its name, its states' names and types, and its constants */
    i64 weights_at, weights_bytes, states_end, spare_at, bytes;
    i64 filled_bytes; /* from the start, that calls are sure to use */
    i64 log_bytes, fetched_bytes;
    i64 state_count;
    const MlgNamedState *states;
} MlgLibrary;

typedef struct {
    MlgPool pool;
    const MlgLibrary *library;
    void *own_allocation, *allocation;
    char *memory, *log;
    i64 *failure; /* where the host reads it */
    i64 threads, tickets, served;
    MlgHeld held[MLG_MATRICES + 1];
    char error[MLG_ERROR_BYTES];
} MlgModel;

/* Writes a message, and returns what a call that fails does. */
__attribute__((format(printf, 2, 3))) static int mlg_fail(char *error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error, MLG_ERROR_BYTES, format, values);
    va_end(values);
    return 1;
}

static char *mlg_aligned(void *address, i64 alignment) { return (char *)address + (-(i64)address & (alignment - 1)); }

/* For `bytes_of`. */
static i64 mlg_times(i64 x, i64 y) { return x < 0 || y < 0 ? -1 : x * y; }
static i64 mlg_quotient(i64 x, i64 y) { return y ? x / y - (x % y && (x < 0) != (y < 0)) : 0; }
