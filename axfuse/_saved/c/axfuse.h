/* Runs a model that `axfuse compile --c` wrote. This is the only header that an application includes. */
#ifndef AXFUSE_H
#define AXFUSE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    AXFUSE_BOOL, /* a byte that is 0 or 1 */
    AXFUSE_INT8,
    AXFUSE_INT16,
    AXFUSE_INT32,
    AXFUSE_INT64,
    AXFUSE_UINT8,
    AXFUSE_UINT16,
    AXFUSE_UINT32,
    AXFUSE_UINT64,
    AXFUSE_FLOAT16,
    AXFUSE_BFLOAT16,
    AXFUSE_FLOAT32,
    AXFUSE_FLOAT64
} axfuse_type;

/* Its elements lie without gaps, with the last axis changing fastest. */
typedef struct {
    axfuse_type type;
    int rank;
    const int64_t *shape;
    const void *data;
} axfuse_array;

/* An input or an output. An open length is -1, and so is the rank of an output whose shape the model leaves unsaid. */
typedef struct {
    const char *name;
    axfuse_type type;
    int rank;
    const int64_t *shape;
} axfuse_port;

typedef struct {
    int input_count;
    const axfuse_port *inputs;
    int output_count;
    const axfuse_port *outputs;
    const struct axfuse_tables *tables; /* private */
} axfuse_description;

/* The model in model.c. To link several, give each another name: make CPPFLAGS=-DAXFUSE_MODEL=detector */
#ifndef AXFUSE_MODEL
#define AXFUSE_MODEL axfuse_compiled_model
#endif
extern const axfuse_description AXFUSE_MODEL;

/* One thread at a time may use it. */
typedef struct axfuse_model axfuse_model;

/* Opens the file of weights and a device. `device` is a part of its name or its platform's, or NULL for the best.
 * Returns 0 on success. Even after a failure, pass *model to axfuse_error and then to axfuse_destroy. */
int axfuse_create(axfuse_model **model, const axfuse_description *description, const char *weights, const char *device);

/* Takes an array for each input, and fills in one for each output. Returns 0 on success; a failed run updates nothing.
 * The outputs' shapes and data belong to the model, and last until its next run, to which they may be inputs. */
int axfuse_run(axfuse_model *model, const axfuse_array *inputs, axfuse_array *outputs);

/* One line that says why the latest call failed. */
const char *axfuse_error(const axfuse_model *model);

void axfuse_destroy(axfuse_model *model);

/* The bytes of one element, and NumPy's name for the type. */
size_t axfuse_type_size(axfuse_type type);
const char *axfuse_type_name(axfuse_type type);

#ifdef __cplusplus
}
#endif

#endif
