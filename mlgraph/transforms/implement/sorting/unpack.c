/* Makes one `part` of the result from a long row's sorted words. Words that tie go to the task that has the first. */
const i64 row = mlg_task / parts;
const $WORD *sorted = words + row * length;
i64 ends[2];
for (int n = 0; n < 2; n++) {
    ends[n] = mlg_least((mlg_task % parts + n) * part, length);
    if (ends[n] && has_ties) ends[n] = mlg_count_up_to_$WORD(sorted, length, sorted[ends[n] - 1] | ((1LL << bits) - 1));
}
const i64 at = row * length + ends[0];
$WORD *room = bits && has_ties ? spare + at : spare;
$NAME_unpack(keys + row * length, words + at, ends[1] - ends[0], out + at, room, bits, $RANGE, 1);
