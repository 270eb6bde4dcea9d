/* A stand-in for libamdhip64. It takes real gfx950 code objects, holds each launch against the object's own
 * metadata, and runs the kernel's host twin on a queue thread, so that launches are as asynchronous as a GPU's.
 *
 * The card has a clock of its own, which a busy machine does not disturb. A faulty kernel takes its stated time, and
 * any other a time that follows from its grid. As on a GPU, work starts no earlier than the host queued it, so the
 * host's delays get into every reading that is not queued behind a gate.
 *
 * Settings, from the environment:
 *   STANDIN_CARDS          how many cards there are (1); ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES mask them
 *   STANDIN_NAME           what HIP calls each card
 *   STANDIN_L2             the L2 bytes that HIP reports (one chiplet's)
 *   STANDIN_PARTITIONS     how many of the cards are partitions of one PCI device (1)
 *   STANDIN_CUS            CUs of each card (256)
 *   STANDIN_VERSION        the runtime's version
 *   STANDIN_MODULE_LIMIT   loads that one process may make
 *   STANDIN_SLOW_CARD      a card that takes four times as long
 *   STANDIN_BROKEN         a path: card N stops computing once the file <path>N exists
 *   STANDIN_DEAD_TIMER     every Nth reading of an event is 0
 */
#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <string.h>

#include "twins.h"

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_DEVICE, INVALID_IMAGE = 200, INVALID_HANDLE = 400, NOT_FOUND = 500,
       NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
#define MEMORY_BYTES (4LL << 30)
#define LDS_BYTES 163840
#define LEAST_NS 1000
#define BLOCK_NS 20
#define BYTES_PER_NS 1000
#define FENCE_NS 2000
#define DISABLE_SYSTEM_FENCE 0x20000000

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

static int cards[64], card_count = -1;
static __thread int current, last_error;

/* As from ROCm 7.0 on, a failure stays in the thread until it is read, whatever succeeds meanwhile. */
static int noted(int outcome) { return outcome ? last_error = outcome : OK; }

int hipGetLastError(void) {
    int error = last_error;
    return last_error = OK, error;
}

/* A bit for each visible card on which memory, a stream or a module was made. Tests read it. */
unsigned long standin_used_cards;
static void use_card(void) { __atomic_fetch_or(&standin_used_cards, 1UL << current, __ATOMIC_RELAXED); }

static void apply_mask(const char *name) {
    if (!getenv(name)) return;
    int kept[64], count = 0;
    char *end;
    for (const char *at = getenv(name); *at; at = end + (*end == ',')) {
        long index = strtol(at, &end, 10);
        if (end == at || index < 0 || index >= card_count) break;
        kept[count++] = cards[index];
    }
    memcpy(cards, kept, sizeof kept);
    card_count = count;
}

int hipGetDeviceCount(int *count) {
    if (card_count < 0) {
        for (card_count = 0; card_count < setting("STANDIN_CARDS", 1); card_count++) cards[card_count] = card_count;
        apply_mask("ROCR_VISIBLE_DEVICES");
        apply_mask(getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES"); /* as HIP does */
    }
    return (*count = card_count) ? OK : noted(NO_DEVICE);
}

int hipSetDevice(int ordinal) {
    int count;
    hipGetDeviceCount(&count);
    return ordinal >= 0 && ordinal < count ? current = ordinal, OK : noted(INVALID_DEVICE);
}

int hipGetDevice(int *ordinal) { return *ordinal = current, OK; }
int hipRuntimeGetVersion(int *version) { return *version = setting("STANDIN_VERSION", 70226015), OK; }
int hipDeviceGetPCIBusId(char *text, int size, int ordinal) {
    int partitions = setting("STANDIN_PARTITIONS", 1);
    return snprintf(text, size, "0000:%02X:00.%d", 0xA0 + cards[ordinal] / partitions, cards[ordinal] % partitions), OK;
}

int hipGetDevicePropertiesR0600(char *properties, int ordinal) {
    memset(properties, 0, 1472);
    strcpy(properties, getenv("STANDIN_NAME") ?: "Stand-in for gfx950");
    *(size_t *)(properties + 288) = MEMORY_BYTES;
    *(size_t *)(properties + 296) = LDS_BYTES;
    *(int *)(properties + 308) = 64;
    *(int *)(properties + 388) = setting("STANDIN_CUS", 256);
    *(int *)(properties + 616) = setting("STANDIN_L2", 4 << 20);
    strcpy(properties + 1160, "gfx950:sramecc+:xnack-");
    return OK;
}

/* Memory */

static struct { char *start; size_t size; } blocks[256];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int allocated(const char *pointer, size_t size) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start && pointer >= blocks[i].start && pointer + size <= blocks[i].start + blocks[i].size) return 1;
    return 0;
}

int hipMalloc(void **pointer, size_t size) {
    use_card();
    if (size > MEMORY_BYTES || posix_memalign(pointer, 256, size)) return noted(OUT_OF_MEMORY);
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < 256 && blocks[i].start) i++;
    if (i < 256) blocks[i].start = *pointer, blocks[i].size = size;
    pthread_mutex_unlock(&lock);
    return i < 256 ? OK : noted(OUT_OF_MEMORY);
}

