/* The routines of a convolution's schedule. A kernel that uses one instantiates it. */

#define MLG_AS_WIDE_AS_f32 i32
#define MLG_AS_WIDE_AS_f64 i64
#define MLG_VECTORS(T, LANES)                                                                        \
    typedef T vector __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)), may_alias)); \
    typedef MLG_AS_WIDE_AS_##T integer, mask __attribute__((vector_size(sizeof(vector))));           \
    mask lane = {0};                                                                                 \
    MLG_UNROLL for (int l = 0; l < LANES; l++) lane[l] = l;

/* Lane l is the lane of x, or beyond that of y, whose number is in lane l of `which`. */
#ifdef __clang__
#define MLG_SHUFFLE(x, y, which, LANES) ({                             \
    vector picked = {0};                                               \
    _Pragma("clang loop unroll(full)") for (int l = 0; l < LANES; l++) \
        picked[l] = ((which)[l] < LANES ? x : y)[(which)[l] % LANES];  \
    picked;                                                            \
})
#else
#define MLG_SHUFFLE(x, y, which, LANES) __builtin_shuffle(x, y, which)
#endif

/* Rows of `length` elements, STRIDE apart in `from`. An element is zero if its row starts below 0, or if its place,
   counted from `first`, is not below `size`. A row's last vector spills into the next row, so those go first. */
#define MLG_COPY_ROWS(NAME, T, STRIDE, LANES)                                                     \
    static __attribute__((noinline)) void NAME(T *to, const T *from, const i64 *starts, i64 rows, \
                                               i64 length, i64 first, i64 size) {                 \
        MLG_VECTORS(T, LANES)                                                                     \
        i64 span = length * STRIDE, low = first > 0 ? 0 : -first < span ? -first : span;          \
        i64 high = size < first ? 0 : size - first < span ? size - first : span;                  \
        for (i64 at = (length - 1) / LANES * LANES; at >= 0; at -= LANES) {                       \
            mask place = (lane + (integer)at) * STRIDE;                                           \
            mask inside = (place >= (integer)low) & (place < (integer)high);                      \
            for (i64 row = 0; row < rows; row++) {                                                \
                vector x = {0};                                                                   \
                if (__builtin_expect(starts[row] >= 0, 1)) {                                      \
                    const T *source = from + at * STRIDE + starts[row];                           \
                    const vector *near = (const vector *)source;                                  \
                    if (STRIDE == 1) x = near[0];                                                 \
                    else if (STRIDE == 2) x = MLG_SHUFFLE(near[0], near[1], lane * 2, LANES);     \
                    else MLG_UNROLL for (int l = 0; l < LANES; l++) x[l] = source[l * STRIDE];    \
                }                                                                                 \
                *(vector *)(to + at + row * length) = (vector)((mask)x & inside);                 \
            }                                                                                     \
        }                                                                                         \
    }

/* Reads and writes whole vectors, in squares. Each round interleaves the upper half of a square with the lower. */
#define MLG_TRANSPOSE(NAME, T, LANES)                                                                           \
    static __attribute__((noinline)) void NAME(T *to, i64 to_row, const T *from, i64 from_row, i64 rows,        \
                                               i64 columns) {                                                   \
        MLG_VECTORS(T, LANES)                                                                                   \
        mask low = (lane >> 1) + (lane & 1) * LANES, high = low + LANES / 2;                                    \
        for (i64 top = 0; top < rows; top += LANES) {                                                           \
            for (i64 first = 0; first < columns; first += LANES) {                                              \
                vector x[LANES], y[LANES];                                                                      \
                MLG_UNROLL for (int i = 0; i < LANES; i++)                                                      \
                    x[i] = *(const vector *)(from + (top + i < rows ? top + i : top) * from_row + first);       \
                MLG_UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {                         \
                    MLG_UNROLL for (int i = 0; i < LANES; i++)                                                  \
                        y[i] = MLG_SHUFFLE(x[i / 2], x[(i + LANES) / 2], i % 2 ? high : low, LANES);            \
                    MLG_UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];                                     \
                }                                                                                               \
                MLG_UNROLL for (int i = 0; i < LANES; i++) *(vector *)(to + (first + i) * to_row + top) = x[i]; \
            }                                                                                                   \
        }                                                                                                       \
    }

/* MLG_PRODUCT, with tables of where the rows start. One image uses a filter too briefly to wait for it, so each tile
   fetches the next one's rows, and the last those of the next call, unless it is reading them `again`. */
