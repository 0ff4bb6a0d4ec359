/* For `sort` of $KEY, a word is a key's code. `$NAME_pack` makes words, and `$NAME_unpack` results of sorted ones. */
MLG_INLINE void $NAME_pack(const $KEY *keys, i64 from, i64 to, $WORD *words, int bits, const $KEY *range) {
    MLG_VECTOR for (i64 i = from; i < to; i++) words[i] = mlg_code_$KEY(keys[i]);
}

/* Whether any of the keys would not come back from its code. */
MLG_INLINE int $NAME_is_lossy(const $KEY *keys, i64 size) {
    $WORD found = 0;
#if $IS_FLOAT
    _Pragma("omp simd reduction(|:found)") for (i64 i = 0; i < size; i++)
        found |= (keys[i] != keys[i]) | (mlg_bits_$KEY(keys[i]) == mlg_bits_$KEY(-0.0));
#endif
    return found != 0;
}

/* The keys that have one code, as they are, and in their order. */
static __attribute__((noinline, unused)) void $NAME_restore(
    const $KEY *keys, const $WORD *words, i64 size, $KEY *out, $WORD code
) {
    i64 at = mlg_count_up_to_$WORD(words, size, code - 1), end = mlg_count_up_to_$WORD(words, size, code);
    for (; at < end; keys++) out[at] = *keys, at += mlg_code_$KEY(*keys) == code;
}

MLG_INLINE void $NAME_unpack(
    const $KEY *keys, const $WORD *words, i64 size, $KEY *out, $WORD *spare, int bits, const $KEY *range, int is_lossy
) {
    MLG_VECTOR for (i64 i = 0; i < size; i++) out[i] = mlg_decode_$KEY(words[i]);
#if $IS_FLOAT
    if (is_lossy) $NAME_restore(keys, words, size, out, 0), $NAME_restore(keys, words, size, out, mlg_code_$KEY(MLG_NAN));
#endif
}
