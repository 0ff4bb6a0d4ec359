/* Sorts `share` whole rows. Their words lie `pitch` apart, so that rows shorter than a block can share one. */
$WORD words[$ROOM] MLG_ALIGNED, spare[$ROOM] MLG_ALIGNED;
const i64 first = mlg_task * share, count = mlg_least(share, rows - first);
const int is_lossy = $NAME_is_lossy(keys + first * length, count * length);
const i64 size = (count * pitch + block - 1) / block * block;
if (pitch > length || pitch < block) {
    MLG_VECTOR for (i64 i = 0; i < size; i++) words[i] = ~0ULL >> (65 - 8 * sizeof *words);
}
for (i64 n = 0, row = first; n < count; n++, row++)
    $NAME_pack(keys + row * length, 0, length, words + n * pitch, bits, $RANGE);
if (pitch <= block) mlg_sort_blocks_$WORD(words, size, pitch);
for (i64 n = 0, row = first; n < count; n++, row++) {
    $WORD *own = words + n * pitch, *sorted = pitch <= block ? own : mlg_sort_$WORD(own, spare, pitch);
    $NAME_unpack(keys + row * length, sorted, length, out + row * length, sorted == own ? spare : own, bits, $RANGE, is_lossy);
}
