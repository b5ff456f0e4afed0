// A compute unit of an NVIDIA GPU, on one thread of an x86-64 host. Each work-item is a fibre that runs until it waits.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

typedef uint32_t u32;
typedef uint64_t u64;
enum { MOST_ITEMS = 1024, STACK_BYTES = 1 << 17, FIRST_LOCAL = 1024 + 64, LOCAL_BYTES = 227 * 1024 };

// At a fixed address, so that a built kernel serves every process. Local addresses are the low halves of these.
static struct {
    u32 local_id, group_id, local_end;
    void *functions[64];
} *const unit = (void *)BASE;
#define LOCAL ((char *)BASE)

typedef struct { u32 arrived, phase; u64 *operands[32]; } Meeting;
static struct { void *stack; const u32 *awaited; u32 seen, ended; } items[MOST_ITEMS];
static Meeting warps[MOST_ITEMS / 32], barriers[16];
static u32 living, living_in_warp[MOST_ITEMS / 32];
static char stacks[MOST_ITEMS][STACK_BYTES] __attribute__((aligned(64)));
static void *scheduler, (*body)(void *), *arguments;
char fault[200];

void change_stack(void **from, void *to);
__asm__(".text\n.hidden change_stack\n.globl change_stack\nchange_stack:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

static void leave(void) { change_stack(&items[unit->local_id].stack, scheduler); }

static void require(int condition, const char *otherwise) {
    if (condition) return;
    snprintf(fault, sizeof fault, "%s (work-item %u of work-group %u)", otherwise, unit->local_id, unit->group_id);
    leave();
}

static void await_change(const u32 *word) {
    items[unit->local_id].awaited = word, items[unit->local_id].seen = *word;
    leave();
}

static void release(Meeting *meeting) { meeting->arrived = 0, meeting->phase++; }

static void run_item(void) {
    body(arguments);
    items[unit->local_id].ended = 1, living--, living_in_warp[unit->local_id / 32]--;
    if (living && barriers[0].arrived == living) release(barriers);
    leave();
}

static void run_group(u32 size) {
    memset(warps, 0, (size + 31) / 32 * sizeof *warps), memset(barriers, 0, sizeof barriers);
    memset(living_in_warp, 0, sizeof living_in_warp);
    memset(LOCAL + FIRST_LOCAL, 255, unit->local_end - FIRST_LOCAL);  // NaN in every type
    for (u32 item = 0; item < size; item++) {
        void **top = (void **)(stacks[item] + STACK_BYTES - item % 64 * 64) - 2;
        *top = run_item;
        items[item].stack = top - 6, items[item].awaited = 0, items[item].ended = 0, living_in_warp[item / 32]++;
    }
    for (living = size; living && !*fault;) {
        int moved = 0;
        for (u32 turn = 0; turn < size && !*fault; turn++) {
            // Each order shows other races.
            const u32 item = unit->group_id % 2 ? size - 1 - turn : turn;
            if (items[item].ended || (items[item].awaited && *items[item].awaited == items[item].seen)) continue;
            unit->local_id = item, moved = 1;
            change_stack(&scheduler, items[item].stack);
        }
        if (!moved) snprintf(fault, sizeof fault, "work-group %u waits for ever", unit->group_id);
    }
}

// The operands of each function below come in `r`, in the instruction's order, and its results go there.

void launch(u64 *r) {
    body = (void (*)(void *))r[0], arguments = (void *)r[1], unit->local_end = FIRST_LOCAL;
    for (unit->group_id = 0; unit->group_id < r[2] && !*fault; unit->group_id++) run_group(r[3]);
}

void allocate(u64 *r) {
    const u32 start = r[0] ? (r[0] + 63) / 64 * 64 : FIRST_LOCAL, end = start + r[1];
    require(end <= FIRST_LOCAL + LOCAL_BYTES, "too much local memory");
    if (end > unit->local_end) memset(LOCAL + unit->local_end, 255, end - unit->local_end), unit->local_end = end;
    r[0] = end, r[1] = BASE + start;
}

void trap(u64 *r) { require(0, "trap"); }

void let_others_run(u64 *r) { items[unit->local_id].awaited = 0, leave(); }

void barrier(u64 *r) {
    require(r[0] < 16 && r[1] % 32 == 0, "no such barrier");
    Meeting *meeting = barriers + r[0];
    if (++meeting->arrived == (r[1] ? r[1] : living)) release(meeting);
    else await_change(&meeting->phase);
}

void pass_barrier(u64 *r) {
    require(r[0] < 16 && r[1] % 32 == 0, "no such barrier");
    if (++barriers[r[0]].arrived == r[1]) release(barriers + r[0]);
}

// The last of a warp to arrive gets the operands of all, and works for them.
static u64 **whole_warp(u64 *r) {
    Meeting *meeting = warps + unit->local_id / 32;
    require(living_in_warp[unit->local_id / 32] == 32, "a warp's instruction misses work-items");
    meeting->operands[unit->local_id % 32] = r;
    if (++meeting->arrived < 32) return await_change(&meeting->phase), (u64 **)0;
    return release(meeting), meeting->operands;
}
#define FOR_THE_WARP(all) u64 **all = whole_warp(r); if (!all) return
#define EACH_LANE for (int lane = 0; lane < 32; lane++)

void warp_barrier(u64 *r) { whole_warp(r); }
void shuffle_index(u64 *r) { FOR_THE_WARP(all); EACH_LANE all[lane][0] = all[all[lane][2] & 31][1]; }
void shuffle_butterfly(u64 *r) { FOR_THE_WARP(all); EACH_LANE all[lane][0] = all[(lane ^ all[lane][2]) & 31][1]; }

void ballot(u64 *r) {
    FOR_THE_WARP(all);
    u32 votes = 0;
    EACH_LANE votes |= (u32)all[lane][1] << lane;
    EACH_LANE all[lane][0] = votes;
}

// Memory

static char *local_at(u64 address, u32 bytes) {
    require(address % bytes == 0, "a misaligned local address");
    require(address >= FIRST_LOCAL && address + bytes <= unit->local_end, "a local address out of range");
    return LOCAL + address;
}

static char *global_at(u64 address, u32 bytes) {
    require(address % bytes == 0, "a misaligned global address");
    return (char *)address;
}

// So many bytes that belong to one statement. They start as zeros.
void own_memory(u64 *r) {
    static struct { u64 mark; void *bytes; } owned[1 << 16];
    u32 at = r[1] % 65521;
    while (owned[at].bytes && owned[at].mark != r[1]) at++;
    if (!owned[at].bytes) owned[at].bytes = mmap(0, r[0], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    owned[at].mark = r[1], r[0] = (u64)owned[at].bytes;
}

// These start with: whether it is local, the bytes of an element, and the elements.
void load(u64 *r) {
    const char *from = (r[0] ? local_at : global_at)(r[3 + r[2]], r[1] * r[2]);
    for (u32 i = 0; i < r[2]; i++) r[3 + i] = 0, memcpy(r + 3 + i, from + i * r[1], r[1]);
}

void store(u64 *r) {
    char *to = (r[0] ? local_at : global_at)(r[3], r[1] * r[2]);
    for (u32 i = 0; i < r[2]; i++) memcpy(to + i * r[1], r + 4 + i, r[1]);
}

void copy_chunk(u64 *r) {
    require(r[3] <= r[2], "a chunk is too long");
    memset(local_at(r[0], r[2]), 0, r[2]);
    if (r[3]) memcpy(local_at(r[0], r[2]), global_at(r[1], r[2]), r[3]);
}

void load_matrices(u64 *r) {
    FOR_THE_WARP(all);
    const uint16_t *rows[32];
    EACH_LANE rows[lane] = (uint16_t *)local_at(all[lane][5], 16);
    for (int matrix = 0; matrix < 4; matrix++) EACH_LANE {
        const uint16_t **own = rows + 8 * matrix;
        const int line = lane / 4, pair = lane % 4 * 2;
        all[lane][1 + matrix] = r[0] ? own[pair][line] | (u32)own[pair + 1][line] << 16 : *(u32 *)(own[line] + pair);
    }
}

void store_matrices(u64 *r) {
    FOR_THE_WARP(all);
    for (int matrix = 0; matrix < 4; matrix++) EACH_LANE {
        ((u32 *)local_at(all[8 * matrix + lane / 4][0], 16))[lane % 4] = all[lane][1 + matrix];
    }
}

// Hopper's barriers, which count arrivals and bytes

typedef struct { u32 phase; int bytes : 22; unsigned pending : 5, arrivals : 5; } Barrier;

static void settle(Barrier *b) {
    if (!b->pending && !b->bytes) b->pending = b->arrivals, b->phase++;
}

void make_barrier(u64 *r) {
    require(r[1] < 32, "the simulator's barriers count up to 31");
    *(Barrier *)local_at(r[0], 8) = (Barrier){0, 0, r[1], r[1]};
}

void arrive(u64 *r) {
    Barrier *b = (Barrier *)local_at(r[0], 8);
    require(b->pending > 0, "too many arrivals");
    b->bytes += r[1], b->pending--;
    settle(b);
}

void await_barrier(u64 *r) {
    Barrier *b = (Barrier *)local_at(r[1], 8);
    while (b->phase % 2 == r[2]) await_change(&b->phase);
    r[0] = 1;
}

// The copy engine

typedef struct { u64 global_address, global_stride[4]; u32 global_dim[5], box_dim[5], element_stride[5], rank, elemtype, swizzle_mode; } Map;

void set_field(u64 *r) {
    Map *map = (Map *)local_at(r[1], 128);
    u32 *const narrow[] = {map->global_dim, map->box_dim, map->element_stride, &map->rank, &map->elemtype, &map->swizzle_mode};
    if (r[0] < 2) (r[0] ? map->global_stride : &map->global_address)[r[2]] = r[3];
    else narrow[r[0] - 2][r[2]] = r[3];
}

void publish_map(u64 *r) { FOR_THE_WARP(all); memcpy(global_at(r[0], 128), local_at(r[1], 128), 128); }

static u32 swizzled(u32 address, u32 line_bytes) { return address ^ (address >> 7) % (line_bytes / 16) << 4; }

void copy_box(u64 *r) {
    const Map *map = (Map *)global_at(r[2], 128);
    const u32 rank = r[0], size = 1 << map->elemtype, line_bytes = 16 << map->swizzle_mode;
    const u64 *corner = r + 3;
    u32 spans[5], lines = 1;
    require(map->rank + 1 == rank && map->swizzle_mode && map->box_dim[0] * size == line_bytes, "a map of another kind");
    require(map->global_address % 16 == 0 && (int)corner[0] * size % 16 == 0, "a misaligned box");
    for (u32 d = 0; d < rank; d++) {
        require(map->global_dim[d] && map->box_dim[d] - 1 < 256 && map->element_stride[d] - 1 < 8, "a box out of bounds");
        require(!d || (map->global_stride[d - 1] % 16 == 0 && map->global_stride[d - 1] >> 40 == 0), "a bad stride");
        spans[d] = (map->box_dim[d] + map->element_stride[d] - 1) / map->element_stride[d];
        lines *= d ? spans[d] : 1;
    }
    for (u32 line = 0; line < lines; line++) {
        const char *from = (char *)map->global_address;
        int inside = 1;
        for (u32 d = 1, rest = line; d < rank; rest /= spans[d++]) {
            const int64_t at = (int)corner[d] + (int64_t)(rest % spans[d] * map->element_stride[d]);
            inside &= at >= 0 && at < map->global_dim[d], from += at * map->global_stride[d - 1];
        }
        local_at(r[1] + line * 128, 128);
        for (u32 i = 0; i < spans[0]; i++) {
            const int64_t at = (int)corner[0] + (int64_t)i;
            char *to = LOCAL + swizzled(r[1] + line * line_bytes + i * size, line_bytes);
            if (!inside || at < 0 || at >= map->global_dim[0]) size == 2 ? (*(uint16_t *)to = 0) : (*(u32 *)to = 0);
            else size == 2 ? (*(uint16_t *)to = ((uint16_t *)from)[at]) : (*(u32 *)to = ((u32 *)from)[at]);
        }
    }
    Barrier *b = (Barrier *)local_at(corner[rank], 8);
    b->bytes -= lines * line_bytes;
    settle(b);
}

// Tensor cores

enum { F16, BF16, TF32, U8, S8 };
static const int PER_WORD[] = {2, 2, 1, 4, 4};

static float as_float(u32 bits) { return (union { u32 bits; float x; }){bits}.x; }
static u32 as_bits(float x) { return (union { float x; u32 bits; }){x}.bits; }

static inline float element(int type, u32 word, int place) {
    if (type >= U8) return type == U8 ? (uint8_t)(word >> 8 * place) : (int8_t)(word >> 8 * place);
    if (type == F16) return (union { uint16_t bits; _Float16 x; }){word >> 16 * place}.x;
    return as_float(type == TF32 ? word & ~0x1fffu : word >> 16 * place << 16);
}

static float left[16][32], right[32][256];

static void left_from_registers(u64 **all, int first, int words, int type) {
    const int each = PER_WORD[type];
    EACH_LANE for (int word = 0; word < words; word++) for (int place = 0; place < each; place++)
        left[lane / 4 + word % 2 * 8][(word / 2 * 4 + lane % 4) * each + place] = element(type, all[lane][first + word], place);
}

static void multiply(u64 **all, int to, int from, int columns, int terms, int integer) {
    float sums[16][256];
    for (int row = 0; row < 16; row++) {
        for (int column = 0; column < columns; column++) sums[row][column] = 0;
        for (int k = 0; k < terms; k++) for (int column = 0; column < columns; column++)
            sums[row][column] += left[row][k] * right[k][column];
    }
    EACH_LANE for (int i = 0; i < columns / 2; i++) {
        const float sum = sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
        const u32 before = from ? all[lane][from + i] : 0;
        all[lane][to + i] = integer ? before + (int)sum : as_bits(as_float(before) + sum);
    }
}

// After the two types and the terms.
void mma(u64 *r) {
    FOR_THE_WARP(all);
    const int each = PER_WORD[r[0]], words = r[2] / each / 4, first_right = 7 + 2 * words;
    left_from_registers(all, 7, 2 * words, r[0]);
    EACH_LANE for (int word = 0; word < words; word++) for (int place = 0; place < each; place++)
        right[(word * 4 + lane % 4) * each + place][lane / 4] = element(r[1], all[lane][first_right + word], place);
    multiply(all, 3, first_right + words, 8, r[2], r[0] >= U8);
}

static inline float described(u64 descriptor, int type, int sideways, int own, int k) {
    const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, eights = (descriptor >> 32 & 0x3fff) << 4;
    const u32 line_bytes = 256 >> (descriptor >> 62);
    const u32 at = swizzled(start + (sideways ? own / 64 * leading + own % 64 * 2 + k / 8 * eights + k % 8 * 128
                                              : own / 8 * eights + own % 8 * line_bytes + k * 4 / PER_WORD[type]), line_bytes);
    return element(type, type == TF32 ? *(u32 *)(LOCAL + at) : *(uint16_t *)(LOCAL + at), 0);
}

// After the type, the columns, and whether the left operand is in registers.
void wgmma(u64 *r) {
    FOR_THE_WARP(all);
    const int type = r[0], columns = r[1], terms = 8 * PER_WORD[type], a = 3 + columns / 2, b = a + (r[2] ? 4 : 1);
    const int a_sideways = type != TF32 && !r[2] && r[b + 4], b_sideways = type != TF32 && r[b + 5 - r[2]];
    if (r[2]) left_from_registers(all, a, 4, type);
    else for (int row = 0; row < 16; row++) for (int k = 0; k < terms; k++)
        left[row][k] = described(r[a], type, a_sideways, unit->local_id / 32 % 4 * 16 + row, k);
    for (int k = 0; k < terms; k++) for (int column = 0; column < columns; column++)
        right[k][column] = described(r[b], type, b_sideways, column, k);
    multiply(all, 3, r[b + 1] ? 3 : 0, columns, terms, 0);
}

// Single work-items

static u32 to_bfloat16(float x) { return isnan(x) ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }
static u32 to_float16(float x) { return (union { _Float16 x; uint16_t bits; }){x}.bits; }
static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

void widen(u64 *r) { r[0] = as_bits(element(F16, r[1], 0)); }
void pair_of_float16(u64 *r) { r[0] = to_float16(as_float(r[1])) << 16 | to_float16(as_float(r[2])); }
void pair_of_bfloat16(u64 *r) { r[0] = to_bfloat16(as_float(r[1])) << 16 | to_bfloat16(as_float(r[2])); }
void power(u64 *r) { r[0] = as_bits(flushed(exp2f(flushed(as_float(r[1]))))); }
void reciprocal(u64 *r) { r[0] = as_bits(flushed(1 / flushed(as_float(r[1])))); }

void dot_bytes(u64 *r) {
    r[0] = r[3];
    for (int place = 0; place < 4; place++) r[0] += (int)(element(U8, r[1], place) * element(S8, r[2], place));
}

int start(void) {
    return mmap(unit, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == unit;
}
