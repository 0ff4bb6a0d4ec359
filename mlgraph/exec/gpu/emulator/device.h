// CUDA's device language in plain C++. Like NVRTC it includes no header, which also keeps it quick to compile.
static mlg_machine *mlg_gpu;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define threadIdx (static_cast<const mlg_triple &>(mlg_gpu->thread))
#define blockIdx (static_cast<const mlg_triple &>(mlg_gpu->block))
#define blockDim (static_cast<const mlg_triple &>(mlg_gpu->block_size))
#define gridDim (static_cast<const mlg_triple &>(mlg_gpu->grid_size))
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define __trap __builtin_trap
#define assert(condition) ((condition) ? (void)0 : __builtin_trap())
#define NULL __null
static const int warpSize = 32;
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
extern "C" int printf(const char *, ...);

// The shared variables that the running block has declared.
static struct { unsigned long long block; int count; struct { char *start; size_t size; } at[64]; } mlg_shared;
static inline void mlg_declare_shared(void *start, size_t size) {
    if (mlg_shared.block != mlg_gpu->blocks_begun) mlg_shared.block = mlg_gpu->blocks_begun, mlg_shared.count = 0;
    if (mlg_shared.count < 64) mlg_shared.at[mlg_shared.count++] = {(char *)start, size};
    mlg_gpu->shared_bytes += size;
    memset(start, 0xFF, size);
}

// Follows the declaration of a shared variable. The first thread of a block to arrive fills it with NaN.
#define MLG_POISON(name)                                       \
    {                                                          \
        static unsigned long long mlg_seen;                    \
        if (mlg_seen != mlg_gpu->blocks_begun) {               \
            mlg_seen = mlg_gpu->blocks_begun;                  \
            mlg_declare_shared((void *)&name, sizeof name);    \
        }                                                      \
    }

template <class To, class From> static inline To mlg_bits(From x) {
    To result{};
    memcpy(&result, &x, sizeof x < sizeof result ? sizeof x : sizeof result);
    return result;
}

// ---- Waiting for other threads ----

#define __syncthreads_count(vote) mlg_gpu->barrier(__COUNTER__, __LINE__, (vote) != 0)
#define __syncthreads() ((void)__syncthreads_count(0))
#define __syncthreads_or(vote) (__syncthreads_count(vote) != 0)
#define __syncthreads_and(vote) (__syncthreads_count(!(vote)) == 0)
static inline void __threadfence() {}
static inline void __threadfence_block() {}

static inline int mlg_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// A source outside the lane's own group of `width` gives its own value, and an absent one gives poison.
template <class T> static inline T mlg_shuffle(unsigned mask, T x, int source, int width, int line) {
    unsigned present;
    const unsigned long long *values = mlg_gpu->exchange(mask, mlg_bits<unsigned long long>(x), &present, line);
    if (source < 0 || source / width != mlg_lane() / width) return x;
    return mlg_bits<T>(present >> source & 1 ? values[source] : ~0ULL);
}
#define MLG_SHUFFLE(name, source)                                                                             \
    template <class T>                                                                                        \
    static inline auto name(unsigned mask, T x, int n, int width = 32, int line = __builtin_LINE()) {         \
        return mlg_shuffle(mask, +x, source, width, line);                                                    \
    }
MLG_SHUFFLE(__shfl_sync, mlg_lane() / width * width + (n & (width - 1)))
MLG_SHUFFLE(__shfl_up_sync, mlg_lane() - n)
MLG_SHUFFLE(__shfl_down_sync, mlg_lane() + n)
MLG_SHUFFLE(__shfl_xor_sync, mlg_lane() ^ n)

static inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
    unsigned present, ballot = 0;
    const unsigned long long *votes = mlg_gpu->exchange(mask, vote != 0, &present, line);
    for (int lane = 0; lane < 32; lane++) ballot |= (unsigned)votes[lane] << lane & present & 1u << lane;
    return ballot;
}
static inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) { return __ballot_sync(mask, vote, line) != 0; }
static inline int __all_sync(unsigned mask, int vote, int line = __builtin_LINE()) { return __ballot_sync(mask, !vote, line) == 0; }
static inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { __ballot_sync(mask, 0, line); }

// ---- Atomics: for the types that CUDA has them for. Only one thread runs at a time. ----

#define MLG_ATOMIC(name, T, next) static inline T name(T *place, T x) { T old = *place; *place = next; return old; }
#define MLG_INTEGER_ATOMICS(T)                                                          \
    MLG_ATOMIC(atomicAdd, T, (T)((unsigned long long)old + x)) MLG_ATOMIC(atomicExch, T, x) \
    MLG_ATOMIC(atomicAnd, T, old & x) MLG_ATOMIC(atomicOr, T, old | x) MLG_ATOMIC(atomicXor, T, old ^ x) \
    MLG_EXTREME_ATOMICS(T)                                                              \
    static inline T atomicCAS(T *place, T expected, T x) { return *place == expected ? atomicExch(place, x) : *place; }
