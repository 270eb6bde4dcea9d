/* The scorer as a Python type: copies the tables in, binds a problem's values, and releases the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>

#include "machine.h"

#define IDLE_SCRATCHES 8

/* A value's kind, as in lowering.py. Text has a code above these, one for each distinct string. */
#define KIND_NUMBER 0
#define KIND_BOOLEAN 1

typedef struct {
    PyObject_HEAD
    Machine machine;
    const Path *path;
    PyObject *arrays; /* the bytes that `machine` points into */
    PyObject *names, *texts, *labels, *record;
    int plain_rules, all_rules, limit_scalar, exponential;
    Scratch *idle[IDLE_SCRATCHES]; /* taken and returned under the GIL */
    int idle_count;
} Scorer;

static void scorer_dealloc(Scorer *self)
{
    while (self->idle_count) free(self->idle[--self->idle_count]);
    Py_XDECREF(self->arrays);
    Py_XDECREF(self->names);
    Py_XDECREF(self->texts);
    Py_XDECREF(self->labels);
    Py_XDECREF(self->record);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *scorer_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {
        "path", "scalars", "tables", "cuts", "leaves", "code", "rules", "chunks", "members", "declared", "pages",
        "names", "texts", "labels", "record", "register_count", "column_count", "label_rows",
        "problem_end", "features_end",
        "plain_rules", "limit_scalar", "exponential", "base", NULL};
    PyObject *a[10], *variables, *texts, *labels, *record;
    const char *path;
    Scorer *self = (Scorer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Machine *m = &self->machine;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "sSSSSSSSSSSO!O!O!O!iiiiiiipd", names, &path, a, a + 1, a + 2, a + 3, a + 4, a + 5, a + 6,
            a + 7, a + 8, a + 9, &PyTuple_Type, &variables, &PyDict_Type, &texts, &PyTuple_Type, &labels, &PyType_Type,
            &record, &m->register_count, &m->column_count, &m->label_rows, &m->problem_end, &m->features_end,
            &self->plain_rules, &self->limit_scalar, &self->exponential, &m->base) ||
        !(self->arrays = PyTuple_Pack(10, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9])))
        goto failed;
    self->names = Py_NewRef(variables);
    self->texts = Py_NewRef(texts);
    self->labels = Py_NewRef(labels);
    self->record = Py_NewRef(record);
#define DATA(i) (const void *)PyBytes_AS_STRING(a[i])
#define COUNT(i, field) (int)(PyBytes_GET_SIZE(a[i]) / sizeof *m->field)
    m->scalars = DATA(0), m->tables = DATA(1), m->cuts = DATA(2), m->leaves = DATA(3), m->code = DATA(4);
    m->rules = DATA(5), m->chunks = DATA(6), m->members = DATA(7), m->declared = DATA(8), m->pages = DATA(9);
    m->scalar_count = COUNT(0, scalars), self->all_rules = COUNT(5, rules);
    m->instance_count = COUNT(8, declared), m->page_count = COUNT(9, pages);
    m->tracked_count = m->column_count < TRACKED ? m->column_count : TRACKED;

    const Path *paths[4];
    for (int i = machine_paths(paths); i--;)
        if (!strcmp(paths[i]->name, path)) self->path = paths[i];
    if (self->path) return (PyObject *)self;
    PyErr_Format(PyExc_ValueError, "this CPU has no path %s", path);
failed:
    Py_DECREF(self);
    return NULL;
}

static void release(Scorer *self, Scratch *s)
{
    if (self->idle_count < IDLE_SCRATCHES) self->idle[self->idle_count++] = s;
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
    Scratch *s = self->idle_count ? self->idle[--self->idle_count] : machine_scratch(&self->machine);
    if (!s) return (Scratch *)PyErr_NoMemory();
    PyObject *unseen = NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->names) && !PyErr_Occurred(); i++) {
        PyObject *name = PyTuple_GET_ITEM(self->names, i), *value = PyDict_GetItemWithError(variables, name);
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

static PyObject *scorer_sort(Scorer *self, PyObject *args)
{
    PyObject *variables, *device, *candidates, *result = NULL;
    double workspace_limit, gap;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O!O!Odnd", &PyDict_Type, &variables, &PyDict_Type, &device, &candidates,
                          &workspace_limit, &limit, &gap))
        return NULL;
    Scratch *s = bind(self, variables, device, workspace_limit);
    if (!s) return NULL;
    if (allow(self, s, candidates) < 0) goto done;

    const Machine *m = &self->machine;
    const Scored *sorted;
    int count, near = 0;
    Py_BEGIN_ALLOW_THREADS
    machine_begin(m, s);
    count = machine_select(m, self->path, s, isinf(workspace_limit) ? self->plain_rules : self->all_rules);
    machine_score(m, self->path, s, s->selected, count, s->scores);
    if (s->saw_null) memset(s->scores, 0, count * sizeof(double));
    sorted = machine_sort(s, count);
    while (near < count && sorted[0].score - sorted[near].score <= gap) near++;
    Py_END_ALLOW_THREADS

    if (s->gave_up) {
        result = Py_NewRef(Py_None);
        goto done;
    }
    PyObject *ranked = PyList_New(limit < count ? limit : count);
    for (Py_ssize_t i = 0; ranked && i < PyList_GET_SIZE(ranked); i++) {
        Scored entry = sorted[i];
        if (self->exponential && !s->saw_null) entry.score = fmin(exp(entry.score), DBL_MAX);
        PyObject *record = new_record(self, entry);
        if (record) PyList_SET_ITEM(ranked, i, record);
        else Py_CLEAR(ranked);
    }
    if (ranked) result = Py_BuildValue("NiiO", ranked, count, near, s->saw_null ? Py_True : Py_False);
done:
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
        machine_begin(&self->machine, s);
        machine_score(&self->machine, self->path, s, indices, count, scores.buf);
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
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernelrank.models.native.extension", .m_size = -1};
    const Path *paths[4];
    const char *path_names[4];
    const int path_count = machine_paths(paths);
    for (int i = 0; i < path_count; i++) path_names[i] = paths[i]->name;

    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &scorer_type) < 0 || PyModule_AddIntMacro(module, BATCH) < 0 ||
                   PyModule_AddIntMacro(module, CHUNK) < 0 || PyModule_AddIntMacro(module, TRACKED) < 0 ||
                   add_names(module, "PATHS", path_names, path_count) < 0 ||
                   add_names(module, "OPS", ops, sizeof ops / sizeof *ops) < 0))
        Py_CLEAR(module);
    return module;
}
