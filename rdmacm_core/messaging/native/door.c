/* The module, its Poller, and what its types share. See door.h. */
#include "door.h"

#include <errno.h>
#include <string.h>

#include "frames.h"
#include "poller.h"

#define FOR_EVER_SECONDS 1e9

PyTypeObject *messenger_type, *operation_type, *poller_type, *keys_type, *exports_type;
const struct progress_calls *progress_calls;
static PyObject *failure;

PyObject *raise_failure(int code, size_t size)
{
    PyObject *arguments = Py_BuildValue("(in)", code, (Py_ssize_t)size);

    if (arguments)
        PyErr_SetObject(failure, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

PyObject *raise_errno(int code)
{
    errno = code;
    return PyErr_SetFromErrno(PyExc_OSError);
}

bool usable(const Messenger *messenger)
{
    return !driver_inherited(messenger->driver) || raise_failure(FAILURE_INHERITED, 0);
}

bool takes_arguments(Py_ssize_t given, Py_ssize_t wanted)
{
    return given == wanted || PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
}

bool read_timeout(PyObject *timeout, uint64_t *nanoseconds)
{
    double seconds = timeout == Py_None           ? FOR_EVER_SECONDS
                     : PyLong_CheckExact(timeout) ? PyLong_AsDouble(timeout)
                                                  : PyFloat_AsDouble(timeout);

    if (!(seconds >= 0))
        return !PyErr_Occurred() && raise_failure(FAILURE_BAD_TIMEOUT, 0);
    *nanoseconds = (seconds < FOR_EVER_SECONDS ? seconds : FOR_EVER_SECONDS) * 1e9 + (seconds > 0);
    return true;
}

void free_object(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);

    PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                            PyObject *Py_UNUSED(keywords))
{
    struct poller *poller = poller_create();

    if (!poller)
        return raise_errno(errno);
    Poller *self = (Poller *)PyType_GenericAlloc(type, 0);
    if (self)
        self->poller = poller;
    else
        poller_put(poller);
    return (PyObject *)self;
}

static void poller_dealloc(PyObject *self)
{
    poller_put(((Poller *)self)->poller);
    free_object(self);
}

static PyObject *poller_fileno(Poller *self, PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromLong(poller_descriptor(self->poller));
}

static void drive_all(struct driver **drivers, int count)
{
    for (int i = 0; i < count; i++) {
        driver_on_readable(drivers[i]);
        driver_put(drivers[i]);
    }
}

static PyObject *poller_run(Poller *self, PyObject *Py_UNUSED(nothing))
{
    struct driver *drivers[POLLER_BATCH];
    uint64_t tokens[POLLER_BATCH];
    int ready = poller_ready(self->poller, drivers); /* with the GIL, which freeing one needs */

    if (ready)
        WITHOUT_GIL(drive_all(drivers, ready));
    PyObject *list = PyList_New(0);
    for (size_t count; (count = poller_take(self->poller, tokens));) {
        for (size_t i = 0; list && i < count; i++) {
            PyObject *token = PyLong_FromUnsignedLongLong(tokens[i]);

            if (!token || PyList_Append(list, token))
                Py_CLEAR(list);
            Py_XDECREF(token);
        }
    }
    return list;
}

static PyMethodDef poller_methods[] = {
    METHOD("fileno", poller_fileno, METH_NOARGS), METHOD("run", poller_run, METH_NOARGS), {0}};
static PyType_Slot poller_slots[] = {
    {Py_tp_new, poller_new}, {Py_tp_dealloc, poller_dealloc}, {Py_tp_methods, poller_methods}, {0}};
static PyType_Spec poller_spec = {"rdmacm_core.messaging._native.Poller", sizeof(Poller), 0,
                                  Py_TPFLAGS_DEFAULT, poller_slots};

static PyObject *use_progress(PyObject *Py_UNUSED(module), PyObject *address)
{
    if (!(progress_calls = PyLong_AsVoidPtr(address)))
        return NULL;
    driver_init(progress_calls);
    Py_RETURN_NONE;
}

static PyObject *is_plain(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
    Py_buffer view;

    if (count != 2 || !PyObject_CheckBuffer(arguments[0]))
        Py_RETURN_FALSE;
    if (PyObject_GetBuffer(arguments[0], &view,
                           flags | (arguments[1] == Py_True) * PyBUF_WRITABLE)) {
        PyErr_Clear();
        Py_RETURN_FALSE;
    }
    bool has_objects = view.format && strchr(view.format, 'O');
    PyBuffer_Release(&view);
    return PyBool_FromLong(!has_objects);
}

#define CONSTANT(name) {#name, name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(MESSENGER_CONNECTING),
    CONSTANT(MESSENGER_OPEN),
    CONSTANT(MESSENGER_CLOSING),
    CONSTANT(MESSENGER_ENDED),
    CONSTANT(RAIL_UP),
    CONSTANT(RAIL_LOST),
    CONSTANT(CAUSE_NONE),
    CONSTANT(CAUSE_PEER_CLOSED),
    CONSTANT(CAUSE_PEER_ABORTED),
    CONSTANT(CAUSE_VIOLATION),
    CONSTANT(CAUSE_COMPLETION),
    CONSTANT(CAUSE_VERB),
    CONSTANT(CAUSE_NO_MEMORY),
    CONSTANT(CAUSE_FENCED),
    CONSTANT(CAUSE_HOST),
    CONSTANT(OUTCOME_PENDING),
    CONSTANT(OUTCOME_DONE),
    CONSTANT(OUTCOME_CANCELLED),
    CONSTANT(OUTCOME_ENDED),
    CONSTANT(OUTCOME_TOO_LARGE),
    CONSTANT(OUTCOME_BUFFER_TOO_SMALL),
    CONSTANT(OUTCOME_WOULD_BLOCK),
    CONSTANT(OUTCOME_NO_MEMORY),
    CONSTANT(OUTCOME_TOO_MANY),
    CONSTANT(OUTCOME_STALE),
    CONSTANT(OUTCOME_FORBIDDEN),
    CONSTANT(OUTCOME_OUTSIDE),
    CONSTANT(OUTCOME_UNREACHABLE),
    CONSTANT(FAILURE_INHERITED),
    CONSTANT(FAILURE_BAD_TIMEOUT),
    CONSTANT(FAILURE_BAD_SPAN),
    CONSTANT(FAILURE_OTHER_LOOP),
    CONSTANT(OPERATION_SEND),
    CONSTANT(OPERATION_RECEIVE),
    CONSTANT(OPERATION_PEEK),
    CONSTANT(OPERATION_FLUSH),
    CONSTANT(OPERATION_PROBE),
    CONSTANT(OPERATION_CLOSE),
    CONSTANT(OPERATION_CLOSE_ABRUPTLY),
    CONSTANT(NOTICE_ENDED),
    CONSTANT(NOTICE_DONE),
    CONSTANT(NOTICE_WANTS_WINDOWS),
    CONSTANT(NOTICE_WANTS_STAGING),
    CONSTANT(NOTICE_NEEDS_STAGING),
    CONSTANT(NOTICE_WANTS_REST),
    CONSTANT(NOTICE_WANTS_WATCH),
    CONSTANT(NOTICE_RAIL_CHANGED),
    CONSTANT(NOTICE_POSTED),
    CONSTANT(PATIENCE_NONE),
    CONSTANT(PATIENCE_POLL),
    CONSTANT(PATIENCE_SPIN),
    CONSTANT(MOST_OPEN_TRANSFERS),
    CONSTANT(SPARE_SLOTS),
    CONSTANT(SPARE_SLOTS_TO_REJOIN),
    CONSTANT(TOKEN_OFFSET_BITS),
};

static PyObject *add(PyObject *module, const char *name, PyObject *value)
{
    return value && !PyModule_AddObjectRef(module, name, value) ? value : NULL;
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    return (PyTypeObject *)add(module, strrchr(spec->name, '.') + 1, PyType_FromSpec(spec));
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {METHOD("use_progress", use_progress, METH_O),
                                      METHOD("is_plain", is_plain, METH_FASTCALL),
                                      {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);

    if (!module || !(messenger_type = add_type(module, &messenger_spec)) ||
        !add_type(module, &rail_spec) || !(operation_type = add_type(module, &operation_spec)) ||
        !(poller_type = add_type(module, &poller_spec)) ||
        !(keys_type = add_type(module, &keys_spec)) ||
        !(exports_type = add_type(module, &exports_spec)) ||
        !(failure = add(module, "Failure",
                        PyErr_NewException("rdmacm_core.messaging._native.Failure", NULL, NULL))))
        return NULL;
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            return NULL;
    return module;
}
