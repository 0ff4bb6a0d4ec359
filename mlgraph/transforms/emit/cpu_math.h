/* Elementary functions without branches or calls, so that loops over them vectorise. Each is within 4 ulp. */
#if defined(__FMA__) || defined(__aarch64__)
MLG_INLINE f32 mlg_fma_f32(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
MLG_INLINE f64 mlg_fma_f64(f64 x, f64 y, f64 z) { return __builtin_fma(x, y, z); }
#else
MLG_INLINE f32 mlg_fma_f32(f32 x, f32 y, f32 z) { return (f32)((f64)x * y + z); }
MLG_INLINE f64 mlg_fma_f64(f64 x, f64 y, f64 z) { return x * y + z; }
#endif
#define FMA mlg_fma_f32

MLG_INLINE i32 mlg_bits_f32(f32 x) { union { f32 x; i32 bits; } u = {x}; return u.bits; }
MLG_INLINE f32 mlg_float_f32(i32 bits) { union { i32 bits; f32 x; } u = {bits}; return u.x; }

/* exp(r) - 1, where x = n ln 2 + r and |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds n into the low bits. */
MLG_INLINE f32 mlg_reduced_expm1_f32(f32 x, i32 *n) {
    f32 shifted = FMA(x, 1.44269504f, 12582912.0f), whole = shifted - 12582912.0f;
    f32 r = FMA(whole, 1.90465421e-9f, FMA(whole, -0.693147182f, x));
    f32 p = FMA(FMA(FMA(FMA(1.39262e-3f, r, 8.36318e-3f), r, 4.166655e-2f), r, 0.16666577f), r, 0.5f);
    *n = mlg_bits_f32(shifted) - 0x4B400000;
    return FMA(p * r, r, r);
}

MLG_INLINE f32 mlg_exp_f32(f32 x) {
    i32 n;
    f32 p = mlg_reduced_expm1_f32(x, &n) + 1;
    f32 scaled = mlg_float_f32(mlg_bits_f32(p) + (i32)((u32)n << 23));
    scaled = x < -87.3365402f ? 0 : scaled;
    return x <= 88.7228317f ? scaled : x + MLG_INF;
}

/* With e = exp(2 |x|) - 1, tanh |x| is e / (e + 2), which loses nothing near 0. */
MLG_INLINE f32 mlg_tanh_f32(f32 x) {
    i32 n;
    f32 size = fabsf(x), p = mlg_reduced_expm1_f32(size + size, &n);
    f32 scale = mlg_float_f32((i32)((u32)n << 23) + 0x3F800000), e = FMA(p, scale, scale - 1);
    return copysignf(size > 9.1f ? 1 : e / (e + 2), x);
}

/* x = 2^n (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(s) for s = f / (2 + f). */
MLG_INLINE f32 mlg_log_f32(f32 x) {
    i32 tiny = x < 1.17549435e-38f;
    i32 bits = mlg_bits_f32(tiny ? x * 8388608.0f : x) - 0x3F3504F3;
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
#undef FMA

MLG_INLINE f64 mlg_exp_f64(f64 x) { return __builtin_exp(x); }
MLG_INLINE f64 mlg_tanh_f64(f64 x) { return __builtin_tanh(x); }
MLG_INLINE f64 mlg_log_f64(f64 x) { return __builtin_log(x); }
MLG_INLINE f64 mlg_log1p_f64(f64 x) { return __builtin_log1p(x); }
MLG_INLINE f64 mlg_erf_f64(f64 x) { return __builtin_erf(x); }
