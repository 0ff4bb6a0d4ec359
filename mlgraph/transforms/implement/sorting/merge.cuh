// A block writes one tile of what two neighbouring sorted runs give when they are merged. It brings the codes that
// belong there into shared memory, where each finds its place by a search among those of the other run.
__shared__ $CODE tile_codes[$TILE];
__shared__ i64 cuts[2];
for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 row = tile * $TILE / pitch, from = tile * $TILE % pitch, start = from / (2 * run) * (2 * run);
    const i64 a_size = mlg_least(run, length - start), b_size = mlg_least(run, length - start - a_size);
    const int size = mlg_least($TILE, length - from);
    const i64 a = row * length + start, b = a + a_size;
    if (threadIdx.x < 2)
        cuts[threadIdx.x] = mlg_merge_path_$CODE(runs + a, a_size, runs + b, b_size, from - start + threadIdx.x * size);
    __syncthreads();
    const int from_a = cuts[1] - cuts[0];
    const i64 a_first = a + cuts[0], b_first = b + (from - start - cuts[0]) - from_a;
    for (int slot = threadIdx.x; slot < size; slot += blockDim.x)
        tile_codes[slot] = runs[(slot < from_a ? a_first : b_first) + slot];
    __syncthreads();
    for (int slot = threadIdx.x; slot < size; slot += blockDim.x) {
        const bool is_a = slot < from_a;
        const $CODE code = tile_codes[slot];
        int low = is_a ? from_a : 0, high = is_a ? size : from_a;
        while (low < high) {
            int middle = (low + high) / 2;
            if (is_a ? tile_codes[middle] < code : tile_codes[middle] <= code) low = middle + 1; else high = middle;
        }
        const i64 place = row * length + from + (slot + low - from_a);
        order[place] = positions[(is_a ? a_first : b_first) + slot];
        if (!is_last) codes[place] = code;
    }
}
