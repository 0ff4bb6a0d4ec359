// The PTX instructions of the tensor cores, each as the manual of the PTX ISA (9.0) defines it, and under its names.
// Nothing here is shared with the compiler, whose schedules it is there to check.

// An address in shared memory is 32 bits. Here it is the distance from a static variable.
static inline size_t __cvta_generic_to_shared(const void *pointer) { return (const char *)pointer - (char *)&mlg_shared; }

namespace ptx {

struct Site { int number, line; };  // of an `asm` statement

// The constraints of operands. A value of another kind does not compile.
static inline unsigned r(unsigned x) { return x; }
static inline unsigned r(int x) { return x; }
template <class T> void r(T) = delete;
static inline float f(float x) { return x; }
template <class T> void f(T) = delete;
static inline const void *l(const void *pointer) { return pointer; }

// Registers to write. One of type .b32 may be declared as an integer or as a float.
struct Float {
    float *place;
    Float(float &variable) : place(&variable) {}
};
struct Bits {
    void *place;
    Bits(unsigned &variable) : place(&variable) {}
    Bits(float &variable) : place(&variable) {}
};
template <class T, int N> struct Vector { T at[N]; };

static inline void require(bool holds, const char *otherwise, Site site) {
    if (!holds) mlg_gpu->refuse(otherwise, site.line);
}

static inline int thread_number() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

static char *shared_vector(unsigned address, Site site) {
    char *start = (char *)&mlg_shared + (int)address;
    require((size_t)start % 16 == 0, "gives an address in shared memory that is not a multiple of 16", site);
    for (int n = 0; n < mlg_shared.count; n++)
        if (start >= mlg_shared.at[n].start && start + 16 <= mlg_shared.at[n].start + mlg_shared.at[n].size) return start;
    require(false, "gives an address outside its shared memory", site);
    return start;
}

// `.sync.aligned`: all 32 threads of a warp must reach the same statement. The first to go on does the work of all.
template <class Operands> static void with_warp(Site site, const Operands &own, void work(const Operands *const *, Site)) {
    static const Operands *lanes[32];
    lanes[mlg_lane()] = &own;
    unsigned present;
    unsigned long long token = 0x5173ULL << 48 | site.number;
    const unsigned long long *tokens = mlg_gpu->exchange(~0u, token, &present, site.line);
    if (own.is_served) return;
    bool is_whole = present == ~0u;
    for (int lane = 0; lane < 32; lane++) is_whole &= tokens[lane] == token;
    require(is_whole, "runs an instruction of the tensor cores without the whole of its warp", site);
    work(lanes, site);
    for (int lane = 0; lane < 32; lane++) lanes[lane]->is_served = true;
}

// ---- Formats ----

struct bf16 {
    static float widened(unsigned bits) { return __uint_as_float(bits << 16); }
    static unsigned nearest(float x) {
        unsigned bits = __float_as_uint(x);
        return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
};

struct f16 {
    static float widened(unsigned bits) {
        unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = exponent == 0 ? fraction * 0x1p-24f
                                   : __uint_as_float((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
        return bits & 0x8000 ? -size : size;
    }
    static unsigned nearest(float x) {
        unsigned sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(x) & 0x7FFFFFFF;
        if (x != x) return 0x7FFF;
        if (fabsf(x) >= 65520) return sign | 0x7C00;
        if (fabsf(x) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);
        return sign | (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    }
};

// cvt: of two sources, the first goes to the upper half.
template <class Format> static inline void cvt_rn_x2(Site, unsigned &d, float a, float b) {
    d = Format::nearest(a) << 16 | Format::nearest(b);
}

// `.rna` rounds to the nearest, and ties away from zero.
static inline void cvt_rna_tf32(Site, unsigned &d, float a) {
    d = (a != a ? 0x7FFFFFFF : __float_as_uint(a) + 0x1000) & ~0x1FFFu;
}

// ---- Arithmetic ----

// `.ftz` makes a subnormal result 0. The manual allows an error of two last bits, and here there is none.
static inline void ex2_approx_ftz(Site, float &d, float a) { d = a < -126 ? 0 : exp2f(a); }

static inline void max_nan(Site, float &d, float a, float b) { d = a != a || a > b ? a : b; }

// ---- mma ----

struct Mma {
    Vector<Float, 4> d;
    Vector<unsigned, 4> a;
    Vector<unsigned, 2> b;
    Vector<float, 4> c;
    mutable bool is_served;
};

// The manual leaves the order and the rounding of the additions open. The accumulators lie alike in both shapes.
template <int K> static void accumulate(const Mma *const *lanes, float (&A)[16][K], float (&B)[K][8]) {
    for (int laneid = 0; laneid < 32; laneid++) {
        int groupID = laneid >> 2, threadID_in_group = laneid % 4;
        for (int i = 0; i < 4; i++) {
            int row = i < 2 ? groupID : groupID + 8, col = threadID_in_group * 2 + (i & 1);
            double sum = lanes[laneid]->c.at[i];
            for (int k = 0; k < K; k++) sum += (double)A[row][k] * B[k][col];
            *lanes[laneid]->d.at[i].place = sum;
        }
    }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type". Elements are counted from the low half up.
template <class Format> static void multiply_halves(const Mma *const *lanes, Site) {
    float A[16][16], B[16][8];
    for (int laneid = 0; laneid < 32; laneid++) {
        int groupID = laneid >> 2, threadID_in_group = laneid % 4;
        for (int i = 0; i < 8; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? groupID : groupID + 8;
            int col = threadID_in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0);
            A[row][col] = Format::widened(lanes[laneid]->a.at[i / 2] >> i % 2 * 16 & 0xFFFF);
        }
        for (int i = 0; i < 4; i++) {
            int row = threadID_in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0), col = groupID;
            B[row][col] = Format::widened(lanes[laneid]->b.at[i / 2] >> i % 2 * 16 & 0xFFFF);
        }
    }
    accumulate(lanes, A, B);
}

// "Matrix Fragments for mma.m16n8k8". What lies below the ten bits of a tf32's fraction is not read.
static void multiply_tf32(const Mma *const *lanes, Site) {
    float A[16][8], B[8][8];
    for (int laneid = 0; laneid < 32; laneid++) {
        int groupID = laneid >> 2, threadID_in_group = laneid % 4;
        for (int i = 0; i < 4; i++) {
            int row = i == 0 || i == 2 ? groupID : groupID + 8, col = i < 2 ? threadID_in_group : threadID_in_group + 4;
            A[row][col] = __uint_as_float(lanes[laneid]->a.at[i] & ~0x1FFFu);
        }
        for (int i = 0; i < 2; i++) {
            int row = i == 0 ? threadID_in_group : threadID_in_group + 4, col = groupID;
            B[row][col] = __uint_as_float(lanes[laneid]->b.at[i] & ~0x1FFFu);
        }
    }
    accumulate(lanes, A, B);
}

#define MLG_MMA_OPERANDS Site site, Vector<Float, 4> d, Vector<unsigned, 4> a, Vector<unsigned, 2> b, Vector<float, 4> c
template <class Format> static __noinline__ void mma_m16n8k16(MLG_MMA_OPERANDS) {
    with_warp(site, Mma{d, a, b, c}, multiply_halves<Format>);
}
static __noinline__ void mma_m16n8k8_tf32(MLG_MMA_OPERANDS) { with_warp(site, Mma{d, a, b, c}, multiply_tf32); }

// ---- ldmatrix ----

template <int NUM> struct Ldmatrix {
    Vector<Bits, NUM> r;
    unsigned p;
    mutable bool is_served;
};

// Threads 0 to 7 give the rows of the first matrix, 8 to 15 those of the second, and so on. Four threads in a row
// receive a row, two elements each. With `.trans` they receive a column.
template <int NUM, bool TRANS> static void load_matrices(const Ldmatrix<NUM> *const *lanes, Site site) {
    for (int matrix = 0; matrix < NUM; matrix++) {
        unsigned short M[8][8];
        for (int row = 0; row < 8; row++) memcpy(M[row], shared_vector(lanes[8 * matrix + row]->p, site), 16);
        for (int laneid = 0; laneid < 32; laneid++) {
            int line = laneid / 4, first = laneid % 4 * 2;
            unsigned low = TRANS ? M[first][line] : M[line][first], high = TRANS ? M[first + 1][line] : M[line][first + 1];
            unsigned word = high << 16 | low;
            memcpy(lanes[laneid]->r.at[matrix].place, &word, 4);
        }
    }
}

template <int NUM, bool TRANS> static __noinline__ void ldmatrix(Site site, Vector<Bits, NUM> r, unsigned p) {
    with_warp(site, Ldmatrix<NUM>{r, p}, load_matrices<NUM, TRANS>);
}

// ---- cp.async ----
// A copy may land at any time before its wait. So its target turns to NaN at once, and gets its value only then.

enum { MOST_COPIES = 128 };
struct Copies {
    unsigned long long block;
    int groups, count;
    struct { char *dst; const void *src; unsigned src_size; int group; } at[MOST_COPIES];
};

static Copies &own_copies() {
    static Copies of_threads[1024];
    Copies &own = of_threads[thread_number()];
    if (own.block != mlg_gpu->blocks_begun) own.block = mlg_gpu->blocks_begun, own.groups = own.count = 0;
    return own;
}

static __noinline__ void cp_async_cg(Site site, unsigned dst, const void *src, int cp_size, unsigned src_size = 16) {
    Copies &own = own_copies();
    require(cp_size == 16 && src_size <= 16, "gives cp.async.cg a size other than 16, or a larger source", site);
    require((size_t)src % 16 == 0, "gives cp.async a source that is not a multiple of 16", site);
    require(own.count < MOST_COPIES, "has more copies under way than the emulator keeps", site);
    own.at[own.count] = {shared_vector(dst, site), src, src_size, own.groups};
    memset(own.at[own.count++].dst, 0xFF, 16);
}

static inline void cp_async_commit_group(Site) { own_copies().groups++; }

// The latest N groups stay pending, and so does a copy that is in no group yet.
static __noinline__ void cp_async_wait_group(Site, int N) {
    Copies &own = own_copies();
    int pending = 0;
    for (int n = 0; n < own.count; n++) {
        auto copy = own.at[n];
        if (copy.group >= own.groups - N) own.at[pending++] = copy;
        else memset(copy.dst, 0, 16), memcpy(copy.dst, copy.src, copy.src_size);
    }
    own.count = pending;
}

}  // namespace ptx
