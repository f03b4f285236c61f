/* Operation: one call's claim on a Messenger, and on the caller's buffers for as long as that
 * lasts.
 *
 * Closing or dropping it is always safe. It is cancelled, and a message that it received but never
 * handed over goes back to the inbox.
 */
#include "door.h"

#include <errno.h>
#include <string.h>

/* A signal that comes while we spin, or lands on another thread, does not end our sleep. So we look
 * up now and then, and soonest at the start. */
#define FIRST_SLEEP_NS UINT64_C(10000000)
#define LONGEST_SLEEP_NS UINT64_C(500000000)
#define FAIR_SHARE_NS 1000000 /* that a caller who may not sleep goes on finding work */
#define WORTH_THE_GIL (256 * 1024)

static bool add_part(Operation *self, PyObject *buffer)
{
    struct buffers *buffers = &self->operation->buffers;
    Py_buffer *view = &self->views[self->view_count];
    Keys *keys = NULL;

    if (PyTuple_CheckExact(buffer) && !PyArg_ParseTuple(buffer, "OO!", &buffer, keys_type, &keys))
        return false;
    if (PyObject_GetBuffer(buffer, view,
                           self->operation->kind == OPERATION_RECEIVE ? PyBUF_WRITABLE : 0))
        return false;
    self->view_count++;
    buffers->parts[buffers->count++] =
        (struct part){view->buf, view->len, keys ? region_get(keys->region) : NULL};
    buffers->size += view->len;
    return true;
}

Operation *operation_new(Messenger *messenger, enum operation_kind kind, PyObject *buffers)
{
    bool is_list = PyList_CheckExact(buffers);
    size_t count = is_list ? PyList_Size(buffers) : 1;
    Operation *self =
        usable(messenger) ? (Operation *)PyType_GenericAlloc(operation_type, 0) : NULL;

    if (!self)
        return NULL;
    self->messenger = (Messenger *)Py_NewRef((PyObject *)messenger);
    self->views = count > 1 ? PyMem_Malloc(count * sizeof *self->views) : &self->only_view;
    self->operation = operation_create(kind, count);
    bool made = (self->views && self->operation) || PyErr_NoMemory();
    if (made)
        self->operation->elastic = buffers == Py_None;
    for (size_t i = 0; made && buffers != Py_None && i < count; i++)
        made = add_part(self, is_list ? PyList_GetItem(buffers, i) : buffers);
    if (!made)
        Py_CLEAR(self);
    return self;
}

/* Cancel a receive, and return the message that it may have to the inbox. */
static void give_back(struct driver *driver, struct operation *receive)
{
    struct messenger *m = driver_enter(driver);

    messenger_cancel(m, receive);
    if (receive->outcome == OUTCOME_DONE)
        messenger_give_back(m, receive);
    driver_leave(driver);
}

static void let_go(Operation *self, struct operation *operation)
{
    struct driver *driver = self->messenger->driver;
    bool idle = !operation->serial || (operation->outcome != OUTCOME_PENDING && !operation->listed);
    bool receives = operation->serial && operation->kind == OPERATION_RECEIVE && !self->taken;

    if (driver_inherited(driver))
        return;
    if (receives && (!idle || operation->outcome == OUTCOME_DONE))
        give_back(driver, operation);
    if (idle)
        operation_free(operation);
    else
        driver_drop(driver, operation);
}

static PyObject *operation_close(Operation *self, PyObject *Py_UNUSED(nothing))
{
    struct operation *operation = self->operation;

    self->operation = NULL;
    if (operation)
        let_go(self, operation);
    while (self->view_count)
        PyBuffer_Release(&self->views[--self->view_count]);
    Py_CLEAR(self->lent);
    Py_RETURN_NONE;
}

static void operation_dealloc(PyObject *object)
{
    Operation *self = (Operation *)object;

    Py_DECREF(operation_close(self, NULL));
    if (self->views != &self->only_view)
        PyMem_Free(self->views);
    Py_DECREF((PyObject *)self->messenger);
    free_object(object);
}

static bool is_open(const Operation *self)
{
    if (!self->operation)
        PyErr_SetString(PyExc_ValueError, "the operation is closed");
    return self->operation && usable(self->messenger);
}

static void lend(struct driver *driver, struct operation *receive, void *bytes, size_t size)
{
    struct messenger *m = driver_enter(driver);

    if (receive->outcome == OUTCOME_PENDING)
        messenger_lend(m, receive, bytes, size);
    driver_leave(driver);
}

static int wait_once(Operation *self, enum patience patience, uint64_t deadline)
{
    struct driver *driver = self->messenger->driver;
    struct operation *operation = self->operation;

    for (size_t wanted;;) {
        WITHOUT_GIL(wanted = driver_wait(driver, operation, patience, deadline));
        if (!wanted)
            return operation->outcome != OUTCOME_PENDING;
        /* Left uninitialised, it costs no memory on the strength of a peer's claim. */
        if (!(self->lent = PyByteArray_FromStringAndSize(NULL, wanted)))
            return -1;
        char *bytes = PyByteArray_AsString(self->lent);
        WITHOUT_GIL(lend(driver, operation, bytes, wanted));
    }
}

int operation_advance(Operation *self, enum patience patience)
{
    return wait_once(self, patience, patience == PATIENCE_NONE ? 0 : driver_now() + FAIR_SHARE_NS);
}

