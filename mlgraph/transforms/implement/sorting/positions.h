/* For `argsort` of $KEY, a word is a key's code with its position in the lowest `bits`. So no two are equal, which
   makes the sort stable. A code of 64 bits must give up those bits, and words that then tie are sorted again.
   Integers seldom use their highest bits, so they are first stretched over the `range` of their row. */
MLG_INLINE int $NAME_stretch(const $KEY *range) {
    return range ? __builtin_clzll(((u64)range[1] - (u64)range[0]) | 1) : 0;
}

MLG_INLINE $WORD $NAME_code($KEY key, int bits, const $KEY *range) {
    if (sizeof key < 8) return (u64)mlg_code_$KEY(key) << bits;
    return range ? ((u64)key - (u64)range[0]) << $NAME_stretch(range) ^ 1ULL << 63 : mlg_code_$KEY(key);
}

MLG_INLINE void $NAME_pack(const $KEY *keys, i64 from, i64 to, $WORD *words, int bits, const $KEY *range) {
    MLG_VECTOR for (i64 i = from; i < to; i++) words[i] = ($NAME_code(keys[i], bits, range) & -(1LL << bits)) | i;
}

MLG_INLINE int $NAME_is_lossy(const $KEY *keys, i64 size) { return sizeof *keys == 8; }

#if $KEY_BYTES == 8
/* Sorts each run of positions whose words tie, by the bits that the words lack. */
static __attribute__((noinline, unused)) void $NAME_break_ties(
    const $KEY *keys, const i64 *words, i64 size, i64 *order, i64 *spare, int bits, const $KEY *range
) {
    const i64 mask = (1LL << bits) - 1;
    for (i64 start = 0, end; start < size; start = end) {
        for (end = start + 1; end < size && (words[end] | mask) == (words[start] | mask);) end++;
        if (end == start + 1) continue;
        int is_sorted = 1;
        for (i64 i = start; i < end; i++) {
            spare[i] = ($NAME_code(keys[order[i]], bits, range) & mask) << bits | order[i];
            is_sorted &= i == start || spare[i - 1] < spare[i];
        }
        if (is_sorted) continue;
        const i64 *sorted = mlg_sort_i64(spare + start, order + start, end - start);
        for (i64 i = start; i < end; i++) order[i] = sorted[i - start] & mask;
    }
}
#endif

MLG_INLINE void $NAME_unpack(
    const $KEY *keys, const $WORD *words, i64 size, i64 *out, $WORD *spare, int bits, const $KEY *range, int is_lossy
) {
    MLG_VECTOR for (i64 i = 0; i < size; i++) out[i] = words[i] & ((1LL << bits) - 1);
#if $KEY_BYTES == 8
    if ($NAME_stretch(range) < bits) $NAME_break_ties(keys, words, size, out, spare, bits, range);
#endif
}
