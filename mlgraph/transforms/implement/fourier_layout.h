/* What the Fourier transforms of both float types share. */
#ifdef __clang__
#define MLG_FFT_SHUFFLE(lane, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MLG_FFT_SHUFFLE(lane, a, b, ...) __builtin_shuffle(a, b, (lane __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif

/* A tensor [any, count, step, 2] as lines of `count` pairs. A real one is [any, count, 2, step]. */
typedef struct { i64 count, step; int is_real; } mlg_fft_side;

/* Where each lane's line starts. Idle lanes repeat the last. It returns whether the lines lie side by side. */
MLG_INLINE int mlg_fft_starts(const mlg_fft_side *side, i64 first, int live, int lanes, i64 *starts) {
    const i64 step = side->step, width = side->is_real ? 1 : 2;
    i64 sheet = first / step, column = first % step;
    const int are_neighbours = column + lanes <= step;
    for (int lane = 0; lane < (are_neighbours ? 1 : lanes); lane++) {
        starts[lane] = 2 * sheet * side->count * step + column * width;
        if (lane + 1 < live && ++column == step) column = 0, sheet++;
    }
    return are_neighbours;
}

/* Root k of unity, from a table of the first 2 ** bits less 1, and then of the multiples of 2 ** bits. */
MLG_INLINE void mlg_fft_root(const f64 *turns, int bits, i64 k, f64 *root) {
    const f64 *fine = turns + 2 * (k & ((1 << bits) - 1)), *coarse = turns + 2 * ((1 << bits) + (k >> bits));
    root[0] = coarse[0] + (coarse[0] * fine[0] - coarse[1] * fine[1]);
    root[1] = coarse[1] + (coarse[0] * fine[1] + coarse[1] * fine[0]);
}
