/* Writes one `part` of what two neighbouring sorted runs give when they are merged. */
const i64 row = mlg_task / parts, from = mlg_task % parts * part, start = from / (2 * run) * (2 * run);
const i64 a_size = mlg_least(run, length - start), b_size = mlg_least(run, length - start - a_size);
const $WORD *a = runs + row * length + start, *b = a + a_size;
const i64 from_a = mlg_merge_path_$WORD(a, a_size, b, b_size, from - start);
mlg_merge_$WORD(
    a + from_a, b, b + (from - start - from_a), b + b_size, words + row * length + from, mlg_least(part, length - from));
