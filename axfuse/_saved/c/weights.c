/* The file of weights and kernels. It is mapped, so that a CPU reads the weights where they lie. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define BLOCK 4096

static uint32_t crc_of(const uint32_t table[256], uint32_t crc, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) crc = table[(crc ^ ((const unsigned char *)data)[i]) & 255] ^ crc >> 8;
    return crc;
}

/* The CRC-32 of the sums of each block's 64-bit words, and then of the bytes that are left. */
static uint32_t checksum(const char *data, uint64_t size) {
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320u;
    }
    for (; size >= BLOCK; size -= BLOCK, data += BLOCK) {
        const uint64_t *words = (const void *)data;
        uint64_t sum = 0;
        for (size_t i = 0; i < BLOCK / sizeof sum; i++) sum += words[i];
        crc = crc_of(table, crc, &sum, sizeof sum);
    }
    return ~crc_of(table, crc, data, size);
}

static int map(axfuse_model *model, int file, const char *path) {
    uint64_t size = model->tables->file_size;
    struct stat facts;
    if (file < 0 || fstat(file, &facts)) return axfuse_fail(model, "cannot read %s: %s.", path, strerror(errno));
    if ((uint64_t)facts.st_size != size)
        return axfuse_fail(model,
                           "%s is damaged, or belongs to another model: it has %" PRIu64 " bytes, not %" PRIu64 ".",
                           path, (uint64_t)facts.st_size, size);
    void *data = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) return axfuse_fail(model, "cannot read %s: %s.", path, strerror(errno));
    model->file = data;
    return 0;
}

static void *sum_up(void *argument) {
    axfuse_model *model = argument;
    model->checksum = checksum(model->file, model->tables->file_size);
    return NULL;
}

/* The checksum is worked out on another thread while the driver starts. Nothing is used before it has been compared. */
int axfuse_open_weights_and_device(axfuse_model *model, const char *path, const char *device) {
    pthread_t thread;
    int file = open(path, O_RDONLY), failed = map(model, file, path);
    if (file >= 0) close(file);
    TRY(failed);
    if (pthread_create(&thread, NULL, sum_up, model)) return axfuse_fail(model, "cannot start a thread.");
    failed = axfuse_open_device(model, device);
    pthread_join(thread, NULL);
    if (model->checksum != model->tables->checksum)
        return axfuse_fail(model, "%s is damaged, or belongs to another model: its checksum differs.", path);
    if (model->tables->variants.count > 1) axfuse_let_pages_go(model); /* few processes use every variant's weights */
    return failed;
}

/* The system reads them again if they are used. */
void axfuse_let_pages_go(axfuse_model *model) {
    madvise(model->file, model->tables->file_size, MADV_DONTNEED);
}

void axfuse_unmap_weights(axfuse_model *model) {
    if (model->file) munmap(model->file, model->tables->file_size);
}
