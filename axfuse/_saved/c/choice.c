/* Checking a run's inputs, and choosing the program that answers it. */
#include "state.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define LONGEST_SHAPES 400 /* characters in a message */

uint64_t axfuse_bytes(const axfuse_array *array) {
    int64_t size = (int64_t)axfuse_type_size(array->type);
    for (int axis = 0; axis < array->rank; axis++) size = axfuse_product(size, array->shape[axis]);
    return (uint64_t)size;
}

/* Adds to the text. `open` stands for a negative length. */
static char *with_shape(char text[LONGEST_SHAPES], int rank, const int64_t *shape, const char *open) {
    size_t length = strlen(text);
    for (int axis = -1; axis <= rank && length + 32 < LONGEST_SHAPES; axis++, length = strlen(text)) {
        const char *comma = axis > 0 ? ", " : "";
        if (axis < 0 || axis == rank) strcpy(text + length, axis >= 0 ? ")" : length ? ", (" : "(");
        else if (shape[axis] < 0 && open) sprintf(text + length, "%s%.1s", comma, open);
        else sprintf(text + length, "%s%" PRId64, comma, shape[axis]);
    }
    return text;
}

static int check_input(axfuse_model *model, const axfuse_port *port, const axfuse_array *array) {
    char declared[LONGEST_SHAPES] = "", given[LONGEST_SHAPES] = "";
    int fits = 1;
    if (array->type != port->type)
        return axfuse_fail(model, "input \"%s\" takes %s, but got %s.", port->name, axfuse_type_name(port->type),
                           axfuse_type_name(array->type));
    if (array->rank != port->rank)
        return axfuse_fail(model, "input \"%s\" has the shape %s, but got an array with %d axes.", port->name,
                           with_shape(declared, port->rank, port->shape, "?"), array->rank);
    if (array->rank && !array->shape) return axfuse_fail(model, "the shape of input \"%s\" is NULL.", port->name);
    for (int axis = 0; axis < port->rank; axis++)
        fits &= port->shape[axis] < 0 ? array->shape[axis] >= 0 : array->shape[axis] == port->shape[axis];
    if (!fits)
        return axfuse_fail(model, "input \"%s\" has the shape %s, but got an array of shape %s.", port->name,
                           with_shape(declared, port->rank, port->shape, "?"),
                           with_shape(given, array->rank, array->shape, NULL));
    return !array->data && axfuse_bytes(array) && axfuse_fail(model, "the data of input \"%s\" is NULL.", port->name);
}

int axfuse_check_inputs(axfuse_model *model, const axfuse_array *inputs) {
    for (int n = 0; n < model->description->input_count; n++)
        TRY(check_input(model, &model->description->inputs[n], &inputs[n]));
    return 0;
}

static int refuse(axfuse_model *model, const axfuse_array *inputs, const char *format) {
    char shapes[LONGEST_SHAPES] = "";
    for (int n = 0; n < model->description->input_count; n++) with_shape(shapes, inputs[n].rank, inputs[n].shape, NULL);
    return axfuse_fail(model, format, shapes);
}

/* Whether each length of each input is as these values have it, or is not known to them. */
static int agrees(const Program *program, const int64_t *values, const axfuse_array *inputs) {
    for (int n = 0; n < program->inputs.count; n++) {
        Numbers shape = program->buffers.at[program->inputs.at[n]].shape;
        for (int axis = 0; axis < shape.count; axis++)
            if (values[shape.at[axis]] != UNKNOWN && values[shape.at[axis]] != inputs[n].shape[axis]) return 0;
    }
    return 1;
}

/* Works out its values, too. Where they show that the inputs are wrong, the model's error says so. */
static int serves(axfuse_model *model, Replay *replay, const axfuse_array *inputs) {
    const Program *program = replay->program;
    int64_t *values = memcpy(replay->values, program->values.at, (size_t)program->values.count * sizeof *values);
    if (!agrees(program, values, inputs)) return 0;
    EACH(Length, length, program->lengths) values[length->scalar] = inputs[length->input].shape[length->axis];
    axfuse_compute(values, program->scalars);
    if (!axfuse_hold(values, program->assumptions) || axfuse_require(model, values, program->checks)) return 0;
    return agrees(program, values, inputs) || !refuse(model, inputs, "the inputs' lengths do not agree: %s.");
}

static int prefers(const Variant *variant, const axfuse_array *inputs) {
    EACH(Limit, limit, variant->limits) {
        int64_t size = 1;
        EACH(int, axis, limit->axes) size = axfuse_product(size, inputs[limit->input].shape[*axis]);
        if (size >= limit->below) return 0;
    }
    return 1;
}

/* Whether the values on which a variant was specialised are those of this run. Some take a program to compute. */
static int test_conditions(axfuse_model *model, const Variant *variant, const axfuse_array *inputs, int *hold) {
    *hold = 1;
    EACH(Condition, condition, variant->conditions) {
        const void *data;
        uint64_t size;
        if (condition->program < 0) {
            data = model->inputs[condition->input].block.host;
            data = model->inputs[condition->input].borrowed ? inputs[condition->input].data : data;
            size = axfuse_bytes(&inputs[condition->input]);
        } else {
            Replay *probe = &model->replays[condition->program];
            if (!(*hold = serves(model, probe, inputs))) return 0;
            TRY(axfuse_replay(model, probe));
            data = model->outputs[0].host;
            size = (uint64_t)probe->values[probe->program->buffers.at[probe->program->outputs.at[0]].size];
        }
        *hold = size == condition->value.size && !memcmp(data, model->file + condition->value.start, size);
        if (!*hold) return 0;
    }
    return 0;
}

/* The first variant that is right for the inputs, among those that are fastest for them and then among the rest. */
int axfuse_choose(axfuse_model *model, const axfuse_array *inputs, Replay **chosen) {
    int some_fit = 0, hold;
    for (int preferred = 1; preferred >= 0; preferred--) {
        EACH(Variant, variant, model->tables->variants) {
            *chosen = &model->replays[variant->program];
            if (prefers(variant, inputs) != preferred || !serves(model, *chosen, inputs)) continue;
            some_fit = 1;
            TRY(test_conditions(model, variant, inputs, &hold));
            if (hold) return 0;
        }
    }
    if (some_fit)
        return axfuse_fail(model, "the model was compiled for other values of the inputs, on which its branches or "
                           "shapes depend. Compile it again with these inputs as --input.");
    return *model->error || refuse(model, inputs, "the model has no program for inputs of the shapes %s. Compile it "
                                   "again with these as --shape.");
}
