/* One pass of a Fourier transform: each vector lane takes a line of its own through a buffer on the stack.
   The includer defines REAL, LANES, NAMED and the four shuffles. */
typedef REAL NAMED(vector) __attribute__((vector_size(LANES * sizeof(REAL)), aligned(sizeof(REAL)), may_alias));
#define V NAMED(vector)
#define ROUTINE static __attribute__((noinline, unused)) /* compiled once, and only if some kernel calls it */
typedef struct { V re, im; } NAMED(pair);
#define C NAMED(pair)

MLG_INLINE C NAMED(plus)(C a, C b) { return (C){a.re + b.re, a.im + b.im}; }
MLG_INLINE C NAMED(minus)(C a, C b) { return (C){a.re - b.re, a.im - b.im}; }
MLG_INLINE C NAMED(times)(C a, C b) { return (C){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
MLG_INLINE C NAMED(turned)(C a, const REAL *w) { return (C){a.re * w[0] - a.im * w[1], a.re * w[1] + a.im * w[0]}; }
MLG_INLINE C NAMED(by_minus_i)(C a) { return (C){a.im, -a.re}; }

MLG_INLINE void NAMED(four_points)(C a, C b, C c, C d, C *y, int step) {
    C s = NAMED(plus)(a, c), t = NAMED(minus)(a, c), u = NAMED(plus)(b, d), v = NAMED(by_minus_i)(NAMED(minus)(b, d));
    y[0] = NAMED(plus)(s, u), y[step] = NAMED(plus)(t, v);
    y[2 * step] = NAMED(minus)(s, u), y[3 * step] = NAMED(minus)(t, v);
}

/* y is the transform of `radix` points that lie `step` apart. */
MLG_INLINE void NAMED(butterfly)(C *x, i64 step, C *y, int radix) {
    if (radix == 2) {
        y[0] = NAMED(plus)(x[0], x[step]), y[1] = NAMED(minus)(x[0], x[step]);
    } else if (radix == 4) {
        NAMED(four_points)(x[0], x[step], x[2 * step], x[3 * step], y, 1);
    } else if (radix == 8) {
        const REAL r = 0.70710678118654752440;
        C s[4], d[4];
        MLG_UNROLL for (int j = 0; j < 4; j++)
            s[j] = NAMED(plus)(x[j * step], x[(j + 4) * step]), d[j] = NAMED(minus)(x[j * step], x[(j + 4) * step]);
        NAMED(four_points)(s[0], s[1], s[2], s[3], y, 2);
        NAMED(four_points)(d[0], (C){(d[1].re + d[1].im) * r, (d[1].im - d[1].re) * r}, NAMED(by_minus_i)(d[2]),
                           (C){(d[3].im - d[3].re) * r, (d[3].re + d[3].im) * -r}, y + 1, 2);
    }
}

/* As `butterfly`, for an odd radix. Points j and radix - j share their cosines, and their sines but for a sign. */
#define ODD_BUTTERFLY(EACH)                                                                         \
    C s[MOST / 2 + 1], d[MOST / 2 + 1];                                                             \
    y[0] = x[0];                                                                                    \
    EACH for (int j = 1; j <= radix / 2; j++) {                                                     \
        C a = x[j * step], b = x[(radix - j) * step];                                               \
        s[j] = NAMED(plus)(a, b), d[j] = NAMED(by_minus_i)(NAMED(minus)(b, a));                     \
        y[0] = NAMED(plus)(y[0], s[j]);                                                             \
    }                                                                                               \
    EACH for (int k = 1; k <= radix / 2; k++) {                                                     \
        C even = x[0], odd = {0};                                                                   \
        int angle = 0;                                                                              \
        EACH for (int j = 1; j <= radix / 2; j++) {                                                 \
            angle += angle + k < radix ? k : k - radix;                                             \
            const REAL *w = roots + 2 * angle * gap;                                                \
            even.re += s[j].re * w[0], even.im += s[j].im * w[0];                                   \
            odd.re += d[j].re * w[1], odd.im += d[j].im * w[1];                                     \
        }                                                                                           \
        y[k] = NAMED(plus)(even, odd), y[radix - k] = NAMED(minus)(even, odd);                      \
    }

/* Decimation in frequency, in place: each block of `radix * step` points becomes `radix` shorter problems. */
#define STAGE(name, RADIX, LARGEST, EACH, BUTTERFLY)                                                \
    ROUTINE void NAMED(name)(C *line, i64 n, i64 step, int given, const REAL *roots) { \
        enum { MOST = LARGEST };                                                                    \
        const int radix = RADIX;                                                                    \
        const i64 gap = n / radix, blocks = gap / step;                                             \
        for (C *block = line; block < line + n; block += radix * step)                              \
            for (i64 at = 0; at < step; at++) {                                                     \
                C *x = block + at, y[MOST];                                                         \
                BUTTERFLY;                                                                          \
                if (at) EACH for (int k = 1; k < radix; k++) y[k] = NAMED(turned)(y[k], roots + 2 * k * at * blocks); \
                EACH for (int k = 0; k < radix; k++) x[k * step] = y[k];                            \
            }                                                                                       \
    }
#define EVEN_STAGE(p) STAGE(radix_##p, p, p, MLG_UNROLL, NAMED(butterfly)(x, step, y, radix))
#define ODD_STAGE(p) STAGE(radix_##p, p, p, MLG_UNROLL, ODD_BUTTERFLY(MLG_UNROLL))
EVEN_STAGE(2) EVEN_STAGE(4) EVEN_STAGE(8) ODD_STAGE(3) ODD_STAGE(5) ODD_STAGE(7)
STAGE(radix_odd, given, LARGEST_RADIX, , ODD_BUTTERFLY())

MLG_INLINE void NAMED(transpose)(V *rows) {
    MLG_UNROLL for (int round = 1; round < LANES; round *= 2) {
        V next[LANES];
        MLG_UNROLL for (int r = 0; r < LANES / 2; r++) {
            next[2 * r] = ZIP_LOW(rows[r], rows[r + LANES / 2]);
            next[2 * r + 1] = ZIP_HIGH(rows[r], rows[r + LANES / 2]);
        }
        MLG_UNROLL for (int r = 0; r < LANES; r++) rows[r] = next[r];
    }
}

/* Reads `count` pairs of each of `live` lines. */
ROUTINE void NAMED(load)(C *line, const REAL *x, const mlg_fft_side *side, i64 first, int live) {
    const i64 count = side->count, step = 2 * side->step, apart = side->is_real ? side->step : 1;
    i64 starts[LANES], k = 0;
    if (mlg_fft_starts(side, first, live, LANES, starts)) {
        for (x += starts[0]; k < count; k++, x += step) {
            V a = *(const V *)x, b = *(const V *)(x + (side->is_real ? apart : LANES));
            line[k] = side->is_real ? (C){a, b} : (C){EVENS(a, b), ODDS(a, b)};
        }
    } else if (step == 2) {
        for (; k + LANES / 2 <= count; k += LANES / 2) {
            V rows[LANES];
            MLG_UNROLL for (int lane = 0; lane < LANES; lane++) rows[lane] = *(const V *)(x + starts[lane] + 2 * k);
            NAMED(transpose)(rows);
            MLG_UNROLL for (int j = 0; j < LANES / 2; j++) line[k + j] = (C){rows[2 * j], rows[2 * j + 1]};
        }
    }
    for (; k < count; k++) {
        line[k] = (C){0};
        for (int lane = 0; lane < live; lane++) {
            const REAL *from = x + starts[lane] + k * step;
            ((REAL *)&line[k].re)[lane] = from[0], ((REAL *)&line[k].im)[lane] = from[apart];
        }
    }
}

/* Writes term k from `line[order[k]]`. Idle lanes write where the last line then does. */
ROUTINE void NAMED(store)(const C *line, const i32 *order, REAL scale, REAL *y, const mlg_fft_side *side, i64 first, int live) {
    const i64 count = side->count, step = 2 * side->step, apart = side->is_real ? side->step : 1;
    i64 starts[LANES], k = 0;
    if (mlg_fft_starts(side, first, live, LANES, starts)) {
        for (y += starts[0]; k < count; k++, y += step) {
            V re = line[order[k]].re * scale, im = line[order[k]].im * scale;
            if (side->is_real) *(V *)y = re, *(V *)(y + apart) = im;
            else *(V *)y = ZIP_LOW(re, im), *(V *)(y + LANES) = ZIP_HIGH(re, im);
        }
    } else if (step == 2) {
        for (; k + LANES / 2 <= count; k += LANES / 2) {
            V rows[LANES];
            MLG_UNROLL for (int j = 0; j < LANES / 2; j++)
                rows[2 * j] = line[order[k + j]].re * scale, rows[2 * j + 1] = line[order[k + j]].im * scale;
            NAMED(transpose)(rows);
            MLG_UNROLL for (int lane = LANES - 1; lane >= 0; lane--) *(V *)(y + starts[lane] + 2 * k) = rows[lane];
        }
    }
    for (; k < count; k++)
        for (int lane = 0; lane < live; lane++) {
            REAL *to = y + starts[lane] + k * step;
            to[0] = ((const REAL *)&line[order[k]].re)[lane] * scale;
            to[apart] = ((const REAL *)&line[order[k]].im)[lane] * scale;
        }
}

/* Turns the transform of n pairs of reals into twice the half spectrum of 2n reals, or back, with the conjugate
   `turns`. Term k is at `order[k]`, or at k if there is no order. */
#define UNTANGLE(T, a_re, a_im, b_re, b_im, w, low_re, low_im, high_re, high_im) {                  \
    T s_re = a_re + b_re, s_im = a_im - b_im, d_re = a_re - b_re, d_im = a_im + b_im;               \
    T t_re = d_re * w[0] - d_im * w[1], t_im = d_re * w[1] + d_im * w[0];                           \
    low_re = s_re + t_re, low_im = s_im + t_im, high_re = s_re - t_re, high_im = t_im - s_im;       \
}
ROUTINE void NAMED(untangle)(C *line, i64 n, const i32 *order, const REAL *turns) {
    V first = line[0].re, second = order ? line[0].im : line[n].re;
    if (order) line[0] = (C){2 * (first + second), {0}}, line[n] = (C){2 * (first - second), {0}};
    else line[0] = (C){first + second, first - second};
    for (i64 k = 1; k <= n / 2; k++) {
        C *a = line + (order ? order[k] : k), *b = line + (order ? order[n - k] : n - k);
        UNTANGLE(V, a->re, a->im, b->re, b->im, (turns + 2 * k), a->re, a->im, b->re, b->im)
    }
}

/* The same for lines too long for the stack, from `x` to `y`, for the terms from `start` up to `stop`. */
ROUTINE void NAMED(untangle_long)(
    const REAL *restrict x, REAL *restrict y, i64 n, i64 columns, int sign, const f64 *turns, int bits, i64 start, i64 stop
) {
    for (i64 k = start; k < stop; k++) {
        f64 root[2];
        mlg_fft_root(turns, bits, k, root);
        const REAL w[2] = {-sign * root[1], sign * root[0]};
        for (i64 a = 2 * k * columns, b = 2 * (n - k) * columns; a < 2 * (k + 1) * columns; a += 2, b += 2)
            if (k) UNTANGLE(REAL, x[a], x[a + 1], x[b], x[b + 1], w, y[a], y[a + 1], y[b], y[b + 1])
            else if (sign > 0) y[a] = x[a] + x[b], y[a + 1] = x[a] - x[b];
            else y[a] = 2 * (x[a] + x[a + 1]), y[b] = 2 * (x[a] - x[a + 1]), y[a + 1] = y[b + 1] = 0;
    }
}

/* Between the passes of a long transform, term k of line j is multiplied by root j * k. A product of two roots
   gives it: one for k's lowest bits, and one for the others. */
ROUTINE void NAMED(twiddle)(
    C *line, i64 n, const i32 *order, const f64 *turns, int bits, i64 first, i64 columns, i64 lines
) {
    const i64 run = n > 512 ? 32 : n > 128 ? 16 : 8;
    C low[32] MLG_ALIGNED, high[n / run + 1] MLG_ALIGNED;
    for (i64 lane = 0, j = first / columns % lines, column = first % columns; lane < LANES; lane++) {
        for (i64 k = 0; k < n; k += k < run ? 1 : run) {
            C *to = k < run ? low + k : high + k / run;
            f64 root[2];
            mlg_fft_root(turns, bits, j * k, root);
            ((REAL *)&to->re)[lane] = root[0], ((REAL *)&to->im)[lane] = root[1];
        }
        if (++column == columns) column = 0, j = j + 1 < lines ? j + 1 : 0;
    }
    for (i64 start = 0; start < n; start += run)
        for (i64 k = 0; k < run && start + k < n; k++) {
            C *term = line + order[start + k];
            *term = NAMED(times)(*term, start ? NAMED(times)(low[k], high[start / run]) : low[k]);
        }
}

#undef V
#undef ROUTINE
#undef C
#undef ODD_BUTTERFLY
#undef STAGE
#undef EVEN_STAGE
#undef ODD_STAGE
#undef UNTANGLE