int hipStreamSynchronize(void *stream);

int hipFree(void *pointer) {
    hipStreamSynchronize(0);
    for (int i = 0; i < 256; i++)
        if (blocks[i].start == pointer) return free(pointer), blocks[i].start = 0, OK;
    return noted(INVALID_VALUE);
}

int hipHostMalloc(void **pointer, size_t size, unsigned flags) { return hipMalloc(pointer, size); }
int hipHostGetDevicePointer(void **device, void *host, unsigned flags) { return *device = host, OK; }
int hipMemcpyHtoD(void *to, void *from, size_t size) { return allocated(to, size) ? memcpy(to, from, size), OK : noted(INVALID_VALUE); }
int hipMemcpyDtoH(void *to, void *from, size_t size) { return allocated(from, size) ? memcpy(to, from, size), OK : noted(INVALID_VALUE); }

/* Code objects: the metadata is a MessagePack note */

typedef struct {
    char name[512];
    Twin twin;
    int count, offset[64], size[64], is_pointer[64], block, card;
} Module;

static uint64_t big_endian(const uint8_t **at, int bytes) {
    uint64_t value = 0;
    while (bytes--) value = value << 8 | *(*at)++;
    return value;
}

/* Read one value: a number is returned, and text lands in `text`. The keys that matter are noted on the way. */
static uint64_t walk(const uint8_t **at, Module *module, char *text) {
    uint8_t tag = *(*at)++;
    if (tag < 0x80 || tag >= 0xE0 || (tag >= 0xC0 && tag <= 0xC3)) return tag;
    if (tag >= 0xCC && tag <= 0xD3) return big_endian(at, 1 << (tag & 3));
    uint64_t length = tag < 0xA0 ? tag & 15 : tag < 0xC0 ? tag & 31 : big_endian(at, tag == 0xD9 ? 1 : tag & 1 ? 4 : 2);
    if ((tag >= 0xA0 && tag < 0xC0) || (tag >= 0xD9 && tag <= 0xDB)) {
        snprintf(text, 512, "%.*s", (int)length, *at);
        return *at += length, 0;
    }
    int is_map = tag < 0x90 || tag >= 0xDE;
    char key[512] = "", value[512] = "";
    while (length--) {
        if (is_map) walk(at, module, key);
        uint64_t number = walk(at, module, value);
        if (!strcmp(key, ".offset")) module->offset[module->count] = number;
        if (!strcmp(key, ".size")) module->size[module->count] = number;
        if (!strcmp(key, ".max_flat_workgroup_size")) module->block = number;
        if (!strcmp(key, ".symbol")) snprintf(module->name, 512, "%.*s", (int)strlen(value) - 3, value);
        if (!strcmp(key, ".value_kind") && strncmp(value, "hidden_", 7))
            module->is_pointer[module->count++] = !strcmp(value, "global_buffer");
    }
    return 0;
}

/* Some builds refuse an image on the heap when it lies across two mappings. This one refuses any that could. */
static int starts_a_file_mapping(const char *image) {
    char line[8192];
    unsigned long start, inode, found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (!found && fgets(line, sizeof line, maps))
        if (strtoul(line, 0, 16) == (uintptr_t)image && sscanf(line, "%lx-%*x %*s %*x %*s %lu", &start, &inode) == 2) found = inode;
    return fclose(maps), found != 0;
}

int hipModuleLoadData(Module **loaded, const char *image) {
    static long loads;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    if (++loads > setting("STANDIN_MODULE_LIMIT", 1L << 40)) return noted(OUT_OF_MEMORY);
    if (!starts_a_file_mapping(image)) return noted(INVALID_IMAGE);
    use_card();
    if (memcmp(image, ELFMAG, 4) || header->e_machine != EM_AMDGPU || (header->e_flags & 255) != 0x4F) return noted(INVALID_IMAGE);
    for (int i = 0; i < header->e_shnum; i++) {
        const Elf64_Shdr *section = (const Elf64_Shdr *)(image + header->e_shoff) + i;
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(image + section->sh_offset);
        if (section->sh_type != SHT_NOTE || note->n_type != 32) continue;
        const uint8_t *at = (const uint8_t *)(note + 1) + (note->n_namesz + 3) / 4 * 4;
        char text[512];
        walk(&at, *loaded = calloc(1, sizeof(Module)), text);
        return (*loaded)->card = current, OK;
    }
    return noted(INVALID_IMAGE);
}

int hipModuleGetFunction(Module **function, Module *module, const char *name) {
    if (strcmp(name, module->name)) return noted(NOT_FOUND);
    module->twin = find_twin(name);
    return *function = module, OK;
}

int hipModuleUnload(Module *module) { return hipStreamSynchronize(0), free(module), OK; }

/* The queue, which all streams share */

typedef struct {
    int64_t at_ns;
    int card, fenced;
} Event;

