/* Messenger: turns Python's arguments into calls on a driver. _native.pyi says what each does. */
#include "door.h"

#include <string.h>

static PyObject *messenger_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"serial", "raw", "max_message_size", NULL};
    unsigned long long serial, largest;
    int raw;

    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "KpK", names, &serial, &raw, &largest))
        return NULL;
    Messenger *self = (Messenger *)PyType_GenericAlloc(type, 0);
    if (!self || (self->driver = driver_create(raw, largest, serial)))
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return PyErr_NoMemory();
}

static void messenger_dealloc(PyObject *object)
{
    Messenger *self = (Messenger *)object;

    if (self->driver && !driver_inherited(self->driver)) {
        driver_end(self->driver);
        driver_put(self->driver);
    }
    free_object(object);
}

/* Operations */

static Operation *operation_from(Messenger *self, PyObject *const *arguments, Py_ssize_t count)
{
    long kind = takes_arguments(count, 3) ? PyLong_AsLong(arguments[0]) : -1;

    return kind < 0 ? NULL : operation_new(self, kind, arguments[1]);
}

static PyObject *send_copy(Messenger *self, struct buffers *message)
{
    enum outcome outcome;
    size_t limit = 0;

    WITHOUT_GIL(outcome = driver_send_copy(self->driver, message, &limit));
    return outcome == OUTCOME_DONE ? Py_NewRef(Py_None) : raise_failure(outcome, limit);
}

static PyObject *run(Operation *operation, uint64_t nanoseconds)
{
    if (!nanoseconds && operation->operation->kind == OPERATION_SEND)
        return send_copy(operation->messenger, &operation->operation->buffers);
    int done = operation_wait(operation, nanoseconds);
    if (!done)
        operation_give_up(operation);
    return done < 0 ? NULL : operation_result(operation, NULL);
}

static PyObject *call(Messenger *self, PyObject *const *arguments, Py_ssize_t count)
{
    Operation *operation = operation_from(self, arguments, count);
    uint64_t nanoseconds;

    if (!operation)
        return NULL;
    PyObject *result =
        read_timeout(arguments[2], &nanoseconds) ? run(operation, nanoseconds) : NULL;
    Py_DECREF((PyObject *)operation);
    return result;
}

static PyObject *started(Operation *operation, long patience)
{
    if (operation && (patience < 0 || operation_advance(operation, patience) < 0))
        Py_CLEAR(operation);
    return (PyObject *)operation;
}

static PyObject *start(Messenger *self, PyObject *const *arguments, Py_ssize_t count)
{
    Operation *operation = operation_from(self, arguments, count);

    return operation ? started(operation, PyLong_AsLong(arguments[2])) : NULL;
}

/* From (Keys, offset, length, and the token's address, rkey and length). */
static bool read_pair(PyObject *tuple, struct pair *pair)
{
    unsigned long long offset, length, remote_address, remote_length;
    Keys *keys;
    uint32_t rkey;

    if (!tuple || !PyArg_ParseTuple(tuple, "O!KKKIK", keys_type, &keys, &offset, &length,
                                    &remote_address, &rkey, &remote_length))
        return false;
    *pair = (struct pair){.region = region_get(keys->region),
                          .offset = offset,
                          .length = length,
                          .remote_address = remote_address,
                          .remote_length = remote_length,
                          .rkey = rkey};
    return true;
}

/* The rows are copied before they are checked, so that the caller cannot change them after. */
static bool describe(struct operation *operation, PyObject *pairs, const Py_buffer *rows,
                     size_t columns, const Py_buffer *notify)
{
    size_t row_size = columns * sizeof(int64_t), row_count = columns ? rows->len / row_size : 0;
    struct transfer *transfer = operation->transfer =
        transfer_create(PyList_Size(pairs), row_count, columns);
    struct part part = {.bytes = notify->buf, .length = notify->len};
    struct buffers message = buffers_of(&part);

    if (!transfer || (notify->obj && !(transfer->notify = operation_create_copy(&message))))
        return PyErr_NoMemory();
    for (size_t i = 0; i < transfer->spans.pair_count; i++)
        if (!read_pair(PyList_GetItem(pairs, i), &transfer->spans.pairs[i]))
            return false;
    if (row_count)
        memcpy(transfer->spans.rows, rows->buf, row_count * row_size);
    size_t bad = spans_check(&transfer->spans);
    return bad == row_count || raise_failure(FAILURE_BAD_SPAN, bad);
}

static PyObject *start_transfer(Messenger *self, PyObject *arguments)
{
    PyObject *pairs;
    Py_buffer rows, notify;
    int reads, columns, held;

    if (!PyArg_ParseTuple(arguments, "pO!y*iz*p", &reads, &PyList_Type, &pairs, &rows, &columns,
                          &notify, &held))
        return NULL;
    Operation *operation = operation_new(self, OPERATION_TRANSFER, Py_None);
    if (operation && describe(operation->operation, pairs, &rows, columns, &notify)) {
        operation->operation->transfer->opcode = reads ? VERBS_READ : VERBS_WRITE;
        operation->operation->transfer->held = held;
    } else {
        Py_CLEAR(operation);
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&notify);
    return started(operation, PATIENCE_NONE);
}

