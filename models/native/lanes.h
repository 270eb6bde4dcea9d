/* The expression machine. machine.c includes this once for each path, and once for a single lane.
 *
 * Each loop is plain C, which the compiler turns into vector code for TARGET. The meanings are those of
 * core/expr/operators.py: a result that is not finite is null, and null spreads.
 */

#define EACH(value) \
    for (int i = 0; i < padded; i++) to[i] = (value); \
    break

TARGET static inline void NAME(compute)(int op, double *restrict to, const double *restrict a,
                                        const double *restrict b, const double *restrict c, int padded)
{
    switch (op) {
    case OP_ADD: EACH(finite_or_null(a[i] + b[i]));
    case OP_SUB: EACH(finite_or_null(a[i] - b[i]));
    case OP_MUL: EACH(finite_or_null(a[i] * b[i]));
    case OP_DIV: EACH(finite_or_null(a[i] / b[i]));
    case OP_MOD: EACH(modulo(a[i], b[i]));
    case OP_CEIL: EACH(ceil(a[i]));
    case OP_MIN: EACH(unless_null(a[i], b[i], a[i] < b[i] ? a[i] : b[i]));
    case OP_MAX: EACH(unless_null(a[i], b[i], a[i] > b[i] ? a[i] : b[i]));
    case OP_ABS: EACH(fabs(a[i]));
    case OP_POW: EACH(unless_null(a[i], b[i], finite_or_null(pow(a[i], b[i]))));
    case OP_LOG2: EACH(finite_or_null(log2(a[i])));
    case OP_SQRT: EACH(sqrt(a[i]));
    case OP_LT: EACH(unless_null(a[i], b[i], a[i] < b[i] ? 1.0 : 0.0));
    case OP_LE: EACH(unless_null(a[i], b[i], a[i] <= b[i] ? 1.0 : 0.0));
    case OP_EQ: EACH(unless_null(a[i], b[i], a[i] == b[i] ? 1.0 : 0.0));
    case OP_IS_NULL: EACH(isnan(a[i]) ? 1.0 : 0.0);
    case OP_DEFAULT: EACH(choose(isnan(a[i]), b[i], a[i]));
    case OP_SELECT: EACH(unless_null(a[i], a[i], choose(a[i] != 0, b[i], c[i])));
    }
}

#if STEP > 1
/* How many cuts lie below each value. That is at most `window` more than the start of its bucket. */
TARGET static inline void NAME(rank)(Scratch *s, const double *restrict values, const int64_t *cuts,
                                     const Buckets *buckets, size_t window, int padded)
{
    int64_t keys[LANES], nulls = 0;
    uint32_t places[LANES];
    const int32_t low = buckets->low, high = buckets->high, shift = buckets->shift;
    prefetch(cuts + CUTS_AHEAD, (buckets->start[BUCKETS - 1] + window) * sizeof *cuts);
    for (int i = 0; i < padded; i++) keys[i] = ordered(values[i]);
    for (int i = 0; i < padded; i++) nulls |= keys[i] == INT64_MAX ? 1 : 0;
    s->saw_null |= (int)nulls;
    for (int i = 0; i < padded; i++) {
        const int32_t half = (int32_t)((uint64_t)keys[i] >> 32), raised = half > low ? half : low;
        places[i] = ((uint32_t)(raised < high ? raised : high) - (uint32_t)low) >> shift;
    }
    for (int i = 0; i < padded; i += 4) { /* four searches go in step, so that none waits for a load */
#define FOUR(X) X(0) X(1) X(2) X(3)
#define START(k) const int64_t *at##k = cuts + buckets->start[places[i + k]], key##k = keys[i + k];
#define HALVE(k) at##k = past_if_below(at##k, half, key##k);
#define FINISH(k) s->ranks[i + k] = (int32_t)(at##k - cuts);
        FOUR(START)
        for (size_t left = window + 1, half; (half = left / 2); left -= half) { FOUR(HALVE) }
        FOUR(FINISH)
    }
}

