/* Giving a program's buffers their memory, and running its steps. */
#include "state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_QUEUED 1024 /* trips of a loop, which bounds the queue's memory */

static int run_steps(axfuse_model *model, Replay *replay, Steps steps);

static uint64_t size_of(const Replay *replay, int buffer) {
    return (uint64_t)replay->values[replay->program->buffers.at[buffer].size];
}

static Place start_of(const Block *block) {
    return (Place){block->memory, 0};
}

int axfuse_start_replay(axfuse_model *model, Replay *replay, const Program *program) {
#define ALLOCATED(member, count) (replay->member = calloc((size_t)(count) + 1, sizeof *replay->member))
    replay->program = program;
    if (ALLOCATED(values, program->values.count) && ALLOCATED(places, program->buffers.count) &&
        ALLOCATED(own, program->buffers.count) && ALLOCATED(builds, program->builds.count) &&
        ALLOCATED(kernels, program->kernels.count) && ALLOCATED(groups_in_a_part, program->launch_count))
        return 0;
    return axfuse_fail(model, "out of memory.");
}

void axfuse_end_replay(axfuse_model *model, Replay *replay) {
    for (int n = 0; replay->own && n < replay->program->buffers.count; n++) axfuse_release(model, &replay->own[n]);
    for (int n = 0; replay->kernels && n < replay->program->kernels.count; n++)
        if (replay->kernels[n]) model->cl.ReleaseKernel(replay->kernels[n]);
    for (int n = 0; replay->builds && n < replay->program->builds.count; n++)
        if (replay->builds[n]) model->cl.ReleaseProgram(replay->builds[n]);
    free(replay->values);
    free(replay->places);
    free(replay->own);
    free(replay->builds);
    free(replay->kernels);
    free(replay->groups_in_a_part);
}

/* A CPU reads a constant where it lies in the file. */
int axfuse_load_leaf(axfuse_model *model, int number, Role role) {
    Block *block = &model->leaves[number].block;
    Span span = model->tables->leaves.at[number];
    const char *data = model->file + span.start;
    if (!block->memory && role == CONSTANT && model->device.is_cpu && span.size)
        block->memory =
            model->cl.CreateBuffer(model->context, CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, span.size, data, NULL);
    if (block->memory) return 0;
    TRY(axfuse_reserve(model, block, span.size, 0));
    if (!axfuse_upload(model, block, data, span.size)) return 0;
    axfuse_release(model, block);
    return 1;
}

static int load(axfuse_model *model, Replay *replay) {
    TRY(axfuse_load_kernels(model, replay));
    for (int n = 0; n < replay->program->buffers.count; n++) {
        const Buffer *buffer = &replay->program->buffers.at[n];
        int zeroed = buffer->role == ZEROS || buffer->role == FAULTS;
        if (buffer->role == CONSTANT || buffer->role == VARIABLE)
            TRY(axfuse_load_leaf(model, buffer->place, buffer->role));
        if (zeroed || buffer->role == PREPARED) TRY(axfuse_reserve(model, &replay->own[n], size_of(replay, n), zeroed));
        if (zeroed) TRY(axfuse_clear(model, &replay->own[n]));
        replay->places[n] = start_of(&replay->own[n]);
    }
    if (!model->device.is_cpu) axfuse_let_pages_go(model);
    replay->loaded = 1;
    return 0;
}

/* Those in the slots whose sizes are known so far. */
static int place_temporaries(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    for (int n = 0; n < program->slots.count; n++) {
        int64_t size = replay->values[program->slots.at[n]];
        if (size != UNKNOWN) TRY(axfuse_reserve(model, &model->slots[n], (uint64_t)size, 0));
    }
    EACH(Buffer, buffer, program->buffers)
        if (buffer->role == TEMPORARY)
            replay->places[buffer - program->buffers.at] = (Place){model->slots[buffer->place].memory, buffer->offset};
    return 0;
}

static int place_buffers(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    EACH(Buffer, buffer, program->buffers)
        if (buffer->role == CONSTANT || buffer->role == VARIABLE)
            replay->places[buffer - program->buffers.at] = start_of(&model->leaves[buffer->place].block);
    for (int n = 0; n < program->inputs.count; n++) replay->places[program->inputs.at[n]] = model->inputs[n].place;
    for (int n = 0; n < program->outputs.count; n++) {
        int number = program->outputs.at[n];
        if (program->buffers.at[number].role == TEMPORARY) continue;
        TRY(axfuse_reserve(model, &model->outputs[n], size_of(replay, number), 1));
        replay->places[number] = start_of(&model->outputs[n]);
    }
    EACH(Update, update, program->updates) {
        Leaf *leaf = &model->leaves[update->leaf];
        TRY(axfuse_load_leaf(model, update->leaf, VARIABLE));
        if (!update->in_place) TRY(axfuse_reserve(model, &leaf->spare, size_of(replay, update->buffer), 0));
        replay->places[update->buffer] = start_of(update->in_place ? &leaf->block : &leaf->spare);
    }
    return place_temporaries(model, replay);
}

/* Waits for the device, and fails if a kernel has met an index out of range. */
static int finish(axfuse_model *model, Replay *replay) {
    Block *faults = replay->own;
    if (replay->program->lookups.count) TRY(axfuse_start_download(model, faults, size_of(replay, 0)));
    TRY(axfuse_wait(model));
    for (int n = 0; n < replay->program->lookups.count; n++) {
        const Lookup *lookup = &replay->program->lookups.at[n];
        const int64_t *fault = (const int64_t *)(void *)faults->host + 2 * n;
        if (fault[0])
            return axfuse_fail(model, "index %" PRId64 " is out of range on \"%s\", which has length %" PRId64
                               ". The op was made at %s.", fault[1], lookup->axis, replay->values[lookup->length],
                               lookup->origin);
    }
    return 0;
}

