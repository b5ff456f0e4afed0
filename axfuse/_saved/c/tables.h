/* The types of the tables in model.c. They are the records of a saved program, with numbers in the place of names. */
#ifndef AXFUSE_TABLES_H
#define AXFUSE_TABLES_H

#include "axfuse.h"

#define LIST(type) struct { int count; const type *at; }
#define UNKNOWN INT64_MIN /* the value of a scalar that has not been worked out yet */

typedef int Quantity; /* a position in a program's values, which hold its numbers and its scalars alike */
typedef LIST(int) Numbers;

typedef struct { uint64_t start, size; } Span; /* of the file of weights */

typedef enum { ADD, MULTIPLY, DIVIDE, LEAST, GREATEST, DIFFER, RECIPROCAL, SHIFT } Operation;
typedef struct { Quantity result; Operation operation; Quantity left, right; } Scalar;
typedef LIST(Scalar) Scalars;

typedef struct { Quantity left, right; const char *message; int at_least; } Check;
typedef LIST(Check) Checks;

typedef enum { INPUT, RESULT, VARIABLE, CONSTANT, ZEROS, PREPARED, TEMPORARY, ALIAS, FAULTS, UNUSED } Role;
typedef struct {
    Role role;
    axfuse_type type;
    Numbers shape;
    Quantity size;
    int place; /* the number of a leaf or of a slot */
    uint64_t offset;
} Buffer;

typedef struct { Span source, binary; } Build; /* either may be empty */

typedef struct {
    const char *entry_point;
    int build;
    int64_t selector; /* the last argument of an entry point that several kernels share, or else -1 */
    const char *parameters;
    size_t group_size;
} Kernel;

typedef enum { LAUNCH, MEASURE, LOOP } StepKind;
typedef struct { StepKind kind; const void *details; } Step;
typedef LIST(Step) Steps;

typedef struct { int number, kernel; Quantity work_items; Numbers arguments; } Launch;

typedef struct { Quantity scalar; int buffer; } Measured;
typedef struct { LIST(Measured) lengths; Scalars scalars; Checks checks; } Measure;

typedef struct { int first, halves; Numbers current; int next; } Carry;
typedef struct { int whole, row; } Stack;
typedef struct {
    Quantity trip, limit;
    int reverse, guarded;
    Scalars scalars;
    LIST(Carry) carries;
    LIST(Stack) stacks;
    Steps steps;
} Loop;

typedef struct { const char *axis; Quantity length; const char *origin; } Lookup;
typedef struct { int leaf, buffer, in_place; } Update;
typedef struct { Quantity scalar; int input, axis; } Length;

typedef struct {
    LIST(Buffer) buffers;
    Numbers slots, inputs, outputs;
    LIST(Update) updates;
    LIST(Length) lengths;
    Scalars scalars;
    Checks assumptions, checks;
    LIST(Build) builds;
    LIST(Kernel) kernels;
    Steps setup, steps, commit;
    int setup_reads_variables;
    LIST(Lookup) lookups;
    int launch_count;
    LIST(int64_t) values;
} Program;

typedef struct { int input; Numbers axes; int64_t below; } Limit;
typedef struct { int input, program; Span value; } Condition; /* the input or the program is -1 */
typedef struct { int program; LIST(Limit) limits; LIST(Condition) conditions; } Variant;

typedef enum { INTEL_CPU, POCL_CPU, NVIDIA, LLVMPIPE, OTHER_DRIVER } Driver;

typedef struct {
    const char *device, *platform, *identity; /* what it was compiled for; the binaries work only with that identity */
    const char *library;                      /* a driver that the OpenCL loader may not know of, or "" */
    unsigned drivers;                         /* a bit for each that can run the kernels */
    int gpu_kernels, float64, watchdog;
    uint64_t group_size, local_bytes, arguments;
    unsigned cuda_capability;
    const char *processor_feature; /* as /proc/cpuinfo spells it, or "" */
} Needs;

typedef struct { uint64_t high, low; } Wide;

struct axfuse_tables {
    LIST(Program) programs;
    LIST(Variant) variants;
    LIST(Span) leaves;
    int slot_count, greatest_rank;
    Needs needs;
    int draws; /* the leaf that gets new random bits before each run, or -1 */
    Wide draws_state, draws_increment;
    uint64_t file_size;
    uint32_t checksum;
};

#endif
