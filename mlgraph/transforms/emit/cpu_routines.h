/* Routines that stay one op in the IR. A kernel that uses one instantiates it. */

/* Its argument, of which the C compiler then knows nothing. */
MLG_INLINE i64 mlg_opaque(i64 x) {
    __asm__("" : "+r"(x));
    return x;
}

/* Asks for the bytes that lie some distance on. They need not exist. */
MLG_INLINE void mlg_prefetch(const void *place, i64 distance, i64 bytes) {
    MLG_UNROLL for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch((void *)((u64)place + distance + at));
}

/* A loop runs on after a failure, and what fails then may be a mere consequence. Tasks may fail at once. */
MLG_INLINE void mlg_report(i64 *record, i64 check, i64 culprit) {
    if (!*(volatile i64 *)record && __sync_bool_compare_and_swap(record, 0, check)) record[1] = culprit;
}

/* Products alone may fuse a multiply with an add. */
#ifdef __clang__
#define MLG_CONTRACTING __attribute__((noinline))
#define MLG_CONTRACT _Pragma("clang fp contract(fast)")
#else
#define MLG_CONTRACTING __attribute__((noinline, optimize("fp-contract=fast")))
#define MLG_CONTRACT
#endif

/* c = a b for one panel of VECTORS * LANES columns, or c += a b. It holds ROWS rows in registers at a time.
   c has room for whole tiles, so the last one just repeats the last row of a. */
#define MLG_PRODUCT(NAME, T, ROWS, VECTORS, LANES)                                                    \
    static MLG_CONTRACTING void NAME(i64 rows, i64 depth, const T *a, i64 a_row, i64 a_step,          \
                                     const T *b, i64 b_step, T *c, i64 c_row, i64 accumulate) {       \
        MLG_CONTRACT                                                                                  \
        typedef T vector __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)), may_alias)); \
        for (i64 top = 0; top < rows; top += ROWS, c += ROWS * c_row) {                               \
            const T *row[ROWS], *column = b;                                                          \
            vector sum[ROWS][VECTORS];                                                                \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                               \
                row[i] = a + (top + i < rows ? top + i : rows - 1) * a_row;                           \
                MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] = (vector){0};                 \
            }                                                                                         \
            for (i64 k = 0, at = 0; k < depth; k++, at += a_step, column += b_step) {                 \
                vector right[VECTORS];                                                                \
                MLG_UNROLL for (int j = 0; j < VECTORS; j++) right[j] = ((const vector *)column)[j];  \
                MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                           \
                    MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] += row[i][at] * right[j];  \
                }                                                                                     \
            }                                                                                         \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                               \
                vector *out = (vector *)(c + i * c_row);                                              \
                if (accumulate) { MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] += out[j]; } \
                MLG_UNROLL for (int j = 0; j < VECTORS; j++) out[j] = sum[i][j];                      \
            }                                                                                         \
        }                                                                                             \
    }
