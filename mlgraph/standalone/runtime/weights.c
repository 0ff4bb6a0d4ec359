/* The weights file: a header, and then that part of a model's memory. weights.py writes the same. */
#include "library.h"

#define WEIGHTS_MAGIC "\x89MLGW\r\n\x1a" /* a transfer as text changes it */
enum { WEIGHTS_VERSION = 1 };

typedef struct {
    char magic[8];
    unsigned short version, is_saved; /* by a library, so that no export replaces it */
    unsigned checksum;
    unsigned char identity[16];
} WeightsHeader;

/* zlib's CRC-32, eight bytes at a time. Their number is a multiple of eight. */
static unsigned checksum_of(const char *data, i64 bytes) {
    unsigned table[8][256], sum = ~0u;
    for (unsigned byte = 0; byte < 256; byte++) {
        unsigned rest = byte;
        for (int bit = 1; bit <= 64; bit++) {
            rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320u : 0);
            if (bit % 8 == 0) table[8 - bit / 8][byte] = rest;
        }
    }
    for (i64 at = 0; at < bytes; at += 8) {
        unsigned long long word;
        memcpy(&word, data + at, 8);
        word ^= sum;
        sum = table[0][word & 255] ^ table[1][word >> 8 & 255] ^ table[2][word >> 16 & 255] ^ table[3][word >> 24 & 255]
            ^ table[4][word >> 32 & 255] ^ table[5][word >> 40 & 255] ^ table[6][word >> 48 & 255] ^ table[7][word >> 56];
    }
    return ~sum;
}

static int read_weights(MlgModel *model, FILE *file, const char *path, char *error) {
    const MlgLibrary *library = model->library;
    char *weights = model->memory + library->weights_at;
    size_t bytes = library->weights_bytes;
    WeightsHeader header;
    if (!fread(&header, sizeof header, 1, file) || memcmp(header.magic, WEIGHTS_MAGIC, sizeof header.magic))
        return mlg_fail(error, "%s is not a weights file that 'mlgraph export' wrote", path);
    if (header.version != WEIGHTS_VERSION)
        return mlg_fail(error, "%s has format version %d, but %s reads version %d", path, header.version, library->name,
                        (int)WEIGHTS_VERSION);
    if (memcmp(header.identity, library->identity, sizeof header.identity))
        return mlg_fail(error, "%s belongs to another export: its name, states or constants are not those of this %s. "
                        "'mlgraph export --state' can carry its states over", path, library->name);
    if (fread(weights, 1, bytes, file) != bytes) return mlg_fail(error, "%s is damaged: it is cut short", path);
    if (fgetc(file) != EOF) return mlg_fail(error, "%s is damaged: it goes on past its end", path);
    if (checksum_of(weights, bytes) != header.checksum) return mlg_fail(error, "%s is damaged: its checksum is wrong", path);
    return 0;
}

static int mlg_load_weights(MlgModel *model, const char *path, char *error) {
    if (!path) return mlg_fail(error, "the path of the weights is null");
    FILE *file = fopen(path, "rb");
    int has_failed = !file || read_weights(model, file, path, error);
    if (!file || ferror(file)) mlg_fail(error, "cannot read %s: %s", path, strerror(errno));
    if (file) fclose(file);
    return has_failed;
}

/* Through a draft of its own, so that the path holds the old file or all of the new. */
static int mlg_save_weights(MlgModel *model, const char *path) {
    const MlgLibrary *library = model->library;
    const char *weights = model->memory + library->weights_at;
    size_t bytes = library->weights_bytes;
    if (!path) return mlg_fail(model->error, "the path of the weights is null");
    WeightsHeader header;
    memcpy(header.magic, WEIGHTS_MAGIC, sizeof header.magic);
    memcpy(header.identity, library->identity, sizeof header.identity);
    header.version = WEIGHTS_VERSION, header.is_saved = 1, header.checksum = checksum_of(weights, bytes);

    char draft[FILENAME_MAX + 32];
    FILE *file = 0;
    errno = EEXIST;
    for (int number = 0; !file && errno == EEXIST; number++) {
        snprintf(draft, sizeof draft, "%s.%d.part", path, number);
        file = fopen(draft, "wbx");
    }
    if (!file) return mlg_fail(model->error, "cannot write %s: %s", path, strerror(errno));
    int is_whole = fwrite(&header, sizeof header, 1, file) && fwrite(weights, 1, bytes, file) == bytes && !fflush(file);
#ifndef MLG_NO_THREADS
    is_whole = is_whole && !fsync(fileno(file));
#endif
    if (!fclose(file) && is_whole && !rename(draft, path)) return 0;
    mlg_fail(model->error, "cannot write %s: %s", path, strerror(errno));
    remove(draft);
    return 1;
}
