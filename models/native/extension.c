/* The scorer as a Python type: copies the tables in, binds a problem's values, and releases the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <sys/mman.h>

#include "lexicon.h"
#include "machine.h"

#define IDLE_SCRATCHES 8
#define HUGE_PAGE (2 << 20)
#define FIRST_FETCH (128 << 10) /* bytes */
#define MAX_EXTENT 2147483647

/* A value's kind, as in lowering.py. Text has a code above these, one for each distinct string. */
#define KIND_NUMBER 0
#define KIND_BOOLEAN 1

/* A key of a problem, as in signature.py. `places` are the scalars of its axes, or of its one value. */
typedef struct {
    enum { WHOLE, FLAG, TEXT, ANYTHING } kind;
    int32_t least, axes, places[3];
} Field;

/* The lexicon's groups. Each field's usual texts follow. */
enum { LABELS, KEYS, OPERATION, TEXTS };

#define OBJECTS(X) X(names) X(texts) X(labels) X(record) X(ranking)
#define SCORER_INTEGERS(X) X(usual_scalar) X(limit_scalar) X(exponential) X(has_shortlist) X(field_count)
#define MACHINE_INTEGERS(X) \
    X(register_count) X(column_count) X(label_rows) X(problem_start) X(problem_end) X(features_end)

typedef struct {
    PyObject_HEAD
    Machine machine;
    const Path *path;
    Lexicon lexicon;
    const Field *fields;
    size_t first_fetch; /* bytes of `memory` */
#define AS_OBJECT(name) PyObject *name;
    OBJECTS(AS_OBJECT)
#define AS_INTEGER(name) int name;
    SCORER_INTEGERS(AS_INTEGER)
    char *memory; /* the arrays that `machine` points into, and `resident` */
    Scratch *resident, *idle[IDLE_SCRATCHES]; /* taken and returned under the GIL */
    int idle_count, resident_busy;
} Scorer;

static PyObject *shortlist_name, *warnings_name;

static void scorer_dealloc(Scorer *self)
{
    while (self->idle_count) free(self->idle[--self->idle_count]);
    free(self->memory);
#define RELEASE(name) Py_XDECREF(self->name);
    OBJECTS(RELEASE)
    Py_TYPE(self)->tp_free(self);
}

static size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

/* A borrowed keyword argument. After an error it is None, so that the caller may check once. */
static PyObject *keyword(PyObject *keywords, const char *name)
{
    PyObject *value = keywords && !PyErr_Occurred() ? PyDict_GetItemString(keywords, name) : NULL;
    if (!value && !PyErr_Occurred()) PyErr_Format(PyExc_TypeError, "missing %s", name);
    return value ? value : Py_None;
}

