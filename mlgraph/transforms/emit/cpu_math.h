/* Elementary functions without branches or calls, so that loops over them vectorise. Each is within 4 ulp.
   Every program parses these. The others are written out from dialects/formulas/ where a kernel uses them. */
#if defined(__FMA__) || defined(__aarch64__)
MLG_INLINE f32 mlg_fma_f32(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
MLG_INLINE f64 mlg_fma_f64(f64 x, f64 y, f64 z) { return __builtin_fma(x, y, z); }
#define mlg_exact_fma_f64 __builtin_fma
#else
MLG_INLINE f32 mlg_fma_f32(f32 x, f32 y, f32 z) { return (f32)((f64)x * y + z); }
MLG_INLINE f64 mlg_fma_f64(f64 x, f64 y, f64 z) { return x * y + z; }
/* Dekker's product, for the formulas that need the bits that a rounded one loses. */
MLG_INLINE f64 mlg_high_half(f64 x) { union { f64 x; u64 bits; } u = {x}; u.bits = (u.bits + (1 << 26)) >> 27 << 27; return u.x; }
MLG_INLINE f64 mlg_exact_fma_f64(f64 x, f64 y, f64 z) {
    f64 a = mlg_high_half(x), b = x - a, c = mlg_high_half(y), d = y - c, product = x * y;
    f64 lost = a * c - product + a * d + b * c + b * d;
    return lost != 0 && lost - lost == 0 ? (product + z) + lost : product + z;
}
#endif
#define mlg_exact_fma_f32 mlg_fma_f32
#define FMA mlg_fma_f32

MLG_INLINE i32 mlg_bits_f32(f32 x) { union { f32 x; i32 bits; } u = {x}; return u.bits; }
MLG_INLINE f32 mlg_float_f32(i32 bits) { union { i32 bits; f32 x; } u = {bits}; return u.x; }

/* exp(r) - 1, where x = n ln 2 + r and |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds n into the low bits. */
MLG_INLINE f32 mlg_reduced_expm1_f32(f32 x, i32 *n) {
    f32 shifted = FMA(x, 1.44269504f, 12582912.0f), whole = shifted - 12582912.0f;
    f32 r = FMA(whole, 1.90465421e-9f, FMA(whole, -0.693147182f, x));
    f32 p = FMA(FMA(FMA(FMA(1.39262e-3f, r, 8.36318e-3f), r, 4.166655e-2f), r, 0.16666577f), r, 0.5f);
    *n = (i32)((u32)mlg_bits_f32(shifted) - 0x4B400000);
    return FMA(p * r, r, r);
}

MLG_INLINE f32 mlg_exp_f32(f32 x) {
    i32 n;
    f32 p = mlg_reduced_expm1_f32(x, &n) + 1;
    f32 scaled = mlg_float_f32((i32)(mlg_bits_f32(p) + ((u32)n << 23)));
    scaled = x < -87.3365402f ? 0 : scaled;
    return x <= 88.7228317f ? scaled : x + MLG_INF;
}

/* With e = exp(2 |x|) - 1, tanh |x| is e / (e + 2), which loses nothing near 0. */
MLG_INLINE f32 mlg_tanh_f32(f32 x) {
    i32 n;
    f32 size = fabsf(x), p = mlg_reduced_expm1_f32(size + size, &n);
    f32 scale = mlg_float_f32((i32)(((u32)n << 23) + 0x3F800000)), e = FMA(p, scale, scale - 1);
    return copysignf(size > 9.1f ? 1 : e / (e + 2), x);
}

/* x = 2^n (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(s) for s = f / (2 + f). */
MLG_INLINE f32 mlg_log_f32(f32 x) {
    i32 tiny = x < 1.17549435e-38f;
    i32 bits = (i32)((u32)mlg_bits_f32(tiny ? x * 8388608.0f : x) - 0x3F3504F3);
    f32 n = (f32)((bits >> 23) - (tiny ? 23 : 0)), f = mlg_float_f32((bits & 0x7FFFFF) + 0x3F3504F3) - 1;
    f32 s = f / (2 + f), z = s * s;
    f32 tail = z * FMA(FMA(FMA(0.222222222f, z, 0.285714286f), z, 0.4f), z, 0.666666667f);
    f32 result = FMA(n, 0.693147182f, FMA(s, tail - f, FMA(n, -1.90465421e-9f, f)));
    result = x < MLG_INF ? result : x;
    return x <= 0 ? (x == 0 ? -MLG_INF : MLG_NAN) : result;
}

/* The second term puts back what rounding 1 + x lost. */
MLG_INLINE f32 mlg_log1p_f32(f32 x) {
    f32 u = 1 + x, lost = (x - (u - 1)) / u;
    return u == 1 ? x : mlg_log_f32(u) + (lost == lost ? lost : 0);
}

/* A polynomial below 1, and 1 - exp(polynomial) above. */
MLG_INLINE f32 mlg_erf_f32(f32 x) {
    f32 size = fabsf(x), z = x * x, t = size - 2.5f;
    f32 near = FMA(FMA(FMA(7.87587487e-05f, z, -0.00080168643f), z, 0.00518908724f), z, -0.0268542115f);
    near = FMA(FMA(FMA(near, z, 0.112835944f), z, -0.37612626f), z, 0.128379166f);
    f32 far = FMA(FMA(FMA(1.6371514e-06f, t, -1.33150143e-05f), t, 7.72913772e-05f), t, -0.000420122524f);
    far = FMA(FMA(FMA(FMA(FMA(far, t, 0.00216530357f), t, -0.0108585414f), t, -0.943893731f), t, -5.35268068f), t, -7.80681515f);
    return size < 1 ? FMA(x, near, x) : copysignf(size > 4 ? 1 : 1 - mlg_exp_f32(far), x);
}

MLG_INLINE f32 mlg_expm1_f32(f32 x) {
    i32 n;
    f32 p = mlg_reduced_expm1_f32(x, &n), half = mlg_float_f32((i32)(((u32)n << 23) + 0x3F000000));
    f32 result = n == 0 ? (x == 0 ? x : p) : 2 * FMA(p, half, half - 0.5f);
    return x < -18 ? -1 : x <= 88.7228317f ? result : x + MLG_INF;
}

/* sin(x + quarters * pi / 2). 2 / pi is cut into pieces whose products with x are exact in f64, so whole
   turns drop out without error however large x is. */
MLG_INLINE f32 mlg_shifted_sin_f32(f32 x, i32 quarters) {
    const f64 pieces[] = {0x1.45f306dp-1, 0x1.9391054p-30, 0x1.4fe13abp-59, 0x1.d1f534dp-88,
                          0x1.b81b6c5p-117, 0x1.5993c4p-148, 0x1.c820ff2p-175};
    f64 angle = 0, whole = 0;
    MLG_UNROLL for (int n = 0; n < 7; n++) {
        f64 part = x * pieces[n];
        angle += mlg_fma_f64(rint(part * 0.25), -4, part);
        f64 nearest = rint(angle);
        angle -= nearest, whole += nearest;
    }
    i32 quadrant = (i32)(whole == whole ? whole : 0) + quarters;
    f32 r = (f32)(angle * 1.5707963267948966), z = r * r;
    f32 odd = FMA(FMA(FMA(2.75573192e-6f, z, -1.98412698e-4f), z, 8.33333333e-3f), z, -0.166666667f);
    f32 even = FMA(FMA(FMA(2.44331571e-5f, z, -1.38873163e-3f), z, 4.16666457e-2f), z, -0.5f);
    f32 result = quadrant & 1 ? FMA(even, z, 1) : FMA(r * z, odd, r);
    return quadrant & 2 ? -result : result;
}
MLG_INLINE f32 mlg_sin_f32(f32 x) { f32 sine = mlg_shifted_sin_f32(x, 0); return x == 0 ? x : sine; }
MLG_INLINE f32 mlg_cos_f32(f32 x) { return mlg_shifted_sin_f32(x, 1); }
#undef FMA

/* The same methods in f64, with Taylor series. */
#define FMA mlg_fma_f64
MLG_INLINE i64 mlg_bits_f64(f64 x) { union { f64 x; i64 bits; } u = {x}; return u.bits; }
MLG_INLINE f64 mlg_float_f64(i64 bits) { union { i64 bits; f64 x; } u = {bits}; return u.x; }

/* `exponent` is n, shifted into the place of an exponent. */
MLG_INLINE f64 mlg_reduced_expm1_f64(f64 x, u64 *exponent) {
    const f64 terms[] = {1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
                         1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2};
    f64 shifted = FMA(x, 1.4426950408889634, 0x1.8p52), whole = shifted - 0x1.8p52, p = terms[0];
    f64 r = FMA(whole, -1.9082149292705877e-10, FMA(whole, -0.6931471803691238, x));
    MLG_UNROLL for (int n = 1; n < 12; n++) p = FMA(p, r, terms[n]);
    *exponent = (u64)mlg_bits_f64(shifted) << 52;
    return FMA(p * r, r, r);
}

MLG_INLINE f64 mlg_exp_f64(f64 x) {
    u64 exponent;
    f64 p = mlg_reduced_expm1_f64(x, &exponent) + 1, scaled = mlg_float_f64((i64)(mlg_bits_f64(p) + exponent));
    scaled = x < -708.3964185322641 ? 0 : scaled;
    return x <= 709.782712893384 ? scaled : x + MLG_INF;
}

MLG_INLINE f64 mlg_tanh_f64(f64 x) {
    u64 exponent;
    f64 size = fabs(x), p = mlg_reduced_expm1_f64(size + size, &exponent);
    f64 scale = mlg_float_f64((i64)(exponent + 0x3FF0000000000000)), e = FMA(p, scale, scale - 1);
    return copysign(size > 20 ? 1 : e / (e + 2), x);
}

MLG_INLINE f64 mlg_log_f64(f64 x) {
    f64 tiny = x < 0x1p-1022 ? 52 : 0;
    u64 bits = (u64)mlg_bits_f64(x < 0x1p-1022 ? x * 0x1p52 : x) + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD);
    f64 n = mlg_float_f64((i64)(bits >> 52) | 0x4330000000000000) - (0x1p52 + 1023) - tiny;
    f64 f = mlg_float_f64((i64)(bits & 0xFFFFFFFFFFFFF) + 0x3FE6A09E667F3BCD) - 1, s = f / (2 + f), tail = 0;
    MLG_UNROLL for (int odd = 21; odd > 1; odd -= 2) tail = FMA(tail, s * s, 2.0 / odd);
    f64 result = FMA(n, 0.6931471803691238, FMA(s, tail * (s * s) - f, FMA(n, 1.9082149292705877e-10, f)));
    result = x < MLG_INF ? result : x;
    return x <= 0 ? (x == 0 ? -MLG_INF : MLG_NAN) : result;
}
#undef FMA

MLG_INLINE f32 mlg_power_f32(f32 x, f32 y) {
    f32 size = fabsf(x), result = (f32)mlg_exp_f64(y * mlg_log_f64(size));
    f32 fraction = floorf(y) == y ? 0 : 1, odd = floorf(y * 0.5f) == y * 0.5f ? 0 : 1 - fraction;
    result = (size == 1) & (fabsf(y) == MLG_INF) ? 1 : copysignf(result, odd != 0 ? x : 1);
    result = (x < 0) & (size < MLG_INF) & (fraction != 0) ? MLG_NAN : result;
    return (y == 0) | (x == 1) ? 1 : result;
}