#define MLG_EXTREME_ATOMICS(T) MLG_ATOMIC(atomicMin, T, x < old ? x : old) MLG_ATOMIC(atomicMax, T, x > old ? x : old)
MLG_INTEGER_ATOMICS(int) MLG_INTEGER_ATOMICS(unsigned) MLG_INTEGER_ATOMICS(unsigned long long)
MLG_EXTREME_ATOMICS(long long)
MLG_ATOMIC(atomicSub, int, (int)((unsigned)old - x)) MLG_ATOMIC(atomicSub, unsigned, old - x)
MLG_ATOMIC(atomicInc, unsigned, old >= x ? 0 : old + 1) MLG_ATOMIC(atomicDec, unsigned, !old || old > x ? x : old - 1)
MLG_ATOMIC(atomicAdd, float, old + x) MLG_ATOMIC(atomicAdd, double, old + x) MLG_ATOMIC(atomicExch, float, x)

// ---- Arithmetic ----

#define MLG_MATH1(name)                                         \
    extern "C" double name(double);                             \
    extern "C" float name##f(float);                            \
    static inline float name(float x) { return name##f(x); }    \
    template <class T> static inline double name(T x) { return name((double)x); }
#define MLG_MATH2(name)                                                   \
    extern "C" double name(double, double);                               \
    extern "C" float name##f(float, float);                               \
    static inline float name(float x, float y) { return name##f(x, y); }  \
    template <class T, class U> static inline double name(T x, U y) { return name((double)x, (double)y); }
MLG_MATH1(fabs) MLG_MATH1(floor) MLG_MATH1(ceil) MLG_MATH1(rint) MLG_MATH1(round) MLG_MATH1(trunc)
MLG_MATH1(nearbyint) MLG_MATH1(sqrt) MLG_MATH1(cbrt) MLG_MATH1(exp) MLG_MATH1(exp2) MLG_MATH1(expm1)
MLG_MATH1(log) MLG_MATH1(log2) MLG_MATH1(log10) MLG_MATH1(log1p) MLG_MATH1(sin) MLG_MATH1(cos) MLG_MATH1(tan)
MLG_MATH1(asin) MLG_MATH1(acos) MLG_MATH1(atan) MLG_MATH1(sinh) MLG_MATH1(cosh) MLG_MATH1(tanh)
MLG_MATH1(asinh) MLG_MATH1(acosh) MLG_MATH1(atanh) MLG_MATH1(erf) MLG_MATH1(erfc) MLG_MATH1(lgamma) MLG_MATH1(tgamma)
MLG_MATH2(fmod) MLG_MATH2(remainder) MLG_MATH2(copysign) MLG_MATH2(pow) MLG_MATH2(atan2) MLG_MATH2(hypot)
MLG_MATH2(fmin) MLG_MATH2(fmax) MLG_MATH2(fdim) MLG_MATH2(nextafter)
extern "C" double fma(double, double, double), ldexp(double, int), frexp(double, int *);
extern "C" float fmaf(float, float, float), ldexpf(float, int), frexpf(float, int *);
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __int_as_float mlg_bits<float, int>
#define __uint_as_float mlg_bits<float, unsigned>
#define __float_as_int mlg_bits<int, float>
#define __float_as_uint mlg_bits<unsigned, float>
#define __longlong_as_double mlg_bits<double, long long>
#define __double_as_longlong mlg_bits<long long, double>
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float __fdividef(float x, float y) { return x / y; }
static inline float __fadd_rn(float x, float y) { return x + y; }
static inline float __fmul_rn(float x, float y) { return x * y; }
static inline float __frcp_rn(float x) { return 1 / x; }
static inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
static inline void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
static inline long long llabs(long long x) { return x < 0 ? -x : x; }
template <class T> static inline T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class T, class U> static inline auto min(T x, U y) -> decltype(x + y) { return y < x || x != x ? y : x; }
template <class T, class U> static inline auto max(T x, U y) -> decltype(x + y) { return y > x || x != x ? y : x; }
template <class T> static inline T __ldg(const T *place) { return *place; }

#define MLG_VECTORS(name, T)                                                         \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                               \
    struct name##3 { T x, y, z; };                                                   \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };    \
    static inline name##2 make_##name##2(T x, T y) { return {x, y}; }                \
    static inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }        \
    static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
MLG_VECTORS(float, float) MLG_VECTORS(double, double) MLG_VECTORS(int, int) MLG_VECTORS(uint, unsigned)
MLG_VECTORS(uchar, unsigned char) MLG_VECTORS(longlong, long long)
