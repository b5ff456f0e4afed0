#include "npy.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_HEADER 10000 /* bytes, as in NumPy */

static const char MAGIC[] = "\x93NUMPY", MALFORMED[] = "it is not a .npy file of numbers";
static const char *const CODES[] = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f4", "f8"};

typedef struct { axfuse_type type; int big_endian, fortran; } Encoding;

static const char *value_of(const char *header, const char *key) {
    const char *found = strstr(header, key), *colon = found ? strchr(found, ':') : NULL;
    return colon ? colon + 1 + strspn(colon + 1, " ") : "";
}

static const char *parse(const char *header, Npy *array, Encoding *encoding) {
    const char *code = value_of(header, "descr"), *text = value_of(header, "shape");
    int type = AXFUSE_FLOAT64;
    if (strlen(code) < 5 || !strchr("'\"", *code) || code[4] != *code || *text++ != '(') return MALFORMED;
    while (type >= 0 && strncmp(code + 2, CODES[type], 2)) type--;
    if (type < 0) return MALFORMED;
    *encoding = (Encoding){(axfuse_type)type, code[1] == '>', *value_of(header, "fortran_order") == 'T'};
    for (array->rank = 0; *(text += strspn(text, " ,L")) != ')'; text += strspn(text, "0123456789")) {
        if (*text < '0' || *text > '9' || array->rank == NPY_MOST_AXES) return MALFORMED;
        array->shape[array->rank++] = strtoll(text, NULL, 10);
    }
    return NULL;
}

static const char *read_header(FILE *file, Npy *array, Encoding *encoding) {
    unsigned char start[8];
    char header[LONGEST_HEADER + 1] = "";
    uint32_t length = 0;
    if (fread(start, 1, 8, file) != 8 || memcmp(start, MAGIC, 6) || start[6] < 1 || start[6] > 3) return MALFORMED;
    if (!fread(&length, start[6] == 1 ? 2 : 4, 1, file) || length > LONGEST_HEADER) return MALFORMED;
    return fread(header, 1, length, file) == length ? parse(header, array, encoding) : MALFORMED;
}

/* More than any file holds if it would overflow. */
static uint64_t element_count(int rank, const int64_t *shape) {
    const uint64_t most = SIZE_MAX / 16;
    uint64_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count = shape[axis] && count > most / (uint64_t)shape[axis] ? most : count * (uint64_t)shape[axis];
    return count;
}

static double from_half(uint64_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    return (bits >> 15 ? -1 : 1) * (exponent < 31 ? size : fraction ? NAN : INFINITY);
}

static uint64_t to_half(double value) {
    double size = fabs(value);
    int exponent = -13;
    if (!(size < 65520)) return isnan(value) ? 0x7E00 : value < 0 ? 0xFC00 : 0x7C00;
    if (size >= ldexp(1, -14)) frexp(size, &exponent);
    return (signbit(value) ? 0x8000u : 0) | (uint64_t)((exponent + 13) * 1024 + (int)rint(ldexp(size, 11 - exponent)));
}

static uint64_t float_bits(double value, axfuse_type type) {
    float narrow = (float)value;
    uint32_t word;
    uint64_t bits;
    memcpy(&word, &narrow, sizeof word);
    memcpy(&bits, &value, sizeof bits);
    if (type == AXFUSE_BFLOAT16) return isnan(value) ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    return type == AXFUSE_FLOAT16 ? to_half(value) : type == AXFUSE_FLOAT32 ? word : bits;
}

