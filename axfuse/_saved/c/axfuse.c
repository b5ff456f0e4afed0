/* The functions of axfuse.h. */
#include "state.h"

#include <stdlib.h>

/* Drivers lose a little memory of their own. So the leak checker is told to watch only what this library allocates. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#define ENTER_DRIVER() __lsan_disable()
#define LEAVE_DRIVER() __lsan_enable()
#else
#define ENTER_DRIVER()
#define LEAVE_DRIVER()
#endif

#define WORTH_BORROWING (1 << 16) /* bytes, below which a copy is cheaper than a new buffer */

static const struct { const char *name; size_t size; } TYPES[] = {
    {"bool", 1},   {"int8", 1},   {"int16", 2},   {"int32", 4},    {"int64", 8},   {"uint8", 1},   {"uint16", 2},
    {"uint32", 4}, {"uint64", 8}, {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8},
};

size_t axfuse_type_size(axfuse_type type) {
    return (unsigned)type <= AXFUSE_FLOAT64 ? TYPES[type].size : 0;
}

const char *axfuse_type_name(axfuse_type type) {
    return (unsigned)type <= AXFUSE_FLOAT64 ? TYPES[type].name : "an unknown type";
}

int axfuse_create(axfuse_model **created, const axfuse_description *description, const char *weights,
                  const char *device) {
    axfuse_model *model = *created = calloc(1, sizeof *model);
    if (!model) return 1;
    if (!description || !weights) return axfuse_fail(model, "axfuse_create needs a description and a file of weights.");
    const struct axfuse_tables *tables = model->tables = description->tables;
    model->description = description;
    model->version = 1;
    model->brief = 1;
    model->draws = tables->draws_state;
#define ALLOCATED(member, count) (model->member = calloc((size_t)(count) + 1, sizeof *model->member))
    if (!(ALLOCATED(replays, tables->programs.count) && ALLOCATED(leaves, tables->leaves.count) &&
          ALLOCATED(inputs, description->input_count) && ALLOCATED(outputs, description->output_count) &&
          ALLOCATED(slots, tables->slot_count) && ALLOCATED(shapes, description->output_count * tables->greatest_rank)))
        return axfuse_fail(model, "out of memory.");
    for (int n = 0; n < tables->programs.count; n++)
        TRY(axfuse_start_replay(model, &model->replays[n], &tables->programs.at[n]));
    ENTER_DRIVER();
    model->created = !axfuse_open_weights_and_device(model, weights, device);
    LEAVE_DRIVER();
    return !model->created;
}

void axfuse_destroy(axfuse_model *model) {
    if (!model) return;
    if (model->queue) axfuse_wait(model);
    for (int n = 0; model->replays && n < model->tables->programs.count; n++)
        axfuse_end_replay(model, &model->replays[n]);
    for (int n = 0; model->leaves && n < model->tables->leaves.count; n++) {
        axfuse_release(model, &model->leaves[n].block);
        axfuse_release(model, &model->leaves[n].spare);
    }
    for (int n = 0; model->inputs && n < model->description->input_count; n++)
        axfuse_release(model, &model->inputs[n].block);
    for (int n = 0; model->outputs && n <= model->description->output_count; n++)
        axfuse_release(model, &model->outputs[n]);
    for (int n = 0; model->slots && n < model->tables->slot_count; n++) axfuse_release(model, &model->slots[n]);
    if (model->queue) model->cl.ReleaseCommandQueue(model->queue);
    if (model->context) model->cl.ReleaseContext(model->context);
    axfuse_unmap_weights(model);
    free(model->replays);
    free(model->leaves);
    free(model->inputs);
    free(model->outputs);
    free(model->slots);
    free(model->shapes);
    free(model);
}

static int overlap(const void *one, uint64_t size, const void *other, uint64_t other_size) {
    return (uintptr_t)one < (uintptr_t)other + other_size + ALIGNMENT &&
           (uintptr_t)other < (uintptr_t)one + size + ALIGNMENT;
}

