/* Host twins of the GPU kernels. Each computes only what its grid covers, so a wrong grid leaves a wrong result. */
#include <stdint.h>
#include <time.h>

static int64_t wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* A faulty kernel watches a clock until its stated time is spent. Here that clock moves only when it is read. */
#define TICK_NS 10
static int64_t kernel_ns;

static int kernel_clock(clockid_t clock, struct timespec *now) {
    kernel_ns += TICK_NS;
    return *now = (struct timespec){kernel_ns / 1000000000, kernel_ns % 1000000000}, 0;
}

#define clock_gettime kernel_clock
#include "../faulty/matvec.c"
#undef clock_gettime
#include "../../../src/kernelrank/backends/compiled/kernels/typed_checks.c"

typedef union {
    void *pointer;
    int64_t i64;
    int32_t i32;
    float f32;
    double f64;
} Argument;

typedef struct {
    const char *name;
    unsigned grid[3];
    Argument args[64];
} Call;

typedef int (*Twin)(const Call *);
typedef enum { FP32, BF16, FP16 } Element;

/* The build spells a kernel's element type and constants out in its name. */
static Element element_of(const Call *call) { return strstr(call->name, "__bf16") ? BF16 : strstr(call->name, "__fp16") ? FP16 : FP32; }

static int constant(const Call *call, const char *name) {
    const char *at = strstr(call->name, name);
    return at ? atoi(at + strlen(name) + 1) : 0;
}

static float get(Element type, const void *data, int64_t i) {
    if (type != BF16) return type == FP16 ? ((const _Float16 *)data)[i] : ((const float *)data)[i];
    union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)data)[i] << 16};
    return wide.value;
}

