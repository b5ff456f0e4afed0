/* The text that says why a call failed. */
#include "state.h"

#include <stdarg.h>
#include <stdio.h>

int axfuse_fail(axfuse_model *model, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(model->error, sizeof model->error, format, arguments);
    va_end(arguments);
    for (char *letter = model->error; *letter; letter++)
        if (*letter == '\n') *letter = ' ';
    return 1;
}

int axfuse_check(axfuse_model *model, int32_t status, const char *doing) {
    if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY)
        return axfuse_fail(model, "out of memory on %s while %s.", model->device.name, doing);
    return status && axfuse_fail(model, "%s failed while %s: OpenCL error %d.", model->device.name, doing, (int)status);
}

const char *axfuse_error(const axfuse_model *model) {
    return model ? model->error : "out of memory.";
}
