/* NumPy's .npy files, for the program `run`. Each function returns NULL, or else says what is wrong with the file. */
#ifndef AXFUSE_NPY_H
#define AXFUSE_NPY_H

#include "axfuse.h"

#define NPY_MOST_AXES 64

typedef struct {
    axfuse_type type;
    int rank;
    int64_t shape[NPY_MOST_AXES];
    char *data; /* the caller frees it, even after a failure */
} Npy;

/* The values are converted to `type`, unless that would cut off a fraction or overflow an integer. */
const char *npy_read(const char *path, axfuse_type type, Npy *array);

/* bfloat16, which NumPy's files lack, is written as float32. */
const char *npy_write(const char *path, const axfuse_array *array);

#endif