static PyObject *scorer_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    const char *path;
    if (!PyArg_ParseTuple(args, "s", &path)) return NULL;
    Scorer *self = (Scorer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Machine *m = &self->machine;
#define TAKE_OBJECT(name) self->name = Py_NewRef(keyword(keywords, #name));
#define TAKE_SCORER_INTEGER(name) self->name = PyLong_AsLong(keyword(keywords, #name));
#define TAKE_MACHINE_INTEGER(name) m->name = PyLong_AsLong(keyword(keywords, #name));
#define BYTES(name) (size_t)PyBytes_Size(keyword(keywords, #name))
#define COUNT(name) (int)(BYTES(name) / sizeof *m->name)
#define ADD_SIZE(type, name) size += round_up(BYTES(name), WIDEST);
    OBJECTS(TAKE_OBJECT) SCORER_INTEGERS(TAKE_SCORER_INTEGER) MACHINE_INTEGERS(TAKE_MACHINE_INTEGER)
    m->base = PyFloat_AsDouble(keyword(keywords, "base")), m->gap = PyFloat_AsDouble(keyword(keywords, "gap"));
    m->unit = PyFloat_AsDouble(keyword(keywords, "unit"));
    m->scalar_count = COUNT(scalars), m->rule_count = COUNT(rules);
    m->instance_count = COUNT(declared), m->page_count = COUNT(pages);
    m->tracked_count = m->column_count < TRACKED ? m->column_count : TRACKED;
    if (!m->tracked_count) m->tracked_count = 1;
    const size_t lexicon_size = round_up(lexicon_build(&self->lexicon, keyword(keywords, "words"), NULL), WIDEST);
    size_t size = lexicon_size + machine_scratch_size(m);
    ARRAYS(ADD_SIZE) ADD_SIZE(Field, fields)

    const Path *paths[4];
    for (int i = machine_paths(paths); i--;)
        if (!strcmp(paths[i]->name, path)) self->path = paths[i];
    if (!self->path && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "this CPU has no path %s", path);
    /* After other work the TLB is cold too, and in a virtual machine each miss costs as much as several trees. */
    const size_t alignment = size > HUGE_PAGE / 8 ? HUGE_PAGE : WIDEST;
    if (!PyErr_Occurred() && !(self->memory = aligned_alloc(alignment, round_up(size, alignment)))) PyErr_NoMemory();
    if (PyErr_Occurred()) {
        Py_DECREF(self);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE) {
        madvise(self->memory, round_up(size, alignment), MADV_HUGEPAGE);
        madvise(self->memory, round_up(size, alignment), MADV_DONTNEED); /* or it keeps the small pages that it had */
    }
#endif
    lexicon_build(&self->lexicon, keyword(keywords, "words"), self->memory);
    char *next = self->memory + lexicon_size;
#define COPY(owner, name) \
    owner->name = memcpy(next, PyBytes_AsString(keyword(keywords, #name)), BYTES(name)); \
    next += round_up(BYTES(name), WIDEST);
#define COPY_ARRAY(type, name) COPY(m, name)
    COPY(self, fields) ARRAYS(COPY_ARRAY)
    if (self->path->arrange) self->path->arrange((uint16_t *)m->units, COUNT(units) / SLOTS);
    self->first_fetch = Py_MIN((const char *)m->cuts - self->memory, FIRST_FETCH);
    self->resident = machine_scratch(m, next);
    return (PyObject *)self;
}

static Scratch *acquire(Scorer *self)
{
    Scratch *s = self->resident;
    if (!self->resident_busy) {
        self->resident_busy = 1;
    } else if (self->idle_count) {
        s = self->idle[--self->idle_count];
    } else {
        void *memory = aligned_alloc(WIDEST, machine_scratch_size(&self->machine));
        if (!memory) return (Scratch *)PyErr_NoMemory();
        s = machine_scratch(&self->machine, memory);
    }
    s->saw_null = s->gave_up = 0;
    prefetch(self->memory, self->first_fetch);
    return s;
}

static void release(Scorer *self, Scratch *s)
{
    if (s == self->resident) self->resident_busy = 0;
    else if (self->idle_count < IDLE_SCRATCHES) self->idle[self->idle_count++] = s;
    else free(s);
}

/* Text that the model has never seen gets the next free code, so that two such values still compare. */
static int text_code(Scorer *self, PyObject *text, PyObject **unseen, double *kind)
{
    PyObject *code = PyDict_GetItemWithError(self->texts, text);
    if (!code) {
        if (PyErr_Occurred() || (!*unseen && !(*unseen = PyDict_New()))) return -1;
        PyObject *next = PyLong_FromSsize_t(KIND_BOOLEAN + 1 + PyDict_GET_SIZE(self->texts) + PyDict_GET_SIZE(*unseen));
        code = next ? PyDict_SetDefault(*unseen, text, next) : NULL;
        Py_XDECREF(next);
        if (!code) return -1;
    }
    *kind = PyLong_AsDouble(code);
    return 0;
}

/* Working memory with each name's number and kind in its first scalars. */
static Scratch *bind(Scorer *self, PyObject *variables, PyObject *device, double workspace_limit)
{
    Scratch *s = acquire(self);
    if (!s) return NULL;
    PyObject *unseen = NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->names) && !PyErr_Occurred(); i++) {
        PyObject *name = PyTuple_GET_ITEM(self->names, i);
        if (name == Py_None) continue; /* a field, from which only sort_usual derives the variables */
        PyObject *value = PyDict_GetItemWithError(variables, name);
        if (!value && !PyErr_Occurred()) value = PyDict_GetItemWithError(device, name);
        double *number = s->scalars + 2 * i, *kind = number + 1;
        *number = *kind = NAN;
        if (value && PyUnicode_Check(value)) {
            text_code(self, value, &unseen, kind);
        } else if (value && value != Py_None) {
            *number = PyLong_Check(value) ? PyLong_AsDouble(value) : PyFloat_AsDouble(value);
            *kind = PyBool_Check(value) ? KIND_BOOLEAN : KIND_NUMBER;
        }
    }
    Py_XDECREF(unseen);
    s->scalars[self->limit_scalar] = workspace_limit;
    if (!PyErr_Occurred()) return s;
    release(self, s);
    return NULL;
}

static int allow(Scorer *self, Scratch *s, PyObject *candidates)
{
    const int count = self->machine.instance_count;
    memset(s->allowed, candidates == Py_None, count);
    if (candidates == Py_None) return 0;
    if (!PyList_Check(candidates)) return PyErr_SetString(PyExc_TypeError, "candidates must be a list"), -1;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(candidates); i++) {
        const Py_ssize_t index = PyLong_AsSsize_t(PyList_GET_ITEM(candidates, i));
        if (index < 0 || index >= count) return PyErr_SetString(PyExc_IndexError, "no such instance"), -1;
        s->allowed[index] = 1;
    }
    return 0;
}

