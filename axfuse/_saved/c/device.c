/* Finding OpenCL, and a device that has what the kernels need. */
#include "state.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_FOUND 32 /* platforms, and devices on one */
#define LONGEST_TEXT 16384

#ifdef __APPLE__
#define LOADER "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define LOADER "libOpenCL.so.1"
#endif

typedef int32_t (*Query)(Handle, uint32_t, size_t, void *, size_t *);

/* The library is never closed, since its drivers start threads. */
static int load_functions(OpenCL *cl, const char *path) {
    void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
    if (!library) return 1;
#define LOAD(result, name, parameters) *(void **)&cl->name = dlsym(library, "cl" #name);
#define REQUIRE(result, name, parameters) TRY(!cl->name);
    OPENCL_1_FUNCTIONS(LOAD)
    OPENCL_2_FUNCTIONS(LOAD)
    OPENCL_1_FUNCTIONS(REQUIRE)
    return 0;
}

static void append(char text[LONGEST_TEXT], const char *more) {
    strncat(text, more, LONGEST_TEXT - 1 - strlen(text));
}

static char *text_of(Query query, Handle subject, uint32_t what, char text[LONGEST_TEXT]) {
    if (query(subject, what, LONGEST_TEXT, text, NULL)) *text = 0;
    return text;
}

static char *trimmed(char *text) {
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);) text[--length] = 0;
    return text + strspn(text, " \t");
}

/* 0 where the driver does not know it. Like the weights, this counts on a little-endian host. */
static uint64_t number_of(const OpenCL *cl, Handle device, uint32_t what) {
    uint64_t number = 0;
    size_t size = 0;
    if (cl->GetDeviceInfo(device, what, 0, NULL, &size) || size > sizeof number) return 0;
    return cl->GetDeviceInfo(device, what, size, &number, NULL) ? 0 : number;
}

static int has_word(const char *text, const char *word) {
    size_t length = strlen(word);
    for (const char *found = text; (found = strstr(found, word)); found += length)
        if ((found == text || found[-1] == ' ') && (!found[length] || isspace((unsigned char)found[length]))) return 1;
    return 0;
}

static int has_part(const char *text, const char *part) {
    do {
        size_t same = 0;
        while (part[same] && tolower((unsigned char)text[same]) == tolower((unsigned char)part[same])) same++;
        if (!part[same]) return 1;
    } while (*text++);
    return 0;
}

static char *processor_features(char line[LONGEST_TEXT]) {
    FILE *file = fopen("/proc/cpuinfo", "r");
    int found = 0;
    while (file && !found && fgets(line, LONGEST_TEXT, file))
        found = !strncmp(line, "flags", 5) || !strncmp(line, "Features", 8);
    if (file) fclose(file);
    if (!found) *line = 0;
    return line;
}

/* Linux ends a process that uses AMX's tiles without having asked for them. */
static int may_use_tiles(void) {
#if defined(__linux__) && defined(__x86_64__)
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    extern long syscall(long, ...);
    return !syscall(ARCH_PRCTL, (long)REQUEST_PERMISSION, (long)TILE_DATA);
#else
    return 0;
#endif
}

/* All that a driver's binary depends on, as axfuse writes it down. */
static int has_identity(const OpenCL *cl, const Device *device, const char *wanted) {
    static const char *const retargeting[] = {"CL_CONFIG_CPU_TARGET_ARCH", "POCL_LLVM_CPU_NAME", "POCL_KERNELLIB_NAME"};
    static const uint32_t parts[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION, CL_DRIVER_VERSION};
    char identity[LONGEST_TEXT], text[LONGEST_TEXT];
    append(text_of(cl->GetPlatformInfo, device->platform, CL_PLATFORM_VERSION, identity), " | ");
    for (int i = 0; i < 3; i++) {
        append(identity, i ? text_of(cl->GetDeviceInfo, device->id, parts[i], text) : device->name);
        append(identity, " | ");
    }
    if (device->is_cpu) append(identity, processor_features(text));
    for (int i = 0; i < 3 && device->is_cpu; i++) {
        const char *setting = getenv(retargeting[i]);
        append(identity, setting && *setting ? " " : "");
        append(identity, setting ? setting : "");
    }
    return !strcmp(identity, wanted);
}

#ifdef __linux__
#define OPTIONS "-w -DON_LINUX"
#else
#define OPTIONS "-w"
#endif

