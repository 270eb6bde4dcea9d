/* Convolution dgrad for one CPU core: fp32, channels-last. TILE_M pixels by TILE_N channels stay in registers. */
#include "conv.h"

/* Walks the pixels of dx one stride phase at a time, so that the pixels of a tile use the same taps. */
typedef struct {
    int phase[3], at[3], image, finished;
} Cursor;

static inline void advance(const Conv *p, Cursor *cursor) {
    for (int axis = 2; axis >= 0; axis--) {
        if ((cursor->at[axis] += p->stride[axis]) < p->in[axis]) return;
        cursor->at[axis] = cursor->phase[axis];
    }
    cursor->image++;
}

static inline void next_phase(const Conv *p, Cursor *cursor) {
    cursor->image = 0;
    for (int axis = 2; axis >= 0; axis--) {
        int next = cursor->phase[axis] + 1, more = next < p->stride[axis] && next < p->in[axis];
        cursor->at[axis] = cursor->phase[axis] = more ? next : 0;
        if (more) return;
    }
    cursor->finished = 1;
}

/* Where along `axis` of dy the tap reads for position `at` of dx, or a negative number. */
static inline int source_of(const Conv *p, int axis, int at, int tap) {
    int reach = at + p->pad[axis] - tap * p->dilation[axis], stride = p->stride[axis];
    if (stride > 1) reach = reach % stride ? -1 : reach / stride;
    return reach < p->out[axis] ? reach : -1;
}

typedef struct {
    int tap;
    const float *rows[TILE_M]; /* a pixel of dy for each pixel of the tile, or zeros */
} Link;

/* Fill `out` and `links` for the next tile, and return how many taps reach it. A short tile repeats a pixel. */
static inline int next_tile(const Conv *p, Cursor *cursor, const float *dy, const float *zeros, float *dx,
                            float **out, Link *links) {
    Cursor pixels[TILE_M];
    for (int m = 0; m < TILE_M; m++) {
        const Cursor *q = &pixels[m];
        pixels[m] = cursor->image < p->n ? *cursor : pixels[0];
        if (cursor->image < p->n) advance(p, cursor);
        int64_t at = (((int64_t)q->image * p->in[0] + q->at[0]) * p->in[1] + q->at[1]) * p->in[2] + q->at[2];
        out[m] = dx + at * p->groups * p->cg;
    }
    if (cursor->image == p->n) next_phase(p, cursor);
    int count = 0, tap = 0;
    for (int t = 0; t < p->filter[0]; t++)
        for (int r = 0; r < p->filter[1]; r++)
            for (int s = 0; s < p->filter[2]; s++, tap++) {
                int any = 0;
                for (int m = 0; m < TILE_M; m++) {
                    const Cursor *q = &pixels[m];
                    int d = source_of(p, 0, q->at[0], t), h = source_of(p, 1, q->at[1], r);
                    int v = source_of(p, 2, q->at[2], s), inside = (d | h | v) >= 0;
                    int64_t at = (((int64_t)q->image * p->out[0] + d) * p->out[1] + h) * p->out[2] + v;
                    links[count].rows[m] = inside ? dy + at * p->groups * p->kg : zeros;
                    any |= inside;
                }
                links[count].tap = tap;
                count += any;
            }
    return count;
}

#if TILE_N % 4 == 0
/* The filters as [group][tile of channels][tap][k][TILE_N], padded with zeros, for `outer` to stream through. */
static inline void pack_panels(const float *w, float *packed, int groups, int cg, int kg, int taps) {
    for (int g = 0; g < groups; g++)
        for (int start = 0; start < cg; start += TILE_N)
            for (int tap = 0; tap < taps; tap++)
                for (int64_t out = g * kg; out < (g + 1) * kg; out++, packed += TILE_N) {
                    const float *from = w + (out * taps + tap) * cg + start;
                    if (start + TILE_N <= cg) memcpy(packed, from, 4 * TILE_N);
                    else for (int i = 0; i < TILE_N; i++) packed[i] = start + i < cg ? from[i] : 0;
                }
}