/* A buffer over a large array, for a CPU to read it where it lies. OpenCL does not define buffers that overlap. */
static void borrow(axfuse_model *model, const axfuse_array *inputs, int number) {
    const axfuse_array *array = &inputs[number];
    uint64_t size = axfuse_bytes(array), lead = (uintptr_t)array->data % ALIGNMENT;
    if (!model->device.is_cpu || model->tables->needs.gpu_kernels) return;
    if (size < WORTH_BORROWING || size + lead > model->device.largest_buffer || lead % axfuse_type_size(array->type))
        return;
    for (int n = 0; n < model->description->output_count; n++)
        if (overlap(array->data, size, model->outputs[n].host, model->outputs[n].size)) return;
    for (int n = 0; n < number; n++)
        if (model->inputs[n].borrowed && overlap(array->data, size, inputs[n].data, axfuse_bytes(&inputs[n]))) return;
    const void *start = (const void *)((uintptr_t)array->data - lead);
    Input *input = &model->inputs[number];
    input->borrowed =
        model->cl.CreateBuffer(model->context, CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, size + lead, start, NULL);
    input->place = (Place){input->borrowed, lead};
}

static int place_inputs(axfuse_model *model, const axfuse_array *inputs) {
    model->input_bytes = 0;
    for (int n = 0; n < model->description->input_count; n++) {
        Input *input = &model->inputs[n];
        uint64_t size = axfuse_bytes(&inputs[n]);
        model->input_bytes += size;
        borrow(model, inputs, n);
        if (input->borrowed) continue;
        TRY(axfuse_reserve(model, &input->block, size, 1) || axfuse_upload(model, &input->block, inputs[n].data, size));
        input->place = (Place){input->block.memory, 0};
    }
    return 0;
}

static uint64_t high_word_of_product(uint64_t a, uint64_t b) {
    uint64_t a_low = a & UINT32_MAX, a_high = a >> 32, b_low = b & UINT32_MAX, b_high = b >> 32;
    uint64_t middle = a_high * b_low + (a_low * b_low >> 32);
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & UINT32_MAX)) >> 32);
}

/* One step of NumPy's generator PCG64, so that random ops draw as they do in a session with the seed 0. */
static int draw(axfuse_model *model) {
    const Wide factor = {UINT64_C(0x2360ED051FC65DA4), UINT64_C(0x4385DF649FCCF645)};
    Wide old = model->draws, step = model->tables->draws_increment;
    uint64_t low = old.low * factor.low + step.low;
    uint64_t high = high_word_of_product(old.low, factor.low) + old.low * factor.high + old.high * factor.low;
    high += step.high + (low < step.low);
    uint64_t mixed = high ^ low, turn = high >> 58, bits = mixed >> turn | mixed << (64 - turn) % 64;
    model->draws = (Wide){high, low};
    model->version++;
    TRY(axfuse_load_leaf(model, model->tables->draws, VARIABLE));
    return axfuse_upload(model, &model->leaves[model->tables->draws].block, &bits, sizeof bits);
}

static void describe_outputs(axfuse_model *model, const Replay *replay, axfuse_array *outputs) {
    int count = model->description->output_count, room = model->tables->greatest_rank;
    int64_t *shape = model->shapes;
    for (int n = 0; n < count; n++, shape += room) {
        const Buffer *buffer = &replay->program->buffers.at[replay->program->outputs.at[n]];
        for (int axis = 0; axis < buffer->shape.count; axis++) shape[axis] = replay->values[buffer->shape.at[axis]];
        outputs[n] = (axfuse_array){buffer->type, buffer->shape.count, shape, model->outputs[n].host};
    }
}

int axfuse_run(axfuse_model *model, const axfuse_array *inputs, axfuse_array *outputs) {
    Replay *replay = NULL;
    if (!model || !model->created) return 1;
    if ((!inputs && model->description->input_count) || (!outputs && model->description->output_count))
        return axfuse_fail(model, "axfuse_run needs an array for each input and each output.");
    *model->error = 0;
    ENTER_DRIVER();
    int failed = axfuse_check_inputs(model, inputs) || place_inputs(model, inputs) ||
                 (model->tables->draws >= 0 && draw(model)) || axfuse_choose(model, inputs, &replay) ||
                 axfuse_replay(model, replay);
    LEAVE_DRIVER();
    if (failed) model->cl.Finish(model->queue);
    for (int n = 0; n < model->description->input_count; n++) {
        if (model->inputs[n].borrowed) model->cl.ReleaseMemObject(model->inputs[n].borrowed);
        model->inputs[n].borrowed = NULL;
    }
    if (failed) return 1;
    describe_outputs(model, replay, outputs);
    *model->error = 0;
    return 0;
}