TARGET static inline void NAME(store)(Scratch *s, int column, int first, int padded)
{
    int8_t *restrict bytes = s->columns + column * s->stride;
    const int32_t *restrict ranks = s->ranks;
    const int whole = (padded + 31) / 32 * 32; /* so that the loop has no remainder */
    for (int i = 0; i < whole; i++) bytes[i] = as_byte(ranks[i], first);
    track(s, column, as_byte(s->least_rank, first), as_byte(s->greatest_rank, first));
}

TARGET static inline void NAME(fill_columns)(const Machine *m, Scratch *s, const Instruction *in,
                                             const int32_t *instances, int count, int padded)
{
    switch (in->op) {
    case OP_RANK:
        NAME(rank)(s, s->registers + (size_t)in->a * LANES, m->cuts + in->b, m->buckets + in->to, in->c, padded);
        break;
    case OP_RECALL: {
        const int32_t *known = m->known_ranks + (size_t)in->a * m->instance_count;
        for (int i = 0; i < count; i++) s->ranks[i] = known[instances[i]];
        break;
    }
    case OP_STORE: NAME(store)(s, in->to, in->a, padded); return;
    case OP_RANK_SCALAR: s->least_rank = rank_one(s, s->scalars[in->a], m->cuts + in->b, in->c); return;
    case OP_FILL: {
        const int8_t byte = as_byte(s->least_rank, in->a);
        /* No split on a tracked column that is all one byte is ever run. */
        if (in->to >= TRACKED - 1) memset(s->columns + in->to * s->stride, byte, padded);
        track(s, in->to, byte, byte);
        return;
    }
    }
    int32_t least = INT32_MAX, greatest = 0;
    for (int i = count; i < padded; i++) s->ranks[i] = s->ranks[0]; /* spare lanes must not widen a bound */
    for (int i = 0; i < padded; i++) {
        least = s->ranks[i] < least ? s->ranks[i] : least;
        greatest = s->ranks[i] > greatest ? s->ranks[i] : greatest;
    }
    s->least_rank = least, s->greatest_rank = greatest;
}
#endif

TARGET static void NAME(run)(const Machine *m, Scratch *s, int start, int end, const int32_t *instances, int count)
{
    double *const file = STEP == 1 ? s->scalars : s->registers;
    const size_t stride = STEP == 1 ? 1 : LANES;
    const int padded = STEP == 1 ? 1 : (count + STEP - 1) / STEP * STEP;
    for (const Instruction *in = m->code + start; in < m->code + end; in++) {
#if STEP > 1
        if (in->op >= OP_RANK) {
            NAME(fill_columns)(m, s, in, instances, count, padded);
            continue;
        }
#endif
        double *to = file + in->to * stride;
        switch (in->op) {
        case OP_SPREAD: {
            const double value = s->scalars[in->a];
            EACH(value);
        }
        case OP_GATHER: {
            const double *table = m->tables + (size_t)in->a * m->instance_count;
            for (int i = 0; i < count; i++) to[i] = table[instances[i]];
            /* Spare lanes must not invent a null. */
            for (int i = count; i < padded; i++) to[i] = to[0];
            break;
        }
        case OP_GIVE_UP:
            for (int i = 0; i < padded; i++) {
                s->gave_up |= file[in->a * stride + i] == 1;
                to[i] = file[in->b * stride + i];
            }
            break;
        case OP_TEXT_NUMBER:
        case OP_TEXT_LT:
        case OP_TEXT_IN: {
            const double *a = file + in->a * stride, *b = in->op == OP_TEXT_NUMBER ? a : file + in->b * stride;
            for (int i = 0; i < padded; i++) s->gave_up |= a[i] > 1 && b[i] > 1;
            EACH(NAN);
        }
        default:
            NAME(compute)(in->op, to, file + in->a * stride, file + in->b * stride, file + in->c * stride, padded);
        }
    }
}

#undef EACH
