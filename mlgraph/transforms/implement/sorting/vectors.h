/* A merge sort of $WORD words, in vectors of $LANES. It works on blocks of four vectors, which bitonic networks
   sort and merge without a branch. A block that lacks words is filled up with the largest. */
#define WORD $WORD
#define VECTOR mlg_vector_$WORD
#define LANES $LANES
#define BLOCK (4 * LANES)
#define LARGEST (WORD)(~0ULL >> (65 - 8 * sizeof(WORD)))
#define EACH_LANE(f, n) $EACH_LANE
typedef WORD VECTOR __attribute__((vector_size(LANES * sizeof(WORD)), aligned(sizeof(WORD)), may_alias));

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)") /* or it unrolls before it inlines, and leaves a loop */
#define SHUFFLE(x, y, f, n) __builtin_shufflevector(x, y, EACH_LANE(f, n))
#else
#define UNROLL MLG_UNROLL
#define SHUFFLE(x, y, f, n) __builtin_shuffle(x, y, (VECTOR){EACH_LANE(f, n)})
#endif
#define PARTNER(lane, mask) ((lane ^ (mask)) % LANES)
#define UPPER_FROM_SECOND(lane, mask) (lane + LANES * ((lane ^ (mask)) < lane))
#define ZIP (LANES * $BYTES == 32 ? LANES / 2 : LANES)
#define ZIPPED(lane, half) (lane / ZIP * ZIP + lane % ZIP / 2 + half * ZIP / 2 + lane % 2 * LANES)
#define CROSSED(lane, half) (lane % ZIP + half * LANES / 2 + lane / ZIP * LANES)

/* Leaves the lesser of each two lanes in x. Compilers do not always see min and max in the portable form. */
MLG_INLINE void mlg_order_$WORD(VECTOR *x, VECTOR *y) {
    VECTOR a = *x, b = *y;
#if !defined __clang__ && defined __AVX512F__ && LANES * $BYTES == 64 && $BYTES == 4
    typedef int native __attribute__((vector_size(64)));
    *x = __builtin_ia32_pminsd512_mask((native)a, (native)b, (native)a, -1);
    *y = __builtin_ia32_pmaxsd512_mask((native)a, (native)b, (native)a, -1);
#elif !defined __clang__ && defined __AVX512F__ && LANES * $BYTES == 64
    typedef long long native __attribute__((vector_size(64)));
    *x = __builtin_ia32_pminsq512_mask((native)a, (native)b, (native)a, -1);
    *y = __builtin_ia32_pmaxsq512_mask((native)a, (native)b, (native)a, -1);
#elif !defined __clang__ && defined __AVX2__ && LANES == 8 && $BYTES == 4
    *x = __builtin_ia32_pminsd256(a, b), *y = __builtin_ia32_pmaxsd256(a, b);
#elif defined __clang__ && __clang_major__ >= 14
    *x = __builtin_elementwise_min(a, b), *y = __builtin_elementwise_max(a, b);
#else
    VECTOR swaps = (VECTOR)(b < a);
    *x = (b & swaps) | (a & ~swaps), *y = (a & swaps) | (b & ~swaps);
#endif
}

/* Sorts a bitonic sequence of two vectors. Each zip brings the next round's partners into the same lane.
   AVX2 zips each half of a vector apart, so there the halves are first crossed over, and afterwards back. */
MLG_INLINE void mlg_sort_bitonic_$WORD(VECTOR *v) {
    if (ZIP < LANES) mlg_order_$WORD(v, v + 1);
    VECTOR x = ZIP < LANES ? SHUFFLE(v[0], v[1], CROSSED, 0) : v[0];
    VECTOR y = ZIP < LANES ? SHUFFLE(v[0], v[1], CROSSED, 1) : v[1];
    UNROLL for (int round = 0; round <= __builtin_ctz(ZIP); round++) {
        mlg_order_$WORD(&x, &y);
        VECTOR low = SHUFFLE(x, y, ZIPPED, 0);
        y = SHUFFLE(x, y, ZIPPED, 1), x = low;
    }
    v[0] = ZIP < LANES ? SHUFFLE(x, y, CROSSED, 0) : x;
    v[1] = ZIP < LANES ? SHUFFLE(x, y, CROSSED, 1) : y;
}

/* Merges the two sorted halves of 2, 4 or 8 vectors. */
MLG_INLINE void mlg_merge_halves_$WORD(VECTOR *v, const int count) {
    VECTOR mirrored[4];
    UNROLL for (int n = 0; n < count / 2; n++) mirrored[n] = SHUFFLE(v[count - 1 - n], v[0], PARTNER, LANES - 1);
    UNROLL for (int n = 0; n < count / 2; n++) v[count / 2 + n] = mirrored[n];
    if (count == 8) UNROLL for (int n = 0; n < 4; n++) mlg_order_$WORD(v + n, v + n + 4);
    if (count >= 4) UNROLL for (int n = 0; n < count; n++) if (!(n & 2)) mlg_order_$WORD(v + n, v + n + 2);
    UNROLL for (int n = 0; n < count; n += 2) mlg_sort_bitonic_$WORD(v + n);
}