static double float_value(uint64_t bits, axfuse_type type) {
    float narrow;
    double wide;
    memcpy(&narrow, &bits, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return type == AXFUSE_FLOAT16 ? from_half(bits) : type == AXFUSE_FLOAT32 ? narrow : wide;
}

static int is_signed(axfuse_type type) {
    return type >= AXFUSE_INT8 && type <= AXFUSE_INT64;
}

static const char *convert(uint64_t *bits, axfuse_type from, axfuse_type to) {
    uint64_t sign = UINT64_C(1) << (8 * axfuse_type_size(from) - 1);
    int negative = is_signed(from) && *bits & sign;
    uint64_t size = negative ? 2 * sign - *bits : *bits;
    uint64_t most = to == AXFUSE_BOOL ? 1 : UINT64_MAX >> (64 - 8 * axfuse_type_size(to) + (size_t)is_signed(to));
    if (from >= AXFUSE_FLOAT16 && to < AXFUSE_FLOAT16) return "it holds floats, and the input takes integers";
    if (from >= AXFUSE_FLOAT16)
        *bits = float_bits(float_value(*bits, from), to);
    else if (to >= AXFUSE_FLOAT16)
        *bits = float_bits(negative ? -(double)size : (double)size, to);
    else if (negative ? !is_signed(to) || size - 1 > most : size > most)
        return "it holds a number that the input's type cannot";
    else
        *bits = negative ? 0 - size : size;
    return NULL;
}

static size_t fortran_position(const Npy *array, size_t position, size_t count) {
    size_t found = 0;
    for (int axis = array->rank - 1; axis >= 0; position /= (size_t)array->shape[axis--])
        found += position % (size_t)array->shape[axis] * (count /= (size_t)array->shape[axis]);
    return found;
}

static const char *decode(const unsigned char *stored, Encoding encoding, Npy *array, size_t count) {
    size_t width = axfuse_type_size(encoding.type), wanted = axfuse_type_size(array->type);
    const char *problem = NULL;
    for (size_t n = 0; n < count && !problem; n++) {
        const unsigned char *element = stored + width * (encoding.fortran ? fortran_position(array, n, count) : n);
        uint64_t bits = 0;
        for (size_t byte = 0; byte < width; byte++)
            bits = bits << 8 | element[encoding.big_endian ? byte : width - 1 - byte];
        if (encoding.type != array->type) problem = convert(&bits, encoding.type, array->type);
        memcpy(array->data + n * wanted, &bits, wanted);
    }
    return problem;
}

static const char *read_array(FILE *file, Npy *array) {
    Encoding encoding = {AXFUSE_BOOL, 0, 0};
    const char *problem = read_header(file, array, &encoding);
    if (problem) return problem;
    size_t count = element_count(array->rank, array->shape), size = count * axfuse_type_size(encoding.type);
    long start = ftell(file);
    if (start < 0 || fseek(file, 0, SEEK_END)) return strerror(errno);
    if ((size_t)(ftell(file) - start) < size || fseek(file, start, SEEK_SET)) return "it is cut off";
    if (!(array->data = malloc(size + 1))) return strerror(ENOMEM);
    if (fread(array->data, 1, size, file) != size) return "it is cut off";
    if (encoding.type == array->type && !encoding.big_endian && !encoding.fortran) return NULL;
    unsigned char *stored = (unsigned char *)array->data;
    array->data = malloc(count * axfuse_type_size(array->type) + 1);
    problem = array->data ? decode(stored, encoding, array, count) : strerror(ENOMEM);
    free(stored);
    return problem;
}

const char *npy_read(const char *path, axfuse_type type, Npy *array) {
    FILE *file = fopen(path, "rb");
    *array = (Npy){.type = type};
    if (!file) return strerror(errno);
    const char *problem = read_array(file, array);
    fclose(file);
    return problem;
}

const char *npy_write(const char *path, const axfuse_array *array) {
    char header[LONGEST_HEADER];
    size_t count = element_count(array->rank, array->shape), width = axfuse_type_size(array->type);
    if (array->rank > NPY_MOST_AXES) return "the array has too many axes";
    int length =
        sprintf(header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (", "<|"[width == 1], CODES[array->type]);
    for (int axis = 0; axis < array->rank; axis++)
        length += sprintf(header + length, "%" PRId64 ", ", array->shape[axis]);
    length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");
    FILE *file = fopen(path, "wb");
    if (!file) return strerror(errno);
    fprintf(file, "%s%c%c%c%c%s", MAGIC, 1, 0, length & 255, length >> 8, header);
    for (size_t n = 0; array->type == AXFUSE_BFLOAT16 && n < count; n++) {
        uint32_t widened = (uint32_t)((const uint16_t *)array->data)[n] << 16;
        fwrite(&widened, sizeof widened, 1, file);
    }
    if (array->type != AXFUSE_BFLOAT16) fwrite(array->data, width, count, file);
    int failed = ferror(file);
    return fclose(file) || failed ? strerror(errno) : NULL;
}