/* What tuple.__new__ does for a named tuple, without the call. */
static PyObject *new_record(Scorer *self, Scored entry)
{
    PyTypeObject *type = (PyTypeObject *)self->record;
    PyObject *score = PyFloat_FromDouble(entry.score), *record = score ? type->tp_alloc(type, 2) : NULL;
    if (!record) {
        Py_XDECREF(score);
        return NULL;
    }
#if PY_VERSION_HEX >= 0x030E0000
    ((PyTupleObject *)record)->ob_hash = -1;
#endif
    PyTuple_SET_ITEM(record, 0, Py_NewRef(PyTuple_GET_ITEM(self->labels, entry.instance)));
    PyTuple_SET_ITEM(record, 1, score);
    PyObject_GC_UnTrack(record); /* text and a float make no cycle, so the collector need not visit it */
    return record;
}

typedef struct {
    const Scored *sorted;
    int served, near, returned;
} Outcome;

/* Rank the `allowed` instances, without the GIL. */
static Outcome rank(Scorer *self, Scratch *s, int request, Py_ssize_t limit)
{
    const Machine *m = &self->machine;
    Outcome out = {0};
    Py_BEGIN_ALLOW_THREADS
    machine_compute(m, s, m->problem_start, m->problem_end);
    int scored = out.served = machine_select(m, self->path, s, request);
    machine_score(m, self->path, s, s->selected, scored, limit, s->scores);
    if (s->saw_null) memset(s->scores, 0, scored * sizeof(double));
    out.sorted = machine_sort(s, &scored);
    while (out.near < scored && out.sorted[0].score - out.sorted[out.near].score <= m->gap) out.near++;
    out.returned = limit < scored ? (int)limit : scored;
    Py_END_ALLOW_THREADS
    return out;
}

static PyObject *new_records(Scorer *self, const Scratch *s, Outcome out)
{
    PyObject *ranked = PyList_New(out.returned);
    for (int i = 0; i < out.returned; i++) __builtin_prefetch(PyTuple_GET_ITEM(self->labels, out.sorted[i].instance));
    for (int i = 0; ranked && i < out.returned; i++) {
        Scored entry = out.sorted[i];
        if (self->exponential && !s->saw_null) entry.score = exp(entry.score);
        if (entry.score > DBL_MAX && self->exponential) entry.score = DBL_MAX;
        PyObject *record = new_record(self, entry);
        if (record) PyList_SET_ITEM(ranked, i, record);
        else Py_CLEAR(ranked);
    }
    return ranked;
}

static PyObject *scorer_sort(Scorer *self, PyObject *args)
{
    PyObject *variables, *device, *candidates, *result = NULL;
    double workspace_limit;
    Py_ssize_t limit;
    int presume;
    if (!PyArg_ParseTuple(args, "O!O!Opdn", &PyDict_Type, &variables, &PyDict_Type, &device, &candidates, &presume,
                          &workspace_limit, &limit))
        return NULL;
    if (limit < 1) return PyErr_Format(PyExc_ValueError, "limit must be positive");
    Scratch *s = bind(self, variables, device, workspace_limit);
    if (!s) return NULL;
    if (allow(self, s, candidates) == 0) {
        const Outcome out = rank(self, s, presume * NO_CANDIDATES | !isinf(workspace_limit) * LIMITED_WORKSPACE, limit);
        PyObject *declared = s->saw_null ? Py_True : Py_False;
        if (s->gave_up) result = Py_NewRef(Py_None);
        else result = Py_BuildValue("NiiO", new_records(self, s, out), out.served, out.near, declared);
    }
    release(self, s);
    return result;
}

