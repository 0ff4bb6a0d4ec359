// Comes before common.h in CUDA.
#define MLG_INLINE static __device__ __forceinline__
#define MLG_UNROLL _Pragma("unroll")
#define MLG_ROLLED _Pragma("unroll 1")
#define MLG_ALIGNED
#define MLG_INF __int_as_float(0x7f800000)
#define MLG_NAN __int_as_float(0x7fc00000)
#define mlg_bits_f32 __float_as_int
#define mlg_bits_f64 __double_as_longlong
#define mlg_float_f32 __int_as_float
#define mlg_float_f64 __longlong_as_double
