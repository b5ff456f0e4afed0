/* A program's sizes, worked out from its lengths. What would overflow stays at the end of the range. */
#include "state.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t sum(int64_t left, int64_t right) {
    if (right > 0 ? left > INT64_MAX - right : left < -INT64_MAX - right) return right > 0 ? INT64_MAX : -INT64_MAX;
    return left + right;
}

int64_t axfuse_product(int64_t left, int64_t right) {
    if (right && llabs(left) > INT64_MAX / llabs(right)) return (left < 0) == (right < 0) ? INT64_MAX : -INT64_MAX;
    return left * right;
}

static int64_t shift(int64_t divisor, int64_t bits) {
    for (int64_t rest = divisor > 0 ? divisor - 1 : 0; rest; rest >>= 1) bits++;
    return bits;
}

/* 2 to the power of the shift, over the divisor, rounded up. The power may not fit a word, so this is long division. */
static int64_t reciprocal(int64_t divisor, int64_t bits) {
    int64_t power = shift(divisor, bits), done = power < 63 ? power : 63;
    uint64_t by = (uint64_t)divisor, quotient = (UINT64_C(1) << done) / by, rest = (UINT64_C(1) << done) % by;
    for (; done < power; done++) {
        quotient = 2 * quotient + (2 * rest >= by);
        rest = 2 * rest % by;
    }
    return (int64_t)(quotient + (rest != 0));
}

static int64_t result_of(Operation operation, int64_t left, int64_t right) {
    switch (operation) {
    case ADD: return sum(left, right);
    case MULTIPLY: return axfuse_product(left, right);
    case DIVIDE: return right ? left / right - (left % right && (left < 0) != (right < 0)) : 0;
    case LEAST: return left < right ? left : right;
    case GREATEST: return left > right ? left : right;
    case DIFFER: return left != right;
    case RECIPROCAL: return left > 0 ? reciprocal(left, right) : 0;
    case SHIFT: return shift(left, right);
    }
    return 0;
}

void axfuse_compute(int64_t *values, Scalars scalars) {
    EACH(Scalar, each, scalars)
        values[each->result] = result_of(each->operation, values[each->left], values[each->right]);
}

static const Check *first_failure(const int64_t *values, Checks checks) {
    EACH(Check, check, checks) {
        int64_t left = values[check->left], right = values[check->right];
        if (check->at_least ? left < right : left != right) return check;
    }
    return NULL;
}

int axfuse_hold(const int64_t *values, Checks checks) {
    return !first_failure(values, checks);
}

int axfuse_require(axfuse_model *model, const int64_t *values, Checks checks) {
    const Check *check = first_failure(values, checks);
    char text[sizeof model->error];
    size_t length = 0;
    if (!check) return 0;
    for (const char *rest = check->message; *rest && length + 24 < sizeof text; rest++) {
        int is_left = !strncmp(rest, "{left}", 6);
        if (is_left || !strncmp(rest, "{right}", 7)) {
            length += (size_t)sprintf(text + length, "%" PRId64, values[is_left ? check->left : check->right]);
            rest = strchr(rest, '}');
        } else {
            text[length++] = *rest;
        }
    }
    return axfuse_fail(model, "%.*s", (int)length, text);
}