/* Sorts each `run` of words, a power of two that is no longer than a block. Both sizes are whole blocks. */
static __attribute__((noinline, unused)) void mlg_sort_blocks_$WORD(WORD *words, i64 size, i64 run) {
    VECTOR *first = (VECTOR *)words, *end = (VECTOR *)(words + size);
#define ROUND(mask)                                    \
    y = SHUFFLE(x, x, PARTNER, mask);                  \
    mlg_order_$WORD(&x, &y);                           \
    x = SHUFFLE(x, y, UPPER_FROM_SECOND, (mask) % LANES);
    for (VECTOR *at = first; at < end; at++) {
        VECTOR x = *at, y;
        ROUND(1)
        if (LANES >= 4 && run >= 4) { ROUND(3) ROUND(1) }
        if (LANES >= 8 && run >= 8) { ROUND(7) ROUND(2) ROUND(1) }
        *at = x;
    }
    if (LANES >= 16 && run >= 16)
        for (VECTOR *at = first; at < end; at++) {
            VECTOR x = *at, y;
            ROUND(15) ROUND(4) ROUND(2) ROUND(1)
            *at = x;
        }
    if (run >= 2 * LANES)
        for (VECTOR *at = first; at < end; at += 2) mlg_merge_halves_$WORD(at, 2);
    if (run >= 4 * LANES)
        for (VECTOR *at = first; at < end; at += 4) mlg_merge_halves_$WORD(at, 4);
}

MLG_INLINE WORD *mlg_filled_up_$WORD(WORD *block, const WORD *words, i64 size) {
    UNROLL for (int n = 0; n < 4; n++) ((VECTOR *)block)[n] = (VECTOR){0} + LARGEST;
    if (size > 0) __builtin_memcpy(block, words, size * sizeof(WORD));
    return block;
}

/* Writes the first `size` words of two sorted runs, merged. One block holds the largest words seen so far. It meets
   the block that starts lowest among those to come, and the lesser half of the two is done. */
static __attribute__((noinline, unused)) void mlg_merge_$WORD(
    const WORD *a, const WORD *a_end, const WORD *b, const WORD *b_end, WORD *out, i64 size
) {
    WORD last[BLOCK] MLG_ALIGNED;
    VECTOR v[8];
    const WORD *next = a_end - a >= BLOCK ? a : mlg_filled_up_$WORD(last, a, a_end - a);
    UNROLL for (int n = 0; n < 4; n++) v[4 + n] = ((const VECTOR *)next)[n];
    a += mlg_least(a_end - a, BLOCK);
    for (; size > 0; size -= BLOCK, out += BLOCK) {
        if (__builtin_expect(a_end - a >= BLOCK && b_end - b >= BLOCK, 1)) {
            i64 from_a = -(i64)(*a <= *b);
            next = (const WORD *)(((__INTPTR_TYPE__)a & from_a) | ((__INTPTR_TYPE__)b & ~from_a));
            a += BLOCK & from_a, b += BLOCK & ~from_a;
        } else {
            int from_a = b == b_end || (a < a_end && *a <= *b);
            i64 taken = mlg_least(from_a ? a_end - a : b_end - b, BLOCK);
            next = from_a ? a : b;
            if (from_a) a += taken; else b += taken;
            if (!taken && size == BLOCK) {
                UNROLL for (int n = 0; n < 4; n++) ((VECTOR *)out)[n] = v[4 + n];
                return;
            }
            if (taken < BLOCK) next = mlg_filled_up_$WORD(last, next, taken);
        }
        UNROLL for (int n = 0; n < 4; n++) v[n] = v[4 + n], v[4 + n] = ((const VECTOR *)next)[n];
        mlg_merge_halves_$WORD(v, 8);
        UNROLL for (int n = 0; n < 4; n++) ((VECTOR *)(size < BLOCK ? last : out))[n] = v[n];
    }
    if (size) __builtin_memcpy(out - BLOCK, last, (size + BLOCK) * sizeof(WORD));
}

/* Sorts words, going to and fro between two arrays, and gives the one in which they end. */
static __attribute__((noinline, unused)) WORD *mlg_sort_$WORD(WORD *words, WORD *spare, i64 size) {
    i64 whole = size / BLOCK * BLOCK;
    mlg_sort_blocks_$WORD(words, whole, BLOCK);
    if (whole < size) {
        WORD last[BLOCK] MLG_ALIGNED;
        mlg_sort_blocks_$WORD(mlg_filled_up_$WORD(last, words + whole, size - whole), BLOCK, 2 * size - 1);
        __builtin_memcpy(words + whole, last, (size - whole) * sizeof(WORD));
    }
    for (i64 run = BLOCK; run < size; run *= 2) {
        for (i64 at = 0; at < size; at += 2 * run) {
            i64 middle = mlg_least(at + run, size), end = mlg_least(middle + run, size);
            if (middle == end || words[middle - 1] <= words[middle])
                __builtin_memcpy(spare + at, words + at, (end - at) * sizeof(WORD));
            else mlg_merge_$WORD(words + at, words + middle, words + middle, words + end, spare + at, end - at);
        }
        WORD *merged = spare;
        spare = words, words = merged;
    }
    return words;
}

/* The number of sorted words that are no more than `bound`. */
MLG_INLINE i64 mlg_count_up_to_$WORD(const WORD *words, i64 size, WORD bound) {
    i64 low = 0;
    while (low < size) {
        i64 middle = (low + size) / 2;
        if (words[middle] <= bound) low = middle + 1; else size = middle;
    }
    return low;
}

#undef WORD
#undef VECTOR
#undef LANES
#undef BLOCK
#undef LARGEST
#undef EACH_LANE
#undef UNROLL
#undef SHUFFLE
#undef PARTNER
#undef UPPER_FROM_SECOND
#undef ZIP
#undef ZIPPED
#undef CROSSED
#undef ROUND