/* Sums of outer products, with vectors along the channels of dx. Unless PACKED, cg is at least TILE_N. */
static inline void outer(const float *dy, const float *w, float *dx, const float *zeros, CONV_PARAMETERS) {
    const Conv p = CONV;
    const int tiles = (cg + TILE_N - 1) / TILE_N;
    const int64_t next_k = PACKED ? TILE_N : (int64_t)p.taps * cg, next_tap = PACKED ? kg * TILE_N : cg;
    Link links[p.taps];
    float *out[TILE_M];
    for (Cursor cursor = {0}; !cursor.finished;) {
        int count = next_tile(&p, &cursor, dy, zeros, dx, out, links);
        for (int64_t g = 0; g < groups; g++)
            for (int tile = 0; tile < tiles; tile++) {
                int start = PACKED || tile + 1 < tiles ? tile * TILE_N : cg - TILE_N;
                const float *panel = PACKED ? w + (g * tiles + tile) * p.taps * next_tap : w + g * kg * next_k + start;
                Vector sums[TILE_M][VECTORS] = {0};
                for (const Link *link = links; link < links + count; link++) {
                    const float *b = panel + link->tap * next_tap;
                    for (int64_t i = g * kg; i < (g + 1) * kg; i++, b += next_k)
                        UNROLLED for (int m = 0; m < TILE_M; m++)
                            UNROLLED for (int v = 0; v < VECTORS; v++)
                                sums[m][v] += link->rows[m][i] * ((const Vector *)b)[v];
                }
                UNROLLED for (int m = 0; m < TILE_M; m++) {
                    float tail[TILE_N], *to = out[m] + g * cg + start;
                    int whole = start + TILE_N <= cg;
                    UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)(whole ? to : tail))[v] = sums[m][v];
                    if (!whole) memcpy(to, tail, 4 * (cg - start));
                }
            }
    }
}

/* Depthwise, with filters as [tap][channel] and at least TILE_N channels. */
static inline void depthwise(const float *dy, const float *w, float *dx, const float *zeros, CONV_PARAMETERS) {
    const Conv p = CONV;
    Link links[p.taps];
    float *out[TILE_M];
    for (Cursor cursor = {0}; !cursor.finished;) {
        int count = next_tile(&p, &cursor, dy, zeros, dx, out, links);
        for (int next = 0; next < groups; next += TILE_N) {
            int start = next + TILE_N <= groups ? next : groups - TILE_N;
            Vector sums[TILE_M][VECTORS] = {0};
            for (const Link *link = links; link < links + count; link++)
                UNROLLED for (int m = 0; m < TILE_M; m++)
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[m][v] += ((const Vector *)(link->rows[m] + start))[v] *
                                      ((const Vector *)(w + (int64_t)link->tap * groups + start))[v];
            UNROLLED for (int m = 0; m < TILE_M; m++)
                UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)(out[m] + start))[v] = sums[m][v];
        }
    }
}
#endif

/* Dot products, with vectors along k: for groups with few channels. Filters are [tap][channel of a group][k]. */
static inline void inner(const float *dy, const float *w, float *dx, const float *zeros, CONV_PARAMETERS) {
    const Conv p = CONV;
    const int64_t k = groups * kg;
    Link links[p.taps];
    float *out[TILE_M];
    for (Cursor cursor = {0}; !cursor.finished;) {
        int count = next_tile(&p, &cursor, dy, zeros, dx, out, links);
        for (int g = 0; g < groups; g++)
            for (int next = 0; next < cg; next += TILE_N) {
                int start = next + TILE_N <= cg ? next : cg - TILE_N;
                Eight sums[TILE_M][TILE_N] = {0};
                for (const Link *link = links; link < links + count; link++) {
                    const float *b = w + (link->tap * cg + start) * k;
                    for (int i = g * kg; i < (g + 1) * kg; i += 8)
                        UNROLLED for (int m = 0; m < TILE_M; m++)
                            UNROLLED for (int j = 0; j < TILE_N; j++)
                                sums[m][j] += *(const Eight *)(link->rows[m] + i) * *(const Eight *)(b + j * k + i);
                }
                UNROLLED for (int m = 0; m < TILE_M; m++)
                    UNROLLED for (int j = 0; j < TILE_N; j++) {
                        Eight s = sums[m][j];
                        out[m][g * cg + start + j] = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
                    }
            }
    }
}
