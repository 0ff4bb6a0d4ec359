/* gcc would widen half a vector at a time, or one lane. So where the processor's vectors are as wide, it is told how. */
#if defined(__AVX2__) && defined(__F16C__) && !defined(__clang__)
#ifdef __AVX512VL__
#define MLG_WIDEST_VECTOR 64
#else
#define MLG_WIDEST_VECTOR 32
#endif
#define MLG_INSTRUCTION(name, into, from) \
    if (sizeof into <= MLG_WIDEST_VECTOR) __asm__(name " %1, %0" : "=v"(into) : "m"(*(const halves *)(from))); else
#else
#define MLG_INSTRUCTION(name, into, from)
#endif

/* Fill a vector from elements of the type that the name ends in. `halves` and `words` have as many lanes. */
#define MLG_READ_f32(into, from) into = *(const vector *)(from)
#define MLG_READ_f64 MLG_READ_f32
#define MLG_READ_f16(into, from) \
    MLG_INSTRUCTION("vcvtph2ps", into, from) for (int n = 0; n < lanes; n++) into[n] = mlg_widen_f16((from)[n])
#define MLG_READ_bf16(into, from)                                                                            \
    words bits;                                                                                              \
    MLG_INSTRUCTION("vpmovzxwd", bits, from) bits = __builtin_convertvector(*(const halves *)(from), words); \
    into = (vector)(bits << 16)

/* c = a b^T over whole vectors of the depth, ROWS rows of a by COLUMNS rows of b at a time. Meanwhile it asks for
   the rows of a that come `ahead` later. c has room for whole tiles, so the last ones just repeat a row. */
#define MLG_DOTS(NAME, T, STORED, ROWS, COLUMNS, LANES)                                                       \
    static MLG_CONTRACTING void NAME(i64 rows, i64 columns, i64 depth, const STORED *a, i64 a_row, i64 ahead, \
                                     const T *b, i64 b_row, T *c, i64 c_row) {                                \
        MLG_CONTRACT                                                                                          \
        enum { lanes = LANES };                                                                               \
        typedef T vector __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)), may_alias));      \
        typedef u16 halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias, unused));            \
        typedef u32 words __attribute__((vector_size(LANES * 4), unused));                                    \
        for (i64 top = 0; top < rows; top += ROWS) for (i64 first = 0; first < columns; first += COLUMNS) {   \
            const STORED *row[ROWS];                                                                          \
            const T *column[COLUMNS];                                                                         \
            vector sum[ROWS][COLUMNS];                                                                        \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                       \
                row[i] = a + (top + i < rows ? top + i : rows - 1) * a_row;                                   \
                MLG_UNROLL for (int j = 0; j < COLUMNS; j++) sum[i][j] = (vector){0};                         \
            }                                                                                                 \
            MLG_UNROLL for (int j = 0; j < COLUMNS; j++)                                                      \
                column[j] = b + (first + j < columns ? first + j : columns - 1) * b_row;                      \
            for (i64 k = 0; k < depth; k += LANES) {                                                          \
                vector left[ROWS];                                                                            \
                MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                   \
                    mlg_prefetch(row[i] + k, ahead * a_row * (i64)sizeof *a, 1);                              \
                    MLG_READ_##STORED(left[i], row[i] + k);                                                   \
                }                                                                                             \
                MLG_UNROLL for (int j = 0; j < COLUMNS; j++) {                                                \
                    vector right = *(const vector *)(column[j] + k);                                          \
                    MLG_UNROLL for (int i = 0; i < ROWS; i++) sum[i][j] += left[i] * right;                   \
                }                                                                                             \
            }                                                                                                 \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                       \
                MLG_UNROLL for (int j = 0; j < COLUMNS; j++) {                                                \
                    typedef T half __attribute__((vector_size(LANES / 2 * sizeof(T))));                       \
                    typedef T quarter __attribute__((vector_size(LANES / 4 * sizeof(T))));                    \
                    union { vector whole; half part[2]; } x = {sum[i][j]};                                    \
                    union { half whole; quarter part[2]; } y = {x.part[0] + x.part[1]};                       \
                    quarter z = y.part[0] + y.part[1];                                                        \
                    T total = z[0];                                                                           \
                    MLG_UNROLL for (int n = 1; n < LANES / 4; n++) total += z[n];                             \
                    c[(top + i) * c_row + first + j] = total;                                                 \
                }                                                                                             \
            }                                                                                                 \
        }                                                                                                     \
    }
