/* Comes before common.h in C. Declaring libm here is quicker than parsing math.h. */
#define MLG_INLINE static inline __attribute__((always_inline, unused))
#ifdef __clang__
#define MLG_CALLED MLG_INLINE
#define MLG_RARE MLG_INLINE
#else /* gcc makes a second version, which takes whole vectors */
#define MLG_CALLED static __attribute__((noinline, const, unused, simd("notinbranch")))
#define MLG_RARE static __attribute__((noinline, const, unused, cold))
#endif
#define MLG_UNROLL _Pragma("GCC unroll 16")
#define MLG_ROLLED _Pragma("GCC unroll 1")
#ifndef MLG_VECTOR
#define MLG_VECTOR _Pragma("omp simd")
#endif
#define MLG_ALIGNED __attribute__((aligned(64)))
#define MLG_INF __builtin_inff()
#define MLG_NAN __builtin_nanf("")
#define MLG_LIBM1(name) __attribute__((const)) double name(double); __attribute__((const)) float name##f(float);
#define MLG_LIBM2(name) double name(double, double); float name##f(float, float);
MLG_LIBM1(fabs) MLG_LIBM1(floor) MLG_LIBM1(ceil) MLG_LIBM1(rint) MLG_LIBM1(sqrt)
MLG_LIBM2(fmod) MLG_LIBM2(copysign)
