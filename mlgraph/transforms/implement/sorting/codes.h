/* A key's code is a signed integer that sorts as the key does. Both zeros have one code, and all NaNs the largest. */
#define MLG_FLOAT_CODE(T, CODE, BITS, INFINITE)                              \
    MLG_INLINE CODE mlg_code_##T(T x) {                                      \
        const CODE most = (BITS)-1 >> 1, bits = mlg_bits_##T(x), size = bits & most; \
        return size > INFINITE ? most : bits < 0 ? -size : size;             \
    }                                                                        \
    MLG_INLINE T mlg_decode_##T(CODE code) { return mlg_float_##T(code < 0 ? -code | ~((BITS)-1 >> 1) : code); }
#define MLG_INTEGER_CODE(T, CODE, FLIP)                                      \
    MLG_INLINE CODE mlg_code_##T(T x) { return x ^ FLIP; }                   \
    MLG_INLINE T mlg_decode_##T(CODE code) { return code ^ FLIP; }
MLG_FLOAT_CODE(f32, i32, u32, 0x7f800000)
MLG_FLOAT_CODE(f64, i64, u64, 0x7ff0000000000000LL)
MLG_INTEGER_CODE(b8, i32, 0) MLG_INTEGER_CODE(u8, i32, 0) MLG_INTEGER_CODE(i8, i32, 0)
MLG_INTEGER_CODE(u16, i32, 0) MLG_INTEGER_CODE(i16, i32, 0)
MLG_INTEGER_CODE(u32, i32, 1u << 31) MLG_INTEGER_CODE(i32, i32, 0)
MLG_INTEGER_CODE(u64, i64, 1ULL << 63) MLG_INTEGER_CODE(i64, i64, 0)

/* How many of the first `count` results come from a, when two sorted runs are merged. Ties go to a. */
#define MLG_MERGE_PATH(CODE)                                                                              \
    MLG_INLINE i64 mlg_merge_path_##CODE(const CODE *a, i64 a_size, const CODE *b, i64 b_size, i64 count) { \
        i64 low = count > b_size ? count - b_size : 0, high = count < a_size ? count : a_size;            \
        while (low < high) {                                                                              \
            i64 middle = (low + high) / 2;                                                                \
            if (a[middle] <= b[count - 1 - middle]) low = middle + 1; else high = middle;                 \
        }                                                                                                 \
        return low;                                                                                       \
    }
MLG_MERGE_PATH(i32) MLG_MERGE_PATH(i64)
MLG_INLINE i64 mlg_least(i64 x, i64 y) { return x < y ? x : y; }
