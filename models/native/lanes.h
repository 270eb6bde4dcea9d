/* The expression machine. machine.c includes this once for each path, and once for a single lane.
 *
 * Each loop is plain C, which the compiler turns into vector code for TARGET. The meanings are those of
 * core/expr/operators.py: a result that is not finite is null, and null spreads.
 */

#define DOUBLES (WIDTH / 8)
typedef double NAME(Doubles) __attribute__((vector_size(WIDTH)));
typedef int64_t NAME(Counts) __attribute__((vector_size(WIDTH)));
#define Doubles NAME(Doubles)
#define Counts NAME(Counts)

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

/* How many of the `size` cuts lie below each value: whole runs of 16 in vector lanes, then the rest by halves. */
TARGET static inline void NAME(rank)(double *restrict to, const double *restrict a, const double *cuts, int size,
                                     int padded)
{
    int64_t below[LANES];
    for (int i = 0; i < padded; i += STEP) {
        Doubles values[STEP / DOUBLES];
        Counts runs[STEP / DOUBLES] = {{0}};
        memcpy(values, a + i, sizeof values);
        for (int last = 15; last < size - 1; last += 16)
            for (int v = 0; v < STEP / DOUBLES; v++) runs[v] -= cuts[last] < values[v];
        for (int v = 0; v < STEP / DOUBLES; v++) runs[v] *= 16;
        memcpy(below + i, runs, sizeof runs);
    }
    for (int i = 0; i < padded; i++) {
        Counts more = {0};
        for (int j = 0; j < 16; j += DOUBLES) {
            Doubles run;
            memcpy(&run, cuts + below[i] + j, sizeof run);
            more -= run < a[i];
        }
        int64_t total = below[i];
        for (int j = 0; j < DOUBLES; j++) total += more[j];
        to[i] = (int32_t)total;
    }
    for (int i = 0; i < padded; i++) to[i] = unless_null(a[i], a[i], to[i]);
}

TARGET static inline void NAME(store)(Scratch *s, int column, const double *restrict ranks, int first, int padded)
{
    int8_t *restrict bytes = s->columns + (size_t)column * LANES, least = INT8_MAX, greatest = INT8_MIN;
    int64_t nulls = 0;
    for (int i = 0; i < padded; i++) bytes[i] = as_byte(ranks[i], first);
    for (int i = 0; i < padded; i++) nulls |= isnan(ranks[i]) ? 1 : 0;
    for (int i = 0; i < padded; i++) {
        least = bytes[i] < least ? bytes[i] : least;
        greatest = bytes[i] > greatest ? bytes[i] : greatest;
    }
    track(s, column, least, greatest);
    s->saw_null |= nulls != 0;
}

TARGET static void NAME(run)(const Machine *m, Scratch *s, int start, int end, const int32_t *instances, int count)
{
    double *const file = STEP == 1 ? s->scalars : s->registers;
    const size_t stride = STEP == 1 ? 1 : LANES;
    const int padded = STEP == 1 ? 1 : (count + STEP - 1) / STEP * STEP;
    for (const Instruction *in = m->code + start; in < m->code + end; in++) {
        double *to = in->op == OP_STORE || in->op == OP_FILL ? NULL : file + in->to * stride;
        switch (in->op) {
        case OP_SPREAD: {
            const double value = s->scalars[in->a];
            EACH(value);
        }
        case OP_GATHER: {
            const double *table = m->tables + (size_t)in->a * m->instance_count;
            for (int i = 0; i < count; i++) to[i] = table[instances[i]];
            /* Spare lanes must not widen a bound or invent a null. */
            for (int i = count; i < padded; i++) to[i] = to[0];
            break;
        }
        case OP_GIVE_UP:
            for (int i = 0; i < padded; i++) {
                s->gave_up |= file[in->a * stride + i] == 1;
                to[i] = file[in->b * stride + i];
            }
            break;
        case OP_RANK:
            NAME(rank)(to, file + in->a * stride, m->cuts + in->b, in->c, padded);
            break;
        case OP_STORE:
            NAME(store)(s, in->to, file + in->a * stride, in->b, padded);
            break;
        case OP_FILL: {
            const int8_t byte = as_byte(s->scalars[in->a], in->b);
            memset(s->columns + (size_t)in->to * LANES, byte, padded);
            track(s, in->to, byte, byte);
            s->saw_null |= isnan(s->scalars[in->a]) != 0;
            break;
        }
        default:
            NAME(compute)(in->op, to, file + in->a * stride, file + in->b * stride, file + in->c * stride, padded);
        }
    }
}

#undef EACH
#undef DOUBLES
#undef Doubles
#undef Counts