static void put(Element type, void *data, int64_t i, float value) {
    union { float value; uint32_t bits; } wide = {value};
    if (type == BF16) ((uint16_t *)data)[i] = (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16;
    else if (type == FP16) ((_Float16 *)data)[i] = value;
    else ((float *)data)[i] = value;
}

static int64_t covered(const Call *call, int64_t count) {
    int64_t reach = (int64_t)call->grid[0] * constant(call, "BLOCK");
    return reach < count ? reach : count;
}

static int fill(const Call *call) {
    Element type = element_of(call);
    uint32_t state = call->args[2].i32;
    for (int64_t i = 0, count = covered(call, call->args[1].i64); i < count; i++)
        put(type, call->args[0].pointer, i, (int32_t)(state = state * 1664525 + 1013904223) * (1.7320508f / 2147483648));
    return 0;
}

static int energy(const Call *call) {
    double sum = 0;
    const float *wanted = call->args[0].pointer;
    for (int64_t i = 0, count = covered(call, call->args[1].i64); i < count; i++) sum += wanted[i] * (double)wanted[i];
    *(float *)call->args[2].pointer += sum / call->args[1].i64;
    return 0;
}

static int compare(const Call *call) {
    const Argument *a = call->args;
    Element type = element_of(call);
    int *result = a[7].pointer, size = type == FP32 ? 4 : 2;
    float floor = a[6].f32 * sqrtf(*(float *)a[4].pointer);
    for (int64_t i = 0, count = covered(call, INT64_MAX); i < count; i++) {
        int untouched = !memcmp((char *)a[0].pointer + i * size, "\xFF\xFF\xFF\xFF", size);
        if (i < a[3].i64 || i >= a[3].i64 + a[2].i64) {
            result[2] += !untouched;
            continue;
        }
        float want = ((float *)a[1].pointer)[i - a[3].i64];
        result[0] += !(fabsf(get(type, a[0].pointer, i) - want) <= a[5].f32 * fabsf(want) + floor);
        result[1] += untouched;
    }
    return 0;
}

static int checksum(const Call *call) {
    uint32_t sum = 0;
    for (int64_t i = 0, count = covered(call, INT64_MAX); i < count; i++) sum += ((uint32_t *)call->args[0].pointer)[i] * (2 * i + 1);
    *(uint32_t *)call->args[1].pointer += sum;
    return 0;
}

/* The kernels for any type run the CPU's code, and do nothing unless the grid covers all their work. */
static int covers(const Call *call, int64_t lanes) { return covered(call, lanes) == lanes; }

static int any_fill(const Call *call) {
    const Argument *a = call->args;
    if (covers(call, (a[1].i64 * a[3].i32 + 63) / 64))
        typed_fill(a[0].pointer, a[1].i64, a[2].i32, a[3].i32, a[4].i32, a[5].i32, a[6].i32, a[7].f64, a[8].f64);
    return 0;
}

static int any_energy(const Call *call) {
    const Argument *a = call->args;
    if (covers(call, a[1].i64))
        typed_energy(a[0].pointer, a[1].i64, a[2].i32, a[3].i32, a[4].i32, a[5].f64, a[6].i32, a[7].i32, a[8].pointer);
    return 0;
}

static int any_compare(const Call *call) {
    const Argument *a = call->args;
    if (covers(call, (a[2].i64 * a[5].i32 + 63) / 64 + 2 * a[3].i64))
        typed_compare(a[0].pointer, a[1].pointer, a[2].i64, a[3].i64, a[4].i32, a[5].i32, a[6].i32, a[7].i32, a[8].f64,
                      a[9].i32, a[10].i32, a[11].pointer, a[12].f64, a[13].f64, a[14].i32, a[15].pointer);
    return 0;
}

static _Atomic int waiting_threads;

/* It gives up soon only if it holds a thread up, so that a host which is merely slow loses no reading. */
static int gate(const Call *call) {
    volatile int *flags = call->args[0].pointer;
    for (int64_t start = wall_ns(); flags[0] < call->args[1].i32; usleep(20))
        if (wall_ns() - start > (waiting_threads ? 1 : 60) * 1000000000LL && flags[0] < call->args[1].i32)
            return flags[1] = call->args[1].i32, 0;
    return 0;
}

static int convert(const Call *call) {
    for (int64_t i = 0, count = covered(call, call->args[2].i64); i < count; i++)
        put(element_of(call), call->args[0].pointer, i, ((float *)call->args[1].pointer)[i]);
    return 0;
}

/* In the order of the kernels' arguments. Axes run depth, height, width. */
typedef struct {
    int n, groups, cg, kg, in[3], out[3], filter[3], stride[3], pad[3], dilation[3];
} Conv;

static Conv conv_of(int n, int groups, int cg, int kg, const Argument *geometry) {
    Conv p = {n, groups, cg, kg};
    int *axes[] = {p.in, p.out, p.filter, p.stride, p.pad, p.dilation};
    for (int i = 0; i < 18; i++) axes[i / 3][i % 3] = geometry ? geometry[i].i32 : i / 3 != 4;
    return p;
}

static int ceil_div(int a, int b) { return (a + b - 1) / b; }

/* One element of dx, or share `part` of `parts` of it, stored or added. */
static void dgrad_element(const Call *call, const Conv *p, Element out, int image, const int *at, int channel, int part, int parts) {
    int taps = p->filter[0] * p->filter[1] * p->filter[2], group = channel / p->cg;
    Element in = element_of(call);
    float sum = 0;
    if (image >= p->n || at[0] >= p->in[0] || at[1] >= p->in[1] || at[2] >= p->in[2]) return;
    for (int tap = 0; tap < taps; tap++) {
        int t[3] = {tap / p->filter[2] / p->filter[1], tap / p->filter[2] % p->filter[1], tap % p->filter[2]}, linked = 1;
        int64_t pixel = image;
        for (int axis = 0; axis < 3; axis++) {
            int reach = at[axis] + p->pad[axis] - t[axis] * p->dilation[axis];
            linked &= reach >= 0 && reach % p->stride[axis] == 0 && reach / p->stride[axis] < p->out[axis];
            pixel = pixel * p->out[axis] + reach / p->stride[axis];
        }
        for (int k = group * p->kg + part; linked && k < (group + 1) * p->kg; k += parts)
            sum += get(in, call->args[0].pointer, pixel * p->groups * p->kg + k) *
                   get(in, call->args[1].pointer, ((int64_t)k * taps + tap) * p->cg + channel % p->cg);
    }
    int64_t index = ((((int64_t)image * p->in[0] + at[0]) * p->in[1] + at[1]) * p->in[2] + at[2]) * p->groups * p->cg + channel;
    put(out, call->args[2].pointer, index, sum + (parts > 1 ? get(out, call->args[2].pointer, index) : 0));
}

/* Blocks of tile_m pixels of a phase by tile_n channels. A tile does not cross a multiple of `span` channels. */
static int dgrad_tiles(const Call *call, Conv p, Element out, int tile_m, int tile_n, int span, int phased) {
    int per_span = ceil_div(span, tile_n), across = p.groups * p.cg / span * per_span;
    for (unsigned part = 0; part < call->grid[2]; part++)
        for (unsigned phase = 0; phase < call->grid[1]; phase++)
            for (unsigned block = 0; block < call->grid[0]; block++)
                for (int row = block / across * tile_m; row < (block / across + 1) * tile_m; row++) {
                    int at[3], image = row, rest = phase, first = block % per_span * tile_n;
                    for (int axis = 2; axis >= 0; axis--) {
                        int step = phased ? p.stride[axis] : 1, extent = ceil_div(p.in[axis], step);
                        at[axis] = image % extent * step + rest % step;
                        image /= extent, rest /= step;
                    }
                    for (int i = first; i < first + tile_n && i < span; i++)
                        dgrad_element(call, &p, out, image, at, block % across / per_span * span + i, part, call->grid[2]);
                }
    return 0;
}

static int grouped(const Call *call, const Argument *geometry, int pixels) {
    const Argument *a = call->args;
    int vector = constant(call, "VECTOR");
    Conv p = conv_of(pixels, a[4].i32, a[5].i32 * vector, a[6].i32 * (constant(call, "VECTOR_DY") ?: vector), geometry);
    Element out = constant(call, "SPLIT") ? FP32 : element_of(call);
    return dgrad_tiles(call, p, out, constant(call, "TILE_M"), constant(call, "TILE_N"), p.cg, 1);
}

static int igemm(const Call *call) { return grouped(call, call->args + 7, call->args[3].i32); }
static int pointwise(const Call *call) { return grouped(call, 0, call->args[3].i32); }

static int direct(const Call *call) {
    Conv p = conv_of(call->args[3].i32, call->args[4].i32 * constant(call, "VECTOR"), 1, 1, call->args + 5);
    return dgrad_tiles(call, p, element_of(call), constant(call, "TILE_M"), constant(call, "TILE_N"), p.groups, 1);
}

static int dgrad_reference(const Call *call) {
    const Argument *a = call->args;
    Conv p = conv_of(a[3].i32, a[4].i32, a[5].i32, a[6].i32, a + 7);
    return dgrad_tiles(call, p, FP32, 64, 32, constant(call, "WIDE") ? p.cg : p.groups * p.cg, 0);
}

static int strip(const Call *call) {
    const Argument *a = call->args;
    int f = constant(call, "FILTER"), rows = constant(call, "ROWS"), wide = constant(call, "TILE_W"), deep = constant(call, "TILE_N");
    Conv p = {INT32_MAX, a[3].i32 * constant(call, "VECTOR"), 1, 1, {1, a[6].i32, a[7].i32}, {1, a[4].i32, a[5].i32},
              {1, f, f}, {1, 1, 1}, {0, f - 1 - a[8].i32, f - 1 - a[9].i32}, {1, 1, 1}};
    int tiles_n = ceil_div(p.groups, deep), tiles_w = ceil_div(p.in[2], wide), tiles_h = ceil_div(p.in[1], rows);
    for (unsigned block = 0; block < call->grid[0]; block++)
        for (int i = 0; i < rows * wide * deep; i++) {
            int at[3] = {0, block / tiles_n / tiles_w % tiles_h * rows + i / deep / wide, block / tiles_n % tiles_w * wide + i / deep % wide};
            int channel = block % tiles_n * deep + i % deep;
            if (channel < p.groups) dgrad_element(call, &p, element_of(call), block / tiles_n / tiles_w / tiles_h, at, channel, 0, 1);
        }
    return 0;
}

static int block_diagonal(const Call *call) {
    const Argument *a = call->args;
    Element type = element_of(call);
    int cg = a[4].i32, pack = a[5].i32;
    for (int64_t i = 0, count = covered(call, a[2].i32); i < count; i++) {
        int row = i / (pack * cg), column = i % (pack * cg) - row / a[3].i32 % pack * cg;
        put(type, a[1].pointer, i, column >= 0 && column < cg ? get(type, a[0].pointer, row * cg + column) : 0);
    }
    return 0;
}

static void transpose(const uint16_t *from, uint16_t *to, int rows, int columns, int count) {
    for (int i = 0; i < count; i++) to[i] = from[i % rows * columns + i / rows];
}

static int taps_first(const Call *call) {
    const Argument *a = call->args;
    return transpose(a[0].pointer, a[1].pointer, a[2].i32, a[3].i32, covered(call, a[2].i32 * a[3].i32)), 0;
}

/* Only as dgrad calls it: with the filters turned and flipped. */
static int sliding(const Call *call) {
    const Argument *a = call->args;
    int y = a[9].i32, x = a[10].i32, rows = constant(call, "ROWS"), wide = constant(call, "COLUMNS"), deep = constant(call, "TILE_N");
    Conv p = {a[3].i32, a[4].i32 * constant(call, "VECTOR"), 1, 1, {1, a[7].i32, a[8].i32}, {1, a[5].i32, a[6].i32},
              {1, y, x}, {1, 1, 1}, {0, y - 1 - a[12].i32, (x - 1) * a[14].i32 - a[13].i32}, {1, 1, a[14].i32}};
    uint16_t filters[p.groups * y * x];
    Call plain = *call;
    transpose(a[1].pointer, plain.args[1].pointer = filters, y * x, p.groups, p.groups * y * x);
    int tiles_n = ceil_div(p.groups, deep), strips = ceil_div(p.in[1], rows);
    for (unsigned block = 0; block < call->grid[0]; block++)
        for (int i = 0; i < rows * wide * deep; i++) {
            int column = block / tiles_n * wide + i / deep % wide, channel = block % tiles_n * deep + i % deep;
            int at[3] = {0, column / p.in[2] % strips * rows + i / deep / wide, column % p.in[2]};
            if (channel < p.groups) dgrad_element(&plain, &p, element_of(call), column / p.in[2] / strips, at, channel, 0, 1);
        }
    return 0;
}

/* The runtime acts on the modes that concern the card. */
static int faulty(const Call *call) {
    const Argument *a = call->args;
    int mode = a[8].i32;
    matvec(a[0].pointer, a[1].pointer, a[2].pointer, a[3].pointer, a[4].i32, a[5].i32, a[6].i32, a[7].f32, mode == STICKY ? GOOD : mode, a[9].i32);
    return mode;
}

static int faulty_reference(const Call *call) {
    const Argument *a = call->args;
    return matvec_reference(a[0].pointer, a[1].pointer, a[2].pointer, a[3].i32, a[4].i32, a[5].i32, a[6].f32), 0;
}

static Twin find_twin(const char *name) {
    static const struct { const char *prefix; Twin twin; } twins[] = {
        {"fill__", fill}, {"energy__", energy}, {"compare__", compare}, {"checksum__", checksum}, {"gate__", gate},
        {"typed_fill__", any_fill}, {"typed_energy__", any_energy}, {"typed_compare__", any_compare},
        {"convert__", convert}, {"igemm__", igemm}, {"pointwise__", pointwise}, {"direct__", direct}, {"strip__", strip},
        {"uneven__", igemm}, {"block_diagonal__", block_diagonal}, {"taps_first__", taps_first}, {"sliding__", sliding},
        {"dgrad_reference__", dgrad_reference}, {"matvec__", faulty}, {"matvec_reference__", faulty_reference},
    };
    for (size_t i = 0; i < sizeof twins / sizeof *twins; i++)
        if (!strncmp(name, twins[i].prefix, strlen(twins[i].prefix))) return twins[i].twin;
    return 0;
}