/* The functions up to sort_usual take only exact types, so they run no Python code. They return 0 on anything
 * that the parser might refuse or change. */
static int bind_value(const Scorer *self, int i, PyObject *value, double *number)
{
    const Field *field = self->fields + i;
    double *kind = number + 1;
    if (PyUnicode_CheckExact(value)) return (*kind = lexicon_find(&self->lexicon, TEXTS + i, value)) >= 0;
    if (PyLong_CheckExact(value)) {
        int overflow;
        const long long whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        *number = (double)whole, *kind = KIND_NUMBER;
        if (field->kind == WHOLE) return whole >= field->least && whole <= MAX_EXTENT; /* overflow gives -1 */
        return !overflow && field->kind == ANYTHING;
    }
    if (PyBool_Check(value)) {
        *number = value == Py_True, *kind = KIND_BOOLEAN;
        return field->kind == FLAG || field->kind == ANYTHING;
    }
    if (field->kind != ANYTHING || !PyFloat_CheckExact(value)) return 0;
    *number = PyFloat_AS_DOUBLE(value), *kind = KIND_NUMBER;
    return fabs(*number) < 1e300;
}

static int bind_fields(Scorer *self, Scratch *s, PyObject *problem)
{
    PyObject *key, *value;
    int named = 0;
    memcpy(s->scalars, self->machine.scalars, self->limit_scalar * sizeof(double));
    for (Py_ssize_t position = 0; PyDict_Next(problem, &position, &key, &value);) {
        const int i = lexicon_find(&self->lexicon, KEYS, key);
        if (i < 0) return 0;
        if (i == self->field_count) {
            named = lexicon_find(&self->lexicon, OPERATION, value) == 0;
            continue;
        }
        const Field *field = self->fields + i;
        PyObject **items = &value;
        Py_ssize_t count = 1;
        if (field->axes) {
            if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return 0;
            items = PySequence_Fast_ITEMS(value), count = PySequence_Fast_GET_SIZE(value);
            if (count < 1 || count > field->axes) return 0;
        }
        for (Py_ssize_t axis = 0; axis < count; axis++)
            if (!bind_value(self, i, items[axis], s->scalars + field->places[axis])) return 0;
    }
    return named;
}

static int allow_labels(Scorer *self, Scratch *s, PyObject *candidates)
{
    memset(s->allowed, candidates == Py_None, self->machine.instance_count);
    if (candidates == Py_None) return 1;
    PyObject **labels = PySequence_Fast_ITEMS(candidates);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(candidates); i++) {
        const int index = lexicon_find(&self->lexicon, LABELS, labels[i]);
        if (index < 0) return 0;
        s->allowed[index] = 1;
    }
    return 1;
}

static PyObject *new_ranking(Scorer *self, const Scratch *s, Outcome out)
{
    PyTypeObject *type = (PyTypeObject *)self->ranking;
    PyObject *result = type->tp_alloc(type, 0), *records = new_records(self, s, out), *warnings = PyList_New(0);
    PyObject *shortlist = self->has_shortlist || out.served == 1 ? PyLong_FromLong(out.near) : Py_NewRef(Py_None);
    if (!result || !records || !warnings || !shortlist || PyList_SetSlice(result, 0, 0, records) < 0 ||
        PyObject_SetAttr(result, shortlist_name, shortlist) < 0 ||
        PyObject_SetAttr(result, warnings_name, warnings) < 0)
        Py_CLEAR(result);
    Py_XDECREF(records);
    Py_XDECREF(warnings);
    Py_XDECREF(shortlist);
    return result;
}