typedef struct Work {
    struct Work *next;
    Module *module;
    Call call;
    Event *event;
    char *target;
    int byte;
    size_t size;
    int card;
    int64_t queued_ns;
} Work;

static Work *head, *tail;
static int sticky;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

/* The card's clock, and the host's, which skips ahead when the host has waited for the card. */
static int64_t card_ns;
static _Atomic int64_t skipped_ns;
static int64_t host_ns(void) { return wall_ns() + skipped_ns; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static void perform(Work *work) {
    char flag[4096];
    int card = work->card;
    card_ns = larger(card_ns, work->queued_ns);
    if (work->event) work->event->at_ns = card_ns += work->event->fenced * FENCE_NS;
    if (work->target) memset(work->target, work->byte, work->size), card_ns += LEAST_NS + work->size / BYTES_PER_NS;
    if (!work->module) return;
    snprintf(flag, sizeof flag, "%s%d", getenv("STANDIN_BROKEN") ?: "", card);
    if (getenv("STANDIN_BROKEN") && !access(flag, F_OK)) return;
    Twin twin = work->module->twin;
    kernel_ns = -TICK_NS;
    int outcome = twin(&work->call);
    if (outcome == BREAK_CARD && card == 0) fclose(fopen(flag, "w"));
    if (outcome == STICKY || (outcome == BREAK_CARD && card == 0)) sticky = ILLEGAL_ADDRESS;
    const unsigned *grid = work->call.grid;
    int64_t spent_ns = twin == faulty ? larger(kernel_ns, LEAST_NS) : LEAST_NS + (int64_t)BLOCK_NS * grid[0] * grid[1] * grid[2];
    card_ns += spent_ns * (card == setting("STANDIN_SLOW_CARD", -1) ? 4 : 1);
    if (twin == gate) card_ns = larger(card_ns, host_ns());
}

static void *drain(void *unused) {
    for (pthread_mutex_lock(&lock);;) {
        while (!head) pthread_cond_wait(&changed, &lock);
        Work *work = head;
        pthread_mutex_unlock(&lock);
        if (!sticky) perform(work);
        pthread_mutex_lock(&lock);
        if (!(head = work->next)) pthread_cond_broadcast(&changed);
        free(work);
    }
}

static int enqueue(Work work) {
    static pthread_t thread;
    work.card = cards[current], work.queued_ns = host_ns();
    Work *copy = memcpy(malloc(sizeof work), &work, sizeof work);
    pthread_mutex_lock(&lock);
    if (!thread) pthread_create(&thread, 0, drain, 0);
    tail = *(head ? &tail->next : &head) = copy;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return noted(sticky);
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) { return use_card(), *stream = malloc(1), OK; }

int hipStreamSynchronize(void *stream) {
    pthread_mutex_lock(&lock);
    for (waiting_threads++; head;) pthread_cond_wait(&changed, &lock);
    waiting_threads--;
    skipped_ns += larger(card_ns - host_ns(), 0);
    pthread_mutex_unlock(&lock);
    return noted(sticky);
}

int hipMemsetD8Async(char *target, unsigned char byte, size_t size, void *stream) {
    return allocated(target, size) ? enqueue((Work){.target = target, .byte = byte, .size = size}) : noted(INVALID_VALUE);
}

/* A default event writes the caches back before it takes its time. FENCE_NS is arbitrary. */
int hipEventCreateWithFlags(Event **event, unsigned flags) {
    *(*event = malloc(sizeof(Event))) = (Event){.card = current, .fenced = !(flags & DISABLE_SYSTEM_FENCE)};
    return OK;
}

int hipEventCreate(Event **event) { return hipEventCreateWithFlags(event, 0); }

int hipEventRecord(Event *event, void *stream) {
    return event->card == current ? event->at_ns = 0, enqueue((Work){.event = event}) : noted(INVALID_HANDLE);
}

int hipEventElapsedTime(float *ms, Event *start, Event *end) {
    static long readings;
    *ms = ++readings % setting("STANDIN_DEAD_TIMER", 1L << 40) ? (end->at_ns - start->at_ns) / 1e6 : 0;
    return start->at_ns && end->at_ns ? OK : NOT_READY;
}

int hipModuleLaunchKernel(Module *module, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned lds, void *stream, char **params, void **extra) {
    Work work = {.module = module, .call = {.name = module->name, .grid = {x, y, z}}};
    if (!module->twin) return noted(NOT_FOUND);
    if (module->card != current) return noted(INVALID_HANDLE);
    if (!x || !y || !z || threads * threads_y * threads_z != module->block || lds > LDS_BYTES || extra) return noted(INVALID_VALUE);
    for (int i = 0; i < module->count; i++) {
        /* The launcher packs one block, so its pointers show where it believes each argument lies. */
        if (params[i] - params[0] != module->offset[i]) return noted(INVALID_VALUE);
        memcpy(&work.call.args[i], params[i], module->size[i]);
        if (module->is_pointer[i] && work.call.args[i].pointer && !allocated(work.call.args[i].pointer, 1)) return noted(INVALID_VALUE);
    }
    return enqueue(work);
}
