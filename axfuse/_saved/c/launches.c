/* Building a program's kernels, launching them, and waiting for them. */
#include "state.h"

#include <sched.h>
#include <stdlib.h>
#include <time.h>

#define POLLING_SECONDS 1e-4
#define PART_SECONDS 0.1 /* of a launch under a watchdog */
#define GROWTH 4         /* from one timed part to the next, and the groups of the first for each compute unit */

double axfuse_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int32_t build(axfuse_model *model, Handle program) {
    return model->cl.BuildProgram(program, 1, &model->device.id, model->device.options, NULL, NULL);
}

static Handle from_binary(axfuse_model *model, Span binary) {
    const char *data = model->file + binary.start;
    size_t size = binary.size;
    if (!size || !model->device.takes_binaries) return NULL;
    Handle program = model->cl.CreateProgramWithBinary(model->context, 1, &model->device.id, &size, &data, NULL, NULL);
    if (!program || !build(model, program)) return program;
    model->cl.ReleaseProgram(program);
    return NULL;
}

static int from_source(axfuse_model *model, Span source, Handle *built) {
    const OpenCL *cl = &model->cl;
    const char *text = model->file + source.start;
    size_t size = source.size;
    int32_t status;
    if (!size)
        return axfuse_fail(model, "the model runs only with the driver that built it. Compile it on this machine.");
    Handle program = cl->CreateProgramWithSource(model->context, 1, &text, &size, &status);
    TRY(axfuse_check(model, status, "building kernels"));
    if (!build(model, program)) {
        *built = program;
        return 0;
    }
    char *log = cl->GetProgramBuildInfo(program, model->device.id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size)
                    ? NULL
                    : calloc(size + 1, 1);
    if (log) cl->GetProgramBuildInfo(program, model->device.id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    axfuse_fail(model, "%s could not build a kernel. %s", model->device.name, log ? log : "");
    free(log);
    cl->ReleaseProgram(program);
    return 1;
}

int axfuse_load_kernels(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    for (int n = 0; n < program->builds.count; n++)
        if (!replay->builds[n] && !(replay->builds[n] = from_binary(model, program->builds.at[n].binary)))
            TRY(from_source(model, program->builds.at[n].source, &replay->builds[n]));
    for (int n = 0; n < program->kernels.count; n++) {
        const Kernel *kernel = &program->kernels.at[n];
        int32_t status = 0;
        if (!replay->kernels[n])
            replay->kernels[n] = model->cl.CreateKernel(replay->builds[kernel->build], kernel->entry_point, &status);
        TRY(axfuse_check(model, status, "loading a kernel"));
    }
    return 0;
}

static int32_t set_argument(const OpenCL *cl, const Replay *replay, Handle kernel, uint32_t at, char kind,
                            int argument) {
    if (kind == 'r' || kind == 'w')
        return cl->SetKernelArg(kernel, at, sizeof(Handle), &replay->places[argument].memory);
    if (kind == 's') {
        uint64_t start = replay->places[argument].offset / axfuse_type_size(replay->program->buffers.at[argument].type);
        return cl->SetKernelArg(kernel, at, sizeof start, &start);
    }
    uint32_t narrow = (uint32_t)replay->values[argument];
    if (kind == 'l') return cl->SetKernelArg(kernel, at, sizeof(int64_t), &replay->values[argument]);
    return cl->SetKernelArg(kernel, at, sizeof narrow, &narrow);
}

static int enqueue(axfuse_model *model, Handle kernel, size_t group_size, size_t first, size_t groups) {
    size_t offset = first * group_size, items = groups * group_size;
    if (model->latest) model->cl.ReleaseEvent(model->latest);
    model->latest = NULL;
    model->brief &= items == 1;
    int32_t status = model->cl.EnqueueNDRangeKernel(model->queue, kernel, 1, offset ? &offset : NULL, &items,
                                                    &group_size, 0, NULL, model->brief ? &model->latest : NULL);
    return axfuse_check(model, status, "launching a kernel");
}

/* Runs a launch in parts that grow, to learn how many groups a part may have before the system would reset the GPU. */
static int timed(axfuse_model *model, Handle kernel, size_t group_size, size_t groups, size_t *in_time) {
    size_t units = model->device.units, part = GROWTH * units;
    TRY(axfuse_wait(model));
    double start = axfuse_seconds();
    for (size_t done = 0; done < groups; part = *in_time < GROWTH * part ? *in_time : GROWTH * part) {
        part = part < groups - done ? part : groups - done;
        TRY(enqueue(model, kernel, group_size, done, part) || axfuse_wait(model));
        done += part;
        *in_time = (size_t)((double)done * PART_SECONDS / (axfuse_seconds() - start + 1e-9));
        *in_time = *in_time > units ? *in_time : units;
    }
    return 0;
}

int axfuse_launch(axfuse_model *model, Replay *replay, const Launch *launch) {
    const Kernel *code = &replay->program->kernels.at[launch->kernel];
    Handle kernel = replay->kernels[launch->kernel];
    size_t groups = (size_t)replay->values[launch->work_items] / code->group_size;
    uint32_t at = 0;
    int32_t status = 0;
    if (!groups) return 0;
    for (; code->parameters[at] && !status; at++)
        status = set_argument(&model->cl, replay, kernel, at, code->parameters[at], launch->arguments.at[at]);
    if (!status && code->selector >= 0)
        status = model->cl.SetKernelArg(kernel, at, sizeof code->selector, &code->selector);
    TRY(axfuse_check(model, status, "setting a kernel's arguments"));
    if (!model->tables->needs.watchdog) return enqueue(model, kernel, code->group_size, 0, groups);

    size_t *part = &replay->groups_in_a_part[launch->number];
    if (!*part) return timed(model, kernel, code->group_size, groups, part);
    for (size_t first = 0; first < groups; first += *part) {
        if (first) model->cl.Flush(model->queue); /* or the driver may hand both parts to the GPU as one */
        TRY(enqueue(model, kernel, code->group_size, first, *part < groups - first ? *part : groups - first));
    }
    return 0;
}

/* Waking a thread that slept takes as long as a brief program does, so that is polled for at first. */
int axfuse_wait(axfuse_model *model) {
    const OpenCL *cl = &model->cl;
    int32_t status, state = 1;
    if (model->brief && model->latest) {
        cl->Flush(model->queue);
        for (double deadline = axfuse_seconds() + POLLING_SECONDS; axfuse_seconds() < deadline; sched_yield())
            if (cl->GetEventInfo(model->latest, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL) ||
                state <= 0)
                break;
        status = cl->WaitForEvents(1, &model->latest);
    } else {
        status = cl->Finish(model->queue);
    }
    if (model->latest) cl->ReleaseEvent(model->latest);
    model->latest = NULL;
    model->brief = 1;
    return axfuse_check(model, status, "running kernels");
}