int operation_wait(Operation *self, uint64_t nanoseconds)
{
    uint64_t now = driver_now(), deadline = now + nanoseconds;

    for (uint64_t sleep = FIRST_SLEEP_NS;; sleep = smaller(2 * sleep, LONGEST_SLEEP_NS)) {
        int done = wait_once(self, PATIENCE_SLEEP, smaller(deadline, now + sleep));

        if (done || (now = driver_now()) >= deadline)
            return done;
        if (PyErr_CheckSignals() || !is_open(self)) /* a handler may even fork */
            return -1;
    }
}

static void cancel(struct driver *driver, struct operation *operation)
{
    messenger_cancel(driver_enter(driver), operation);
    driver_leave(driver);
}

void operation_give_up(Operation *self)
{
    WITHOUT_GIL(cancel(self->messenger->driver, self->operation));
}

static void copy_out(struct buffers *to, const struct message *message)
{
    if (message->size < WORTH_THE_GIL)
        buffers_scatter(to, 0, message->bytes, message->size);
    else
        WITHOUT_GIL(buffers_scatter(to, 0, message->bytes, message->size));
}

static PyObject *received(Operation *self)
{
    struct operation *receive = self->operation;

    if (!receive->elastic) {
        if (receive->message)
            copy_out(&receive->buffers, receive->message);
        return PyLong_FromSize_t(receive->size);
    }
    if (!receive->message && receive->size == receive->buffers.size)
        return Py_NewRef(self->lent);
    if (!receive->message) /* the message for which it was lent was given up for a shorter one */
        return PyByteArray_FromStringAndSize(receive->parts[0].bytes, receive->size);
    PyObject *copy = PyByteArray_FromStringAndSize(NULL, receive->size);
    if (copy) {
        struct part whole = {.bytes = PyByteArray_AsString(copy), .length = receive->size};

        copy_out(&(struct buffers){.parts = &whole, .count = 1}, receive->message);
    }
    return copy;
}

PyObject *operation_result(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    enum outcome outcome = self->operation->outcome;
    if (outcome != OUTCOME_DONE)
        return raise_failure(outcome, outcome == OUTCOME_PENDING ? 0 : self->operation->size);
    if (self->operation->kind != OPERATION_RECEIVE)
        Py_RETURN_NONE;
    PyObject *result = received(self);
    /* A handler that is due would raise as soon as we return, and take the message with it. */
    if (result && PyErr_CheckSignals())
        Py_CLEAR(result);
    self->taken = result != NULL;
    return result;
}

static PyObject *as_bool(int result)
{
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *method_advance(Operation *self, PyObject *patience)
{
    long level = PyLong_AsLong(patience);

    return level >= 0 && is_open(self) ? as_bool(operation_advance(self, level)) : NULL;
}

static PyObject *method_wait(Operation *self, PyObject *timeout)
{
    uint64_t nanoseconds;

    if (!is_open(self) || !read_timeout(timeout, &nanoseconds))
        return NULL;
    return as_bool(operation_wait(self, nanoseconds));
}

static PyObject *method_cancel(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    operation_give_up(self);
    return as_bool(self->operation->outcome != OUTCOME_PENDING);
}

static PyObject *method_give_back(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    if (self->operation->kind == OPERATION_RECEIVE && !self->taken)
        give_back(self->messenger->driver, self->operation);
    Py_RETURN_NONE;
}

static PyObject *method_watch(Operation *self, PyObject *arguments)
{
    Poller *poller;
    int result;
    unsigned long long token;

    if (!is_open(self) || !PyArg_ParseTuple(arguments, "O!K", poller_type, &poller, &token))
        return NULL;
    WITHOUT_GIL(result =
                    driver_watch(self->messenger->driver, self->operation, poller->poller, token));
    if (result < 0)
        return result == -EBUSY ? raise_failure(FAILURE_OTHER_LOOP, 0) : raise_errno(-result);
    return as_bool(!result);
}

static PyObject *method_notice_when_done(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    WITHOUT_GIL(driver_notice_when_done(self->messenger->driver, self->operation));
    Py_RETURN_NONE;
}

static PyObject *method_enlist(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    WITHOUT_GIL(driver_enlist(self->messenger->driver, self->operation));
    Py_RETURN_NONE;
}

static PyObject *method_unlist(Operation *self, PyObject *Py_UNUSED(nothing))
{
    if (!is_open(self))
        return NULL;
    if (self->operation->listed)
        driver_unlist(self->messenger->driver, self->operation);
    Py_RETURN_NONE;
}

static PyObject *get_outcome(PyObject *object, void *Py_UNUSED(nothing))
{
    Operation *self = (Operation *)object;

    return is_open(self) ? PyLong_FromLong(self->operation->outcome) : NULL;
}

static PyObject *get_serial(PyObject *object, void *Py_UNUSED(nothing))
{
    Operation *self = (Operation *)object;

    return is_open(self) ? PyLong_FromUnsignedLongLong(self->operation->serial) : NULL;
}

static PyMethodDef methods[] = {
    METHOD("advance", method_advance, METH_O),
    METHOD("wait", method_wait, METH_O),
    METHOD("cancel", method_cancel, METH_NOARGS),
    METHOD("give_back", method_give_back, METH_NOARGS),
    METHOD("result", operation_result, METH_NOARGS),
    METHOD("watch", method_watch, METH_VARARGS),
    METHOD("notice_when_done", method_notice_when_done, METH_NOARGS),
    METHOD("enlist", method_enlist, METH_NOARGS),
    METHOD("unlist", method_unlist, METH_NOARGS),
    METHOD("close", operation_close, METH_NOARGS),
    {0},
};
static PyGetSetDef properties[] = {
    {.name = "outcome", .get = get_outcome}, {.name = "serial", .get = get_serial}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, operation_dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}};
PyType_Spec operation_spec = {"rdmacm_core.messaging._native.Operation", sizeof(Operation), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
