/* A model while it runs, and the functions that the library's files share. Each returns 0 unless it has failed. */
#ifndef AXFUSE_STATE_H
#define AXFUSE_STATE_H

#define _DEFAULT_SOURCE /* POSIX, and madvise */
#define _DARWIN_C_SOURCE

#include "opencl.h"
#include "tables.h"

#define ALIGNMENT 128 /* bytes; Intel's runtime copies host memory that is less aligned */
#define TRY(call) do { if (call) return 1; } while (0)
#define EACH(type, item, list) \
    for (const type *item = (list).at; item && item < (list).at + (list).count; item++)

/* Memory on the device. One with a `host` side shares those bytes with the device, or has them `pinned` for copies. */
typedef struct {
    Handle memory, pinned;
    char *host;
    uint64_t size;
} Block;

typedef struct { Handle memory; uint64_t offset; } Place;

typedef struct {
    Block block, spare; /* an update is written to the spare, which takes over once the run has succeeded */
} Leaf;

typedef struct {
    Block block;
    Handle borrowed; /* a buffer over the caller's own array, during a run */
    Place place;
} Input;

/* A program on the device. */
typedef struct {
    const Program *program;
    int64_t *values;
    Place *places; /* of its buffers */
    Block *own;    /* for those that have memory of their own */
    Handle *builds, *kernels;
    size_t *groups_in_a_part; /* of each launch under a watchdog; 0 until it has been timed */
    uint64_t timed_bytes;     /* of the inputs, when that was done */
    int loaded;
    uint64_t prepared_at; /* the version of the variables when the setup last ran, or 0 */
} Replay;

typedef struct {
    Handle platform, id;
    char name[256];
    Driver driver;
    int is_cpu, shares_memory, takes_binaries, watchdog;
    const char *options;
    uint64_t units, memory, largest_buffer;
} Device;

struct axfuse_model {
    const axfuse_description *description;
    const struct axfuse_tables *tables;
    char *file; /* of weights */
    uint32_t checksum;
    OpenCL cl;
    Device device;
    Handle context, queue;
    Replay *replays;
    Leaf *leaves;
    Input *inputs;
    Block *outputs, *slots; /* which all programs share */
    int64_t *shapes;        /* of the outputs */
    uint64_t allocated, input_bytes, version;
    Wide draws;
    int brief;     /* whether each launch since the latest wait had one work-item */
    Handle latest; /* the event of the latest, if so */
    int created;
    char error[1024];
};

/* errors.c */
int axfuse_fail(axfuse_model *model, const char *format, ...);
int axfuse_check(axfuse_model *model, int32_t status, const char *doing);

/* weights.c */
int axfuse_open_weights_and_device(axfuse_model *model, const char *path, const char *device);
void axfuse_let_pages_go(axfuse_model *model);
void axfuse_unmap_weights(axfuse_model *model);

/* device.c */
int axfuse_open_device(axfuse_model *model, const char *wanted);

/* scalars.c */
int64_t axfuse_product(int64_t left, int64_t right);
void axfuse_compute(int64_t *values, Scalars scalars);
int axfuse_hold(const int64_t *values, Checks checks);
int axfuse_require(axfuse_model *model, const int64_t *values, Checks checks);

/* memory.c */
int axfuse_reserve(axfuse_model *model, Block *block, uint64_t size, int with_host);
int axfuse_upload(axfuse_model *model, Block *block, const void *data, uint64_t size);
int axfuse_clear(axfuse_model *model, Block *block);
int axfuse_start_download(axfuse_model *model, Block *block, uint64_t size);
int axfuse_read(axfuse_model *model, Place place, void *data, size_t size);
void axfuse_release(axfuse_model *model, Block *block);

/* launches.c */
double axfuse_seconds(void);
int axfuse_load_kernels(axfuse_model *model, Replay *replay);
int axfuse_launch(axfuse_model *model, Replay *replay, const Launch *launch);
int axfuse_wait(axfuse_model *model);

/* replay.c */
int axfuse_start_replay(axfuse_model *model, Replay *replay, const Program *program);
int axfuse_load_leaf(axfuse_model *model, int number, Role role);
int axfuse_replay(axfuse_model *model, Replay *replay);
void axfuse_end_replay(axfuse_model *model, Replay *replay);

/* choice.c */
int axfuse_check_inputs(axfuse_model *model, const axfuse_array *inputs);
int axfuse_choose(axfuse_model *model, const axfuse_array *inputs, Replay **chosen);
uint64_t axfuse_bytes(const axfuse_array *array);

#endif
