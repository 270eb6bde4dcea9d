/* What the CPU's fwd and wgrad share: finding the pixels of x under a filter. */
#include "conv.h"

/* Store, `step` apart, what each tap reads for an output pixel: a pixel of x, or `zeros` in the padding. */
static inline void window(const Conv *p, const float *source, const float *zeros, int64_t pixel,
                          const float **reads, int64_t step) {
    int corner[3];
    for (int axis = 2; axis >= 0; pixel /= p->out[axis--])
        corner[axis] = pixel % p->out[axis] * p->stride[axis] - p->pad[axis];
    for (int t = 0; t < p->filter[0]; t++)
        for (int r = 0; r < p->filter[1]; r++)
            for (int s = 0; s < p->filter[2]; s++, reads += step) {
                int d = corner[0] + t * p->dilation[0], h = corner[1] + r * p->dilation[1];
                int v = corner[2] + s * p->dilation[2];
                int inside = (d | h | v) >= 0 && d < p->in[0] && h < p->in[1] && v < p->in[2];
                int64_t at = ((pixel * p->in[0] + d) * p->in[1] + h) * p->in[2] + v;
                *reads = inside ? source + at * p->groups * p->cg : zeros;
            }
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