static PyObject *next_finished(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    return usable(self) ? PyLong_FromUnsignedLongLong(driver_next_finished(self->driver)) : NULL;
}

/* Life */

static PyObject *serve(Messenger *self, PyObject *arguments)
{
    Exports *table;
    unsigned long long name;

    if (!usable(self) || !PyArg_ParseTuple(arguments, "O!K", exports_type, &table, &name))
        return NULL;
    WITH_MESSENGER(self, messenger_serve(m, table->exports, name));
    Py_RETURN_NONE;
}

static PyObject *revoke_export(Messenger *self, PyObject *number)
{
    unsigned long long id = PyLong_AsUnsignedLongLong(number);

    if (PyErr_Occurred() || !usable(self))
        return NULL;
    WITH_MESSENGER(self, messenger_revoke(m, id));
    Py_RETURN_NONE;
}

static PyObject *expect_question(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITHOUT_GIL(driver_expect_question(self->driver));
    Py_RETURN_NONE;
}

static PyObject *set_receive_limit(Messenger *self, PyObject *number)
{
    unsigned long long limit = PyLong_AsUnsignedLongLong(number);

    if (PyErr_Occurred() || !usable(self))
        return NULL;
    WITH_MESSENGER(self, messenger_set_receive_limit(m, limit));
    Py_RETURN_NONE;
}

static PyObject *catch_up(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITHOUT_GIL(driver_poll(self->driver));
    Py_RETURN_NONE;
}

static PyObject *announce_abort(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITH_MESSENGER(self, messenger_announce_abort(m));
    Py_RETURN_NONE;
}

static PyObject *expect_no_rail(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITH_MESSENGER(self, messenger_expect_no_rail(m));
    Py_RETURN_NONE;
}

static PyObject *end(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITHOUT_GIL(driver_end(self->driver));
    Py_RETURN_NONE;
}

static PyObject *unwatch(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    bool over;

    if (!usable(self))
        return NULL;
    WITH_MESSENGER(self, over = messenger_unwatch(m));
    return PyBool_FromLong(over);
}

static PyObject *rest(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    bool rested;

    if (!usable(self))
        return NULL;
    WITH_MESSENGER(self, rested = messenger_rest(m));
    return PyBool_FromLong(rested);
}

static PyObject *status(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    struct status now = driver_status(self->driver);
    const struct counters *c = &now.counters;
    return Py_BuildValue("i(iis)NNKKKKKKK", now.state, now.cause.kind, now.cause.code,
                         now.cause.text, PyBool_FromLong(now.in_doubt), PyBool_FromLong(now.busy),
                         c->messages_sent, c->messages_received, c->bytes_sent, c->bytes_received,
                         c->bytes_read, c->bytes_written, c->credit_waits);
}

static PyObject *has_ended(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    return PyBool_FromLong(driver_status(self->driver).state == MESSENGER_ENDED);
}

static PyObject *descriptor(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    int result = driver_descriptor(self->driver);
    return result < 0 ? raise_errno(-result) : PyLong_FromLong(result);
}

static PyObject *close_descriptor(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    driver_close_descriptor(self->driver);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("call", call, METH_FASTCALL),
    METHOD("start", start, METH_FASTCALL),
    METHOD("start_transfer", start_transfer, METH_VARARGS),
    METHOD("next_finished", next_finished, METH_NOARGS),
    METHOD("serve", serve, METH_VARARGS),
    METHOD("revoke", revoke_export, METH_O),
    METHOD("expect_question", expect_question, METH_NOARGS),
    METHOD("set_receive_limit", set_receive_limit, METH_O),
    METHOD("catch_up", catch_up, METH_NOARGS),
    METHOD("announce_abort", announce_abort, METH_NOARGS),
    METHOD("expect_no_rail", expect_no_rail, METH_NOARGS),
    METHOD("end", end, METH_NOARGS),
    METHOD("unwatch", unwatch, METH_NOARGS),
    METHOD("rest", rest, METH_NOARGS),
    METHOD("status", status, METH_NOARGS),
    METHOD("has_ended", has_ended, METH_NOARGS),
    METHOD("descriptor", descriptor, METH_NOARGS),
    METHOD("close_descriptor", close_descriptor, METH_NOARGS),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, messenger_new}, {Py_tp_dealloc, messenger_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec messenger_spec = {"rdmacm_core.messaging._native.Messenger", sizeof(Messenger), 0,
                              Py_TPFLAGS_DEFAULT, slots};
