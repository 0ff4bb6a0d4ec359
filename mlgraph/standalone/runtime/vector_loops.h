/* The kernels mark their vector loops with `omp simd`, which takes a flag that no macro or pragma shows. Without it
   they are marked in each compiler's own words, and come out a little different. gcc then picks the loops itself, but
   not in a custom kernel, whose author has seen it compiled otherwise. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#endif
#if defined(MLG_OPENMP_SIMD) || defined(_OPENMP)
#define MLG_END_OF_VECTOR_LOOPS
#elif defined(__clang__)
#define MLG_VECTOR _Pragma("clang loop vectorize(assume_safety)")
#define MLG_END_OF_VECTOR_LOOPS
#else
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#pragma GCC push_options
#pragma GCC optimize("tree-loop-vectorize", "vect-cost-model=dynamic", "no-predictive-commoning")
#define MLG_VECTOR _Pragma("GCC ivdep")
#define MLG_END_OF_VECTOR_LOOPS _Pragma("GCC pop_options")
#endif
