// A stable merge sort of positions, with a block for each row of `keys`. NaN sorts last.
// In each round, a thread finds its element's place by a binary search of the neighbouring run.
for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const key *k = keys + row * length;
    i64 *from = order + row * length, *to = spare + row * length;
    for (i64 i = threadIdx.x; i < length; i += blockDim.x) from[i] = i;
    for (i64 run = 1; run < length; run *= 2) {
        __syncthreads();
        for (i64 i = threadIdx.x; i < length; i += blockDim.x) {
            i64 own = i & ~(run - 1), other = own ^ run, low = other;
            i64 high = other + run < length ? other + run : length;
            key mine = k[from[i]];
            while (low < high) {
                i64 middle = (low + high) / 2;
                key theirs = k[from[middle]];
                key left = other < own ? theirs : mine, right = other < own ? mine : theirs;
                bool right_first = right < left || (left != left && right == right);
                if (right_first == (other > own)) low = middle + 1; else high = middle;
            }
            to[(own & ~run) + (i - own) + (low - other)] = from[i];
        }
        i64 *swap = from;
        from = to, to = swap;
    }
    __syncthreads();
    if (to == order + row * length)
        for (i64 i = threadIdx.x; i < length; i += blockDim.x) to[i] = from[i];
}
