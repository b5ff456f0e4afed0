/* Blocks of device memory, and moving bytes to and from them. */
#include "state.h"

#include <inttypes.h>
#include <string.h>

#define PIECE (1 << 21) /* bytes; a GPU takes one while the next is put into pinned memory */

static int allocate(axfuse_model *model, Block *block, size_t size, int with_host) {
    const OpenCL *cl = &model->cl;
    int32_t status = 0;
    if (with_host && model->device.shares_memory) {
        block->host = cl->SVMAlloc(model->context, CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER, size, ALIGNMENT);
        status = block->host ? 0 : CL_OUT_OF_HOST_MEMORY;
    }
    if (!status)
        block->memory =
            cl->CreateBuffer(model->context, block->host ? CL_MEM_USE_HOST_PTR : 0, size, block->host, &status);
    if (!status && with_host && !block->host)
        block->pinned = cl->CreateBuffer(model->context, CL_MEM_ALLOC_HOST_PTR, size, NULL, &status);
    if (block->pinned)
        block->host = cl->EnqueueMapBuffer(model->queue, block->pinned, 1, CL_MAP_READ | CL_MAP_WRITE, 0, size, 0, NULL,
                                           NULL, &status);
    return axfuse_check(model, status, "allocating");
}

/* A block that has to grow loses its contents. It gets room to spare, so that a creeping length seldom allocates. */
int axfuse_reserve(axfuse_model *model, Block *block, uint64_t size, int with_host) {
    const Device *device = &model->device;
    if (block->memory && block->size >= size) return 0;
    uint64_t others = model->allocated - block->size, roomy = size + size / 4;
    if (size > device->largest_buffer || others + size > device->memory)
        return axfuse_fail(model, "out of memory on %s: this run needs a buffer of %" PRIu64 " bytes beside %" PRIu64
                           " others, and the device has %" PRIu64 ", at most %" PRIu64 " in one buffer.", device->name,
                           size, others, device->memory, device->largest_buffer);
    if (block->memory && roomy <= device->largest_buffer && others + roomy <= device->memory) size = roomy;
    size = size ? (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
    axfuse_release(model, block);
    if (allocate(model, block, size, with_host)) {
        axfuse_release(model, block);
        return 1;
    }
    block->size = size;
    model->allocated += size;
    return 0;
}

static int send(axfuse_model *model, Block *block, uint64_t start, uint64_t size) {
    int32_t status = 0;
    if (block->pinned)
        status = model->cl.EnqueueWriteBuffer(model->queue, block->memory, 0, start, size, block->host + start, 0, NULL,
                                              NULL);
    return axfuse_check(model, status, "copying to the device");
}

/* No kernel that uses the block may be waiting. The data is free again when this returns. */
int axfuse_upload(axfuse_model *model, Block *block, const void *data, uint64_t size) {
    if (size && !block->host) {
        int32_t status = model->cl.EnqueueWriteBuffer(model->queue, block->memory, 1, 0, size, data, 0, NULL, NULL);
        return axfuse_check(model, status, "copying to the device");
    }
    for (uint64_t start = 0; start < size; start += PIECE) {
        uint64_t piece = size - start < PIECE ? size - start : PIECE;
        memcpy(block->host + start, (const char *)data + start, piece);
        TRY(send(model, block, start, piece));
    }
    return 0;
}

/* This and the next are for a block with a host side. */
int axfuse_clear(axfuse_model *model, Block *block) {
    memset(block->host, 0, block->size);
    return send(model, block, 0, block->size);
}

/* The host side is current after the next wait. */
int axfuse_start_download(axfuse_model *model, Block *block, uint64_t size) {
    if (!block->pinned || !size) return 0;
    model->brief = 0;
    int32_t status = model->cl.EnqueueReadBuffer(model->queue, block->memory, 0, 0, size, block->host, 0, NULL, NULL);
    return axfuse_check(model, status, "copying from the device");
}

int axfuse_read(axfuse_model *model, Place place, void *data, size_t size) {
    int32_t status =
        model->cl.EnqueueReadBuffer(model->queue, place.memory, 1, place.offset, size, data, 0, NULL, NULL);
    return axfuse_check(model, status, "copying from the device");
}

void axfuse_release(axfuse_model *model, Block *block) {
    const OpenCL *cl = &model->cl;
    if (block->pinned && block->host)
        cl->EnqueueUnmapMemObject(model->queue, block->pinned, block->host, 0, NULL, NULL);
    if (block->host) cl->Finish(model->queue);
    if (block->memory) cl->ReleaseMemObject(block->memory);
    if (block->pinned) cl->ReleaseMemObject(block->pinned);
    if (block->host && !block->pinned) cl->SVMFree(model->context, block->host);
    model->allocated -= block->size;
    *block = (Block){NULL, NULL, NULL, 0};
}