#define MLG_CONVOLVE(NAME, T, ROWS, VECTORS, LANES)                                                               \
    static MLG_CONTRACTING void NAME(i64 rows, i64 depth, const T *a, const i64 *starts, const T *b,              \
                                     const i64 *shifts, T *c, i64 c_row, i64 accumulate, i64 again) {             \
        MLG_CONTRACT                                                                                              \
        MLG_VECTORS(T, LANES)                                                                                     \
        i64 line = again ? depth : 64 / (i64)sizeof(T);                                                           \
        for (i64 top = 0; top < rows; top += ROWS, c += ROWS * c_row) {                                           \
            const T *row[ROWS];                                                                                   \
            vector sum[ROWS][VECTORS];                                                                            \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                           \
                row[i] = a + starts[top + i < rows ? top + i : top];                                              \
                MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] = (vector){0};                             \
            }                                                                                                     \
            i64 ahead = (top + ROWS < rows ? starts[top + ROWS] : depth) - starts[top];                           \
            for (i64 k = 0; k < depth;) {                                                                         \
                MLG_UNROLL for (int i = 0; i < ROWS; i++) __builtin_prefetch(row[i] + ahead + k);                 \
                for (i64 stop = k + line < depth ? k + line : depth; k < stop; k++) {                             \
                    vector right[VECTORS];                                                                        \
                    MLG_UNROLL for (int j = 0; j < VECTORS; j++) right[j] = ((const vector *)(b + shifts[k]))[j]; \
                    MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                   \
                        MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] += row[i][k] * right[j];           \
                    }                                                                                             \
                }                                                                                                 \
            }                                                                                                     \
            MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                           \
                vector *out = (vector *)(c + i * c_row);                                                          \
                if (accumulate) { MLG_UNROLL for (int j = 0; j < VECTORS; j++) sum[i][j] += out[j]; }             \
                MLG_UNROLL for (int j = 0; j < VECTORS; j++) out[j] = sum[i][j];                                  \
            }                                                                                                     \
        }                                                                                                         \
    }

/* c[i][j] = the dot product of a's row i and b's row j, or += it. It starts with the last vector,
   which overlaps the one before, so only a run shorter than one vector is read past its end. */
#define MLG_CORRELATE(NAME, T, ROWS, COLUMNS, LANES)                                                               \
    static MLG_CONTRACTING void NAME(i64 rows, i64 columns, i64 length, const T *a, const i64 *starts, const T *b, \
                                     const i64 *shifts, T *c, i64 c_row, i64 accumulate) {                         \
        MLG_CONTRACT                                                                                               \
        MLG_VECTORS(T, LANES)                                                                                      \
        typedef T short_vector __attribute__((vector_size(16)));                                                   \
        enum { SHORT = 16 / sizeof(T) };                                                                           \
        i64 whole = (length - 1) / LANES * LANES, last = length > LANES ? length - LANES : 0;                      \
        mask inside = (lane >= (integer)(whole - last)) & (lane < (integer)(length - last));                       \
        for (i64 first = 0; first < columns; first += COLUMNS) {                                                   \
            const T *column[COLUMNS];                                                                              \
            MLG_UNROLL for (int j = 0; j < COLUMNS; j++)                                                           \
                column[j] = b + shifts[first + j < columns ? first + j : first];                                   \
            for (i64 top = 0; top < rows; top += ROWS) {                                                           \
                const T *row[ROWS];                                                                                \
                vector sum[ROWS][COLUMNS], left[ROWS];                                                             \
                MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                        \
                    row[i] = a + starts[top + i < rows ? top + i : top];                                           \
                    left[i] = (vector)((mask)*(const vector *)(row[i] + last) & inside);                           \
                }                                                                                                  \
                MLG_UNROLL for (int j = 0; j < COLUMNS; j++) {                                                     \
                    vector right = (vector)((mask)*(const vector *)(column[j] + last) & inside);                   \
                    MLG_UNROLL for (int i = 0; i < ROWS; i++) sum[i][j] = left[i] * right;                         \
                }                                                                                                  \
                for (i64 k = 0; k < whole; k += LANES) {                                                           \
                    MLG_UNROLL for (int i = 0; i < ROWS; i++) left[i] = *(const vector *)(row[i] + k);             \
                    MLG_UNROLL for (int j = 0; j < COLUMNS; j++) {                                                 \
                        /* Without `volatile`, gcc loads it again for each row. */                                 \
                        vector right = *(const volatile vector *)(column[j] + k);                                  \
                        MLG_UNROLL for (int i = 0; i < ROWS; i++) sum[i][j] += left[i] * right;                    \
                    }                                                                                              \
                }                                                                                                  \
                union { vector whole; short_vector part[LANES / SHORT]; } done[ROWS][COLUMNS];                     \
                MLG_UNROLL for (int i = 0; i < ROWS; i++) {                                                        \
                    MLG_UNROLL for (int j = 0; j < COLUMNS; j++) done[i][j].whole = sum[i][j];                     \
                }                                                                                                  \
                for (i64 i = 0; i < ROWS && top + i < rows; i++) {                                                 \
                    for (i64 j = 0; j < COLUMNS && first + j < columns; j++) {                                     \
                        short_vector x = done[i][j].part[0];                                                       \
                        MLG_UNROLL for (int n = 1; n < LANES / SHORT; n++) x += done[i][j].part[n];                \
                        T total = x[0] + x[1], *out = c + (top + i) * c_row + first + j;                           \
                        if (SHORT > 2) total += x[SHORT - 2] + x[SHORT - 1];                                       \
                        *out = accumulate ? *out + total : total;                                                  \
                    }                                                                                              \
                }                                                                                                  \
            }                                                                                                      \
        }                                                                                                          \
    }
