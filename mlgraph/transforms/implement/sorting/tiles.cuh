// Sorts a tile of codes and their positions in shared memory, by a bitonic network. A tile holds a part of a long
// row, or several short rows, each filled up to `pitch` with codes that sort last.
__shared__ $CODE tile_codes[$TILE];
__shared__ unsigned short slots[$TILE];
for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    for (int slot = threadIdx.x; slot < $TILE; slot += blockDim.x) {
        i64 row = (tile * $TILE + slot) / pitch, i = (tile * $TILE + slot) % pitch;
        tile_codes[slot] = row < rows && i < length ? mlg_code_$KEY(keys[row * length + i]) : ~0ULL >> (65 - 8 * sizeof($CODE));
        slots[slot] = slot;
    }
    for (int run = 1; run < pitch && run < $TILE; run *= 2)
        for (int gap = run; gap; gap /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < $TILE / 2; pair += blockDim.x) {
                int low = 2 * pair - (pair & (gap - 1)), high = low ^ (gap == run ? 2 * run - 1 : gap);
                $CODE first = tile_codes[low], second = tile_codes[high];
                unsigned short first_slot = slots[low], second_slot = slots[high];
                if (second < first || (second == first && second_slot < first_slot)) {
                    tile_codes[low] = second, tile_codes[high] = first;
                    slots[low] = second_slot, slots[high] = first_slot;
                }
            }
        }
    __syncthreads();
    for (int slot = threadIdx.x; slot < $TILE; slot += blockDim.x) {
        i64 row = (tile * $TILE + slot) / pitch, i = (tile * $TILE + slot) % pitch;
        if (row >= rows || i >= length) continue;
        order[row * length + i] = i - slot + slots[slot];
        if (!is_last) codes[row * length + i] = tile_codes[slot];
    }
}