static int read_integer(axfuse_model *model, Place place, axfuse_type type, int64_t *value) {
    uint64_t bits = 0, sign = UINT64_C(1) << (8 * axfuse_type_size(type) - 1);
    TRY(axfuse_read(model, place, &bits, axfuse_type_size(type)));
    if (type >= AXFUSE_INT8 && type <= AXFUSE_INT64 && bits & sign) {
        uint64_t magnitude = 2 * sign - bits;
        *value = magnitude > INT64_MAX ? -INT64_MAX : -(int64_t)magnitude;
    } else {
        *value = bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
    }
    return 0;
}

static int measure(axfuse_model *model, Replay *replay, const Measure *step) {
    EACH(Measured, length, step->lengths) {
        axfuse_type type = replay->program->buffers.at[length->buffer].type;
        TRY(read_integer(model, replay->places[length->buffer], type, &replay->values[length->scalar]));
    }
    axfuse_compute(replay->values, step->scalars);
    return axfuse_require(model, replay->values, step->checks) || finish(model, replay) ||
           place_temporaries(model, replay);
}

/* Each carry's next value becomes its current one. */
static void hand_over(Place *places, const Loop *loop) {
    EACH(Carry, carry, loop->carries) EACH(int, alias, carry->current) places[*alias] = places[carry->next];
}

static int run_loop(axfuse_model *model, Replay *replay, const Loop *loop) {
    Place *places = replay->places;
    int64_t limit = replay->values[loop->limit], goes_on = 1;
    EACH(Carry, carry, loop->carries) places[carry->next] = places[carry->first];
    hand_over(places, loop);
    for (int64_t turn = 0; turn < limit; turn++) {
        if (loop->guarded) TRY(read_integer(model, places[loop->carries.at[0].next], AXFUSE_BOOL, &goes_on));
        if (!goes_on) break;
        uint64_t position = (uint64_t)(replay->values[loop->trip] = loop->reverse ? limit - 1 - turn : turn);
        axfuse_compute(replay->values, loop->scalars);
        EACH(Carry, carry, loop->carries)
            places[carry->next] =
                (Place){places[carry->halves].memory, turn % 2 ? size_of(replay, carry->halves) / 2 : 0};
        EACH(Stack, stack, loop->stacks)
            places[stack->row] = (Place){places[stack->whole].memory, position * size_of(replay, stack->row)};
        TRY(run_steps(model, replay, loop->steps));
        hand_over(places, loop);
        if (turn % MOST_QUEUED == MOST_QUEUED - 1) TRY(axfuse_wait(model));
    }
    return 0;
}

static int run_steps(axfuse_model *model, Replay *replay, Steps steps) {
    EACH(Step, step, steps) {
        if (step->kind == LAUNCH) TRY(axfuse_launch(model, replay, step->details));
        if (step->kind == MEASURE) TRY(measure(model, replay, step->details));
        if (step->kind == LOOP) TRY(run_loop(model, replay, step->details));
    }
    return 0;
}

/* An output whose size the data decides is computed among the temporaries. */
static int fetch_outputs(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    for (int n = 0; n < program->outputs.count; n++) {
        int number = program->outputs.at[n];
        uint64_t size = size_of(replay, number);
        Block *block = &model->outputs[n];
        TRY(axfuse_reserve(model, block, size, 1));
        if (program->buffers.at[number].role == TEMPORARY && size) {
            Place from = replay->places[number];
            model->brief = 0;
            int32_t status = model->cl.EnqueueCopyBuffer(model->queue, from.memory, block->memory, from.offset, 0, size,
                                                         0, NULL, NULL);
            TRY(axfuse_check(model, status, "copying an output"));
        }
        TRY(axfuse_start_download(model, block, size));
    }
    return finish(model, replay);
}

static int commit(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    EACH(Update, update, program->updates) {
        Leaf *leaf = &model->leaves[update->leaf];
        if (!update->in_place) *leaf = (Leaf){leaf->spare, leaf->block};
        model->version++;
    }
    return program->commit.count && (run_steps(model, replay, program->commit) || axfuse_wait(model));
}

static int run_program(axfuse_model *model, Replay *replay) {
    const Program *program = replay->program;
    if (!replay->loaded) TRY(load(model, replay));
    TRY(place_buffers(model, replay));
    if (model->input_bytes > replay->timed_bytes + replay->timed_bytes / 2) {
        memset(replay->groups_in_a_part, 0, (size_t)program->launch_count * sizeof *replay->groups_in_a_part);
        replay->timed_bytes = model->input_bytes;
    }
    if (!replay->prepared_at || (program->setup_reads_variables && replay->prepared_at != model->version)) {
        TRY(run_steps(model, replay, program->setup));
        replay->prepared_at = model->version;
    }
    return run_steps(model, replay, program->steps) || fetch_outputs(model, replay) || commit(model, replay);
}

/* Its values are those for the inputs, which are on the device. Its outputs are left in the model's blocks. */
int axfuse_replay(axfuse_model *model, Replay *replay) {
    if (!run_program(model, replay)) return 0;
    model->cl.Finish(model->queue);
    if (replay->loaded && replay->program->lookups.count) axfuse_clear(model, replay->own);
    replay->prepared_at = 0;
    return 1;
}
