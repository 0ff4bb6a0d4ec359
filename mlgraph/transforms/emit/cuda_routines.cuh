// Routines that stay one op in the IR.

// N elements that move in one access, or in several of 16 bytes.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) mlg_vector { T at[N]; };

// Copies one thread's SHARE of a side of a tile. It lies in runs of up to 4, spread evenly over the side.
template <class T, int SIDE, int SHARE> MLG_INLINE void mlg_read_side(const T *side, T *own) {
    constexpr int RUN = SHARE < 4 ? SHARE : 4;
    MLG_UNROLL
    for (int i = 0; i < SHARE; i += RUN) {
        mlg_vector<T, RUN> run = *(const mlg_vector<T, RUN> *)(side + i * (SIDE / SHARE));
        MLG_UNROLL
        for (int n = 0; n < RUN; n++) own[i + n] = run.at[n];
    }
}

MLG_INLINE f32 mlg_fma(f32 x, f32 y, f32 z) { return fmaf(x, y, z); }
MLG_INLINE f64 mlg_fma(f64 x, f64 y, f64 z) { return fma(x, y, z); }

// Adds one thread's M by N part of the product of two tiles, each stored with one step of depth to a line.
template <class T, int ROWS, int M, int COLUMNS, int N, int DEPTH, int PADDING>
MLG_INLINE void mlg_multiply_tiles(const T *left, const T *right, T *sums) {
    MLG_UNROLL
    for (int k = 0; k < DEPTH; k++) {
        T a[M], b[N];
        mlg_read_side<T, ROWS, M>(left + k * (ROWS + PADDING), a);
        mlg_read_side<T, COLUMNS, N>(right + k * (COLUMNS + PADDING), b);
        MLG_UNROLL
        for (int i = 0; i < M; i++) {
            MLG_UNROLL
            for (int j = 0; j < N; j++) sums[i * N + j] = mlg_fma(a[i], b[j], sums[i * N + j]);
        }
    }
}

// Replaces an element by a function of it, atomically, by swapping the whole word that holds it.
template <class Word, class T, class Function> MLG_INLINE void mlg_update(T *place, Function updated) {
    int within = (u64)place % sizeof(Word) / sizeof(T);
    Word *word = (Word *)(place - within), seen = *word, expected;
    do {
        Word next = expected = seen;
        T x;
        memcpy(&x, (T *)&next + within, sizeof x);
        x = updated(x);
        memcpy((T *)&next + within, &x, sizeof x);
        seen = next == expected ? expected : atomicCAS(word, expected, next);
    } while (seen != expected);
}

MLG_INLINE void mlg_report(i64 *record, i64 check, i64 culprit) {
    if (atomicCAS((u64 *)record, 0ULL, (u64)check) == 0) record[1] = culprit;
}
