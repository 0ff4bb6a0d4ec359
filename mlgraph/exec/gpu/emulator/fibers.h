/* What the scheduler in fibers.c and the kernels compiled with device.h both see. */
typedef struct { unsigned x, y, z; } mlg_triple;

typedef struct {
    mlg_triple thread, block, block_size, grid_size;
    unsigned long long blocks_begun; /* in this process, so that shared memory is poisoned once for each */
    unsigned long long shared_bytes; /* that this block has declared so far */
    /* Waits for the block. Returns how many of its threads voted. `site` tells barriers apart. */
    int (*barrier)(int site, int line, int vote);
    /* Waits for the lanes in `mask`. Returns what each lane gave, and in `present` which of them did. */
    const unsigned long long *(*exchange)(unsigned mask, unsigned long long value, unsigned *present, int line);
    /* Ends the launch, since this thread does what PTX leaves undefined. It does not return. */
    void (*refuse)(const char *what, int line);
} mlg_machine;
