/* A half is its 16 bits, and arithmetic is done in f32. `round` gives the nearest half, still as an f32, and
   `narrow` the bits of an f32 that is a half already. So a chain of operations packs only its last result. */
typedef u16 f16;
typedef u16 bf16;

MLG_INLINE f32 mlg_widen_bf16(bf16 x) { return mlg_float_f32((i32)((u32)x << 16)); }
MLG_INLINE bf16 mlg_narrow_bf16(f32 x) { return (bf16)((u32)mlg_bits_f32(x) >> 16); }

MLG_INLINE f32 mlg_round_bf16(f32 x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
    return mlg_widen_bf16(rounded);
#else
    u32 bits = (u32)mlg_bits_f32(x), nearest = bits + 0x7fff + (bits >> 16 & 1);
    return mlg_float_f32((i32)((x != x ? bits | 0x400000 : nearest) & 0xffff0000));
#endif
}

/* Cuts an f64 to an f32 whose last bit says whether any were lost. To round that is to round only once. */
MLG_INLINE f32 mlg_round_to_odd(f64 x) {
    i64 bits = mlg_bits_f64(x), lost = (1 << 29) - 1;
    return (f32)mlg_float_f64((bits | ((bits & lost) + lost)) & ~lost);
}

#ifdef __CUDA_ARCH__
MLG_INLINE f32 mlg_widen_f16(f16 x) { f32 wide; asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x)); return wide; }
MLG_INLINE f16 mlg_narrow_f16(f32 x) { f16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
MLG_INLINE f32 mlg_round_f16(f32 x) { return mlg_widen_f16(mlg_narrow_f16(x)); }
#else
/* These vectorise, which gcc's _Float16 does not, nor its choices between floats that a loop leaves alone.
   No f32 in them is subnormal, so flushing loses nothing. */
MLG_INLINE i32 mlg_lesser(i32 x, i32 y) { return x < y ? x : y; }
MLG_INLINE i32 mlg_greater(i32 x, i32 y) { return x > y ? x : y; }

/* The exponent is moved to the top of f32's range first, where an infinity or a NaN is one already. */
MLG_INLINE f32 mlg_widen_f16(f16 x) {
    i32 bits = (i32)((u32)(i16)x << 13);
    f32 normal = mlg_float_f32((bits & 0x0fffffff) | 0x70000000) * 0x1p-112f;
    f32 subnormal = (normal + normal) - 0x1p-14f;
    return mlg_float_f32(mlg_lesser(mlg_bits_f32(normal), mlg_bits_f32(subnormal)) | (bits & ~0x7fffffff));
}

/* Undoes that. The mean of a subnormal and the least normal number has the subnormal's bits as its fraction. */
MLG_INLINE f16 mlg_narrow_f16(f32 x) {
    i32 bits = mlg_bits_f32(x), size = bits & 0x7fffffff;
    i32 mean = mlg_bits_f32((mlg_float_f32(size) + 0x1p-14f) * 0.5f);
    i32 raised = mlg_bits_f32(mlg_float_f32(mlg_greater(size, mean)) * 0x1p112f);
    return (f16)((raised >> 13 & 0x7fff) | (bits >> 16 & 0x8000));
}

/* To add and then subtract a large enough power of two pushes out the bits that an f16 lacks. */
MLG_INLINE f32 mlg_round_f16(f32 x) {
    i32 bits = mlg_bits_f32(x), exponent = mlg_lesser(mlg_greater(bits & 255 << 23, 113 << 23), 143 << 23);
    f32 shifter = mlg_float_f32(exponent + (13 << 23));
    f32 nearest = (mlg_float_f32(bits & 0x7fffffff) + shifter) - shifter;
    f32 overflowed = nearest * 0x1p112f * 0x1p-112f;
    return mlg_float_f32(mlg_bits_f32(overflowed) | (bits & ~0x7fffffff));
}
#endif

/* The functions that work on the bits. */
#define MLG_HALF(T, INFINITE)                                                             \
    MLG_INLINE u16 mlg_bits_##T(T x) { return x; }                                        \
    MLG_INLINE T mlg_float_##T(u16 bits) { return bits; }                                 \
    MLG_INLINE T mlg_nextafter_##T(T x, T y) {                                            \
        i32 a = x & 0x7fff, b = y & 0x7fff;                                               \
        i32 from = x >> 15 ? -a : a, to = y >> 15 ? -b : b;                               \
        i32 next = a == 0 ? (y & 0x8000) + 1 : (to > from) == (from > 0) ? x + 1 : x - 1; \
        return (T)((a > INFINITE) | (b > INFINITE) ? 0x7fff : from == to ? y : next);     \
    }
MLG_HALF(f16, 0x7c00)
MLG_HALF(bf16, 0x7f80)
