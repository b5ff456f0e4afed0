/* The part of OpenCL that is used. It is found when the program runs, so building needs no header and no library. */
#ifndef AXFUSE_OPENCL_H
#define AXFUSE_OPENCL_H

#include <stddef.h>
#include <stdint.h>

typedef struct cl_object *Handle; /* a platform, device, context, queue, buffer, program, kernel or event */

enum {
    CL_PLATFORM_VERSION = 0x0901,
    CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_MAX_PARAMETER_SIZE = 0x1017,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_SVM_CAPABILITIES = 0x1053,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV = 0x4000,
    CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV = 0x4001,
    CL_DEVICE_KERNEL_EXEC_TIMEOUT_NV = 0x4005,

    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_DEVICE_TYPE_ACCELERATOR = 1 << 3,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
    CL_DEVICE_SVM_FINE_GRAIN_BUFFER = 1 << 1,
    CL_MAP_READ = 1 << 0,
    CL_MAP_WRITE = 1 << 1,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MEM_READ_ONLY = 1 << 2,
    CL_MEM_USE_HOST_PTR = 1 << 3,
    CL_MEM_ALLOC_HOST_PTR = 1 << 4,
    CL_MEM_COPY_HOST_PTR = 1 << 5,
    CL_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10,

    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_HOST_MEMORY = -6
};

#define EVENTS uint32_t, const Handle *, Handle * /* those to wait for, and the command's own */

#define OPENCL_1_FUNCTIONS(F)                                                                                          \
    F(int32_t, GetPlatformIDs, (uint32_t, Handle *, uint32_t *))                                                       \
    F(int32_t, GetPlatformInfo, (Handle, uint32_t, size_t, void *, size_t *))                                          \
    F(int32_t, GetDeviceIDs, (Handle, uint64_t, uint32_t, Handle *, uint32_t *))                                       \
    F(int32_t, GetDeviceInfo, (Handle, uint32_t, size_t, void *, size_t *))                                            \
    F(Handle, CreateContext, (const intptr_t *, uint32_t, const Handle *, void *, void *, int32_t *))                  \
    F(Handle, CreateCommandQueue, (Handle, Handle, uint64_t, int32_t *))                                               \
    F(Handle, CreateBuffer, (Handle, uint64_t, size_t, const void *, int32_t *))                                       \
    F(Handle, CreateProgramWithSource, (Handle, uint32_t, const char **, const size_t *, int32_t *))                   \
    F(Handle, CreateProgramWithBinary,                                                                                 \
      (Handle, uint32_t, const Handle *, const size_t *, const char **, int32_t *, int32_t *))                         \
    F(int32_t, BuildProgram, (Handle, uint32_t, const Handle *, const char *, void *, void *))                         \
    F(int32_t, GetProgramBuildInfo, (Handle, Handle, uint32_t, size_t, void *, size_t *))                              \
    F(Handle, CreateKernel, (Handle, const char *, int32_t *))                                                         \
    F(int32_t, SetKernelArg, (Handle, uint32_t, size_t, const void *))                                                 \
    F(int32_t, EnqueueNDRangeKernel,                                                                                  \
      (Handle, Handle, uint32_t, const size_t *, const size_t *, const size_t *, EVENTS))                              \
    F(int32_t, EnqueueReadBuffer, (Handle, Handle, uint32_t, size_t, size_t, void *, EVENTS))                          \
    F(int32_t, EnqueueWriteBuffer, (Handle, Handle, uint32_t, size_t, size_t, const void *, EVENTS))                   \
    F(int32_t, EnqueueCopyBuffer, (Handle, Handle, Handle, size_t, size_t, size_t, EVENTS))                            \
    F(void *, EnqueueMapBuffer, (Handle, Handle, uint32_t, uint64_t, size_t, size_t, EVENTS, int32_t *))               \
    F(int32_t, EnqueueUnmapMemObject, (Handle, Handle, void *, EVENTS))                                                \
    F(int32_t, GetEventInfo, (Handle, uint32_t, size_t, void *, size_t *))                                             \
    F(int32_t, WaitForEvents, (uint32_t, const Handle *))                                                              \
    F(int32_t, Flush, (Handle))                                                                                        \
    F(int32_t, Finish, (Handle))                                                                                       \
    F(int32_t, ReleaseEvent, (Handle))                                                                                 \
    F(int32_t, ReleaseKernel, (Handle))                                                                                \
    F(int32_t, ReleaseProgram, (Handle))                                                                               \
    F(int32_t, ReleaseMemObject, (Handle))                                                                             \
    F(int32_t, ReleaseCommandQueue, (Handle))                                                                          \
    F(int32_t, ReleaseContext, (Handle))

/* An older loader lacks these. */
#define OPENCL_2_FUNCTIONS(F)                                                                                          \
    F(void *, SVMAlloc, (Handle, uint64_t, size_t, uint32_t))                                                          \
    F(void, SVMFree, (Handle, void *))

#define AS_MEMBER(result, name, parameters) result(*name) parameters;
typedef struct {
    OPENCL_1_FUNCTIONS(AS_MEMBER)
    OPENCL_2_FUNCTIONS(AS_MEMBER)
} OpenCL;

#endif
