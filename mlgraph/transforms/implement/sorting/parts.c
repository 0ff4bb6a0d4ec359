/* Sorts one `part` of a long row, into words. */
const i64 row = mlg_task / parts, from = mlg_task % parts * part, to = mlg_least(from + part, length);
$WORD *result = words + row * length, *other = spare + row * length;
int merges = 0;
for (i64 run = block; run < to - from; run *= 2) merges++;
$WORD *start = merges % 2 ? other : result, *second = merges % 2 ? result : other;
$NAME_pack(keys + row * length, from, to, start, bits, $RANGE);
mlg_sort_$WORD(start + from, second + from, to - from);