static Device described(const OpenCL *cl, Handle platform, const char *platform_name, Handle id, const Needs *needs) {
    char text[LONGEST_TEXT];
    Device device = {.platform = platform, .id = id, .driver = OTHER_DRIVER, .options = OPTIONS};
    uint64_t type = number_of(cl, id, CL_DEVICE_TYPE);
    strncat(device.name, trimmed(text_of(cl->GetDeviceInfo, id, CL_DEVICE_NAME, text)), sizeof device.name - 1);
    device.is_cpu = !!(type & CL_DEVICE_TYPE_CPU);
    if (has_word(text_of(cl->GetDeviceInfo, id, CL_DEVICE_EXTENSIONS, text), "cl_nv_device_attribute_query"))
        device.driver = NVIDIA;
    else if (!strncmp(device.name, "llvmpipe", 8))
        device.driver = LLVMPIPE;
    else if (device.is_cpu && strstr(platform_name, "Portable"))
        device.driver = POCL_CPU;
    else if (device.is_cpu && strstr(platform_name, "Intel"))
        device.driver = INTEL_CPU;
    device.watchdog = device.driver == NVIDIA ? !!number_of(cl, id, CL_DEVICE_KERNEL_EXEC_TIMEOUT_NV) : !device.is_cpu;
    device.shares_memory = device.is_cpu && !needs->gpu_kernels && cl->SVMAlloc && cl->SVMFree &&
                           number_of(cl, id, CL_DEVICE_SVM_CAPABILITIES) & CL_DEVICE_SVM_FINE_GRAIN_BUFFER;
    device.takes_binaries = has_identity(cl, &device, needs->identity);
    if (number_of(cl, id, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)
        device.options = OPTIONS " -cl-fp32-correctly-rounded-divide-sqrt";
    device.units = number_of(cl, id, CL_DEVICE_MAX_COMPUTE_UNITS);
    device.memory = number_of(cl, id, CL_DEVICE_GLOBAL_MEM_SIZE);
    device.largest_buffer = number_of(cl, id, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    return device;
}

/* Why the device cannot run the kernels, or NULL. The very device that built them needs no questions. */
static const char *shortcoming(const OpenCL *cl, const Device *device, const Needs *needs) {
    char text[LONGEST_TEXT];
    Handle id = device->id;
    if (device->watchdog && !needs->watchdog) return "the system limits how long a launch may take";
    if (device->takes_binaries) return NULL;
    if (needs->gpu_kernels == device->is_cpu)
        return needs->gpu_kernels ? "its kernels are written for a GPU" : "its kernels are written for a CPU";
    if (!(needs->drivers >> device->driver & 1)) return "its kernels are written for another driver";
    if (needs->float64 && !has_word(text_of(cl->GetDeviceInfo, id, CL_DEVICE_EXTENSIONS, text), "cl_khr_fp64"))
        return "it needs float64";
    if (needs->group_size > number_of(cl, id, CL_DEVICE_MAX_WORK_GROUP_SIZE)) return "it needs larger work-groups";
    if (needs->local_bytes > number_of(cl, id, CL_DEVICE_LOCAL_MEM_SIZE)) return "it needs more local memory";
    if (needs->arguments > number_of(cl, id, CL_DEVICE_MAX_PARAMETER_SIZE) / 8) return "it needs more arguments";
    if (*needs->processor_feature && !has_word(processor_features(text), needs->processor_feature))
        return "it needs instructions that this processor lacks";
    if (!strcmp(needs->processor_feature, "amx_bf16") && !may_use_tiles())
        return "the system does not let this process use AMX";
    if (needs->cuda_capability &&
        needs->cuda_capability != 10 * number_of(cl, id, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) +
                                      number_of(cl, id, CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV))
        return "it needs the instructions of another generation of GPU";
    return NULL;
}

static int is_named(const Device *device, const char *platform, const char *wanted) {
    return has_part(device->name, wanted) || has_part(platform, wanted) ||
           has_part(device->is_cpu ? "CPU" : "GPU", wanted) ||
           (strstr(platform, "Portable") && has_part("pocl", wanted));
}

/* Keeps the best of the loaded library's devices in the model, or else the reason why one of them will not do. */
static void search(axfuse_model *model, const char *wanted) {
    const OpenCL *cl = &model->cl;
    const Needs *needs = &model->tables->needs;
    const uint64_t any = CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR;
    Handle platforms[MOST_FOUND], ids[MOST_FOUND];
    uint32_t platform_count = 0, count;
    char text[LONGEST_TEXT];
    int best = -1;
    if (cl->GetPlatformIDs(MOST_FOUND, platforms, &platform_count)) return;
    for (uint32_t p = 0; p < platform_count && p < MOST_FOUND && !model->device.takes_binaries; p++) {
        const char *platform = trimmed(text_of(cl->GetPlatformInfo, platforms[p], CL_PLATFORM_NAME, text));
        if (cl->GetDeviceIDs(platforms[p], any, MOST_FOUND, ids, &count)) continue;
        for (uint32_t d = 0; d < count && d < MOST_FOUND; d++) {
            Device device = described(cl, platforms[p], platform, ids[d], needs);
            if (!is_named(&device, platform, wanted)) continue;
            const char *reason = shortcoming(cl, &device, needs);
            int merit = 4 * device.takes_binaries + 2 * !strcmp(platform, needs->platform);
            merit += !strcmp(device.name, needs->device);
            if (reason)
                axfuse_fail(model, "the model was compiled for %s (%s), and cannot run on %s (%s): %s.", needs->device,
                            needs->platform, device.name, platform, reason);
            else if (merit > best)
                best = merit, model->device = device;
        }
    }
}

int axfuse_open_device(axfuse_model *model, const char *wanted) {
    const char *chosen = getenv("AXFUSE_OPENCL"), *libraries[] = {model->tables->needs.library, LOADER};
    int32_t status, loaded = 0;
    if (chosen && *chosen) libraries[0] = NULL, libraries[1] = chosen;
    for (int i = 0; i < 2 && !model->device.id; i++)
        if (!load_functions(&model->cl, libraries[i])) loaded = 1, search(model, wanted ? wanted : "");
    if (!loaded)
        return axfuse_fail(model, "cannot load OpenCL from %s. Install an OpenCL loader and a driver, or name the "
                           "library in AXFUSE_OPENCL.", libraries[1]);
    if (!model->device.id && *model->error) return 1;
    if (!model->device.id && wanted && *wanted) return axfuse_fail(model, "no OpenCL device matches \"%s\".", wanted);
    if (!model->device.id) return axfuse_fail(model, "no OpenCL device was found. Install a driver for one.");
    *model->error = 0;
    /* PoCL would build each kernel again for its launch size. */
    if (model->device.driver == POCL_CPU) setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", 0);
    model->context = model->cl.CreateContext(NULL, 1, &model->device.id, NULL, NULL, &status);
    TRY(axfuse_check(model, status, "starting"));
    model->queue = model->cl.CreateCommandQueue(model->context, model->device.id, 0, &status);
    return axfuse_check(model, status, "starting");
}
