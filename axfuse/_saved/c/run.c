/* Runs the model on .npy files. It is also an example of how an application uses the library. */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "axfuse.h"
#include "npy.h"

#ifdef __SANITIZE_ADDRESS__
/* PoCL compiles on threads of its own, and loses memory there. */
const char *__lsan_default_suppressions(void) {
    return "leak:libpocl\nleak:libLLVM\nleak:libclang\n";
}

const char *__lsan_default_options(void) {
    return "print_suppressions=0";
}
#endif

typedef struct {
    const char *device, *weights;
    long repeats;
    char **files;
} Options;

static void list(const char *role, const axfuse_port *ports, int count) {
    for (const axfuse_port *port = ports; count--; port++) {
        fprintf(stderr, "  %s %s: %s", role, port->name, axfuse_type_name(port->type));
        for (int axis = 0; axis < port->rank; axis++) {
            fputs(axis ? " x " : " ", stderr);
            if (port->shape[axis] < 0) fputs("?", stderr);
            else fprintf(stderr, "%" PRId64, port->shape[axis]);
        }
        fputs("\n", stderr);
    }
}

static int usage(void) {
    fputs("usage: run [--device NAME] [--weights FILE] [--repeat N] IN.npy... OUT.npy...\n"
          "It takes a file for each input, and then one for each output:\n", stderr);
    list("input", AXFUSE_MODEL.inputs, AXFUSE_MODEL.input_count);
    list("output", AXFUSE_MODEL.outputs, AXFUSE_MODEL.output_count);
    return 2;
}

static int complain(const char *failure, const char *path, const char *problem) {
    if (problem) fprintf(stderr, "run: %s %s: %s.\n", failure, path, problem);
    return problem != NULL;
}

static const char *weights_beside(const char *program) {
    static const char name[] = "model.weights";
    static char path[4096 + sizeof name];
    if (readlink("/proc/self/exe", path, 4095) < 0) strncat(path, program, 4095);
    char *slash = strrchr(path, '/');
    strcpy(slash ? slash + 1 : path, name);
    return path;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void print_peak_memory(void) {
    FILE *status = fopen("/proc/self/status", "r");
    long kibibytes;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %ld", &kibibytes) == 1) printf("%ld KiB at most in memory\n", kibibytes);
    if (status) fclose(status);
}

static int run(axfuse_model *model, const axfuse_array *inputs, axfuse_array *outputs, long repeats) {
    if (axfuse_run(model, inputs, outputs)) return 1;
    double start = seconds();
    for (long n = 0; n < repeats; n++)
        if (axfuse_run(model, inputs, outputs)) return 1;
    if (repeats) {
        printf("%.6f ms for each run after the first\n", 1e3 * (seconds() - start) / (double)repeats);
        print_peak_memory();
    }
    return 0;
}

static int run_on_files(Options options, Npy *read, axfuse_array *arrays) {
    const int inputs = AXFUSE_MODEL.input_count, all = inputs + AXFUSE_MODEL.output_count;
    axfuse_model *model;
    for (int n = 0; n < inputs; n++) {
        const char *path = options.files[n];
        if (complain("cannot read", path, npy_read(path, AXFUSE_MODEL.inputs[n].type, &read[n]))) return 1;
        arrays[n] = (axfuse_array){read[n].type, read[n].rank, read[n].shape, read[n].data};
    }
    int failed = axfuse_create(&model, &AXFUSE_MODEL, options.weights, options.device) ||
                 run(model, arrays, arrays + inputs, options.repeats);
    if (failed) fprintf(stderr, "run: %s\n", axfuse_error(model));
    for (int n = inputs; n < all && !failed; n++)
        failed = complain("cannot write", options.files[n], npy_write(options.files[n], &arrays[n]));
    axfuse_destroy(model);
    return failed;
}

int main(int argc, char **argv) {
    const int inputs = AXFUSE_MODEL.input_count, all = inputs + AXFUSE_MODEL.output_count;
    Options options = {NULL, weights_beside(argv[0]), 0, argv + 1};
    for (; *options.files && **options.files == '-'; options.files += 2) {
        char *name = options.files[0], *value = options.files[1], *rest;
        if (value && !strcmp(name, "--device")) options.device = value;
        else if (value && !strcmp(name, "--weights")) options.weights = value;
        else if (!value || strcmp(name, "--repeat") || (options.repeats = strtol(value, &rest, 10)) < 0 || *rest)
            return usage();
    }
    if (argv + argc - options.files != all) return usage();
    Npy *read = calloc((size_t)inputs + 1, sizeof *read);
    axfuse_array *arrays = calloc((size_t)all + 1, sizeof *arrays);
    int failed = !read || !arrays || run_on_files(options, read, arrays);
    for (int n = 0; read && n < inputs; n++) free(read[n].data);
    free(read);
    free(arrays);
    return failed;
}