static PyObject *scorer_sort_usual(Scorer *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected a problem, candidates and a limit");
    PyObject *problem = args[0], *candidates = args[1], *result;
    int overflow;
    long limit = args[2] == Py_None ? LONG_MAX : 0;
    if (PyLong_CheckExact(args[2])) limit = PyLong_AsLongAndOverflow(args[2], &overflow);
    const int listed = PyList_CheckExact(candidates) || PyTuple_CheckExact(candidates);
    if (limit < 1 || !PyDict_CheckExact(problem) || !(listed || candidates == Py_None)) Py_RETURN_NONE;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(problem, &position, &key, &value);)
        prefetch(key, 64), prefetch(value, 64);
    for (Py_ssize_t i = 0; listed && i < PySequence_Fast_GET_SIZE(candidates); i++)
        prefetch(PySequence_Fast_GET_ITEM(candidates, i), 128);

    Scratch *s = acquire(self);
    if (!s) return NULL;
    Outcome out = {0};
    if (bind_fields(self, s, problem)) {
        machine_compute(&self->machine, s, 0, self->machine.problem_start);
        if (s->scalars[self->usual_scalar] == 1 && allow_labels(self, s, candidates))
            out = rank(self, s, listed ? 0 : NO_CANDIDATES, limit);
    }
    result = out.served && !s->saw_null && !s->gave_up ? new_ranking(self, s, out) : Py_NewRef(Py_None);
    release(self, s);
    return result;
}

static PyObject *scorer_score(Scorer *self, PyObject *args)
{
    PyObject *variables, *device, *result = NULL;
    Py_buffer instances, scores;
    if (!PyArg_ParseTuple(args, "O!O!y*w*", &PyDict_Type, &variables, &PyDict_Type, &device, &instances, &scores))
        return NULL;
    const int32_t *indices = instances.buf;
    const size_t count = instances.len / sizeof *indices;
    int valid = (size_t)scores.len == count * sizeof(double);
    for (size_t i = 0; i < count; i++) valid &= indices[i] >= 0 && indices[i] < self->machine.instance_count;
    Scratch *s = NULL;
    if (!valid) PyErr_SetString(PyExc_IndexError, "no such instance");
    else s = bind(self, variables, device, INFINITY);
    if (s) {
        Py_BEGIN_ALLOW_THREADS
        machine_compute(&self->machine, s, self->machine.problem_start, self->machine.problem_end);
        machine_score(&self->machine, self->path, s, indices, count, count, scores.buf);
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(!s->gave_up);
        release(self, s);
    }
    PyBuffer_Release(&instances);
    PyBuffer_Release(&scores);
    return result;
}

static PyMethodDef scorer_methods[] = {
    {"sort", (PyCFunction)scorer_sort, METH_VARARGS, NULL},
    {"sort_usual", (PyCFunction)(void (*)(void))scorer_sort_usual, METH_FASTCALL, NULL},
    {"score", (PyCFunction)scorer_score, METH_VARARGS, NULL},
    {NULL},
};

static PyTypeObject scorer_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "kernelrank.models.native.extension.Machine",
    .tp_basicsize = sizeof(Scorer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = scorer_new,
    .tp_dealloc = (destructor)scorer_dealloc,
    .tp_methods = scorer_methods,
};

static int add_names(PyObject *module, const char *attribute, const char *const *names, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *name = PyUnicode_FromString(names[i]);
        if (name) PyTuple_SET_ITEM(tuple, i, name);
        else Py_CLEAR(tuple);
    }
    const int status = PyModule_AddObjectRef(module, attribute, tuple);
    Py_XDECREF(tuple);
    return status;
}

PyMODINIT_FUNC PyInit_extension(void)
{
#define AS_TEXT(name) #name,
    static const char *const ops[] = {OPS(AS_TEXT)};
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "kernelrank.models.native.extension", .m_size = -1};
    const Path *paths[4];
    const char *path_names[4];
    const int path_count = machine_paths(paths);
    for (int i = 0; i < path_count; i++) path_names[i] = paths[i]->name;

    if (!(shortlist_name = PyUnicode_InternFromString("shortlist")) ||
        !(warnings_name = PyUnicode_InternFromString("warnings")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &scorer_type) < 0 || PyModule_AddIntMacro(module, BATCH) < 0 ||
                   PyModule_AddIntMacro(module, SLOTS) < 0 || PyModule_AddIntMacro(module, BUCKETS) < 0 ||
                   add_names(module, "PATHS", path_names, path_count) < 0 ||
                   add_names(module, "OPS", ops, sizeof ops / sizeof *ops) < 0))
        Py_CLEAR(module);
    return module;
}
