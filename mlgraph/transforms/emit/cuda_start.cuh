// Comes before common.h in CUDA.
#define MLG_INLINE static __device__ __forceinline__
#define MLG_UNROLL _Pragma("unroll")
#define MLG_ALIGNED
#define MLG_INF __int_as_float(0x7f800000)
#define MLG_NAN __int_as_float(0x7fc00000)
