/* Messenger: turns Python's arguments into calls on a driver. _native.pyi says what each does. */
#include "door.h"

#include <errno.h>
#include <string.h>

/* Runs a statement on the Messenger, as m. The calls that use this are rare and short. */
#define WITH_MESSENGER(self, statement)                                                            \
    WITHOUT_GIL(struct messenger *m = driver_enter((self)->driver); statement;                     \
                driver_leave((self)->driver))

/* From (bytes' address, length, the adapter's address, lkey, rkey). */
static int read_memory(PyObject *tuple, void *out)
{
    unsigned long long bytes, length, address;
    uint32_t lkey, rkey;

    if (!PyArg_ParseTuple(tuple, "KKKII", &bytes, &length, &address, &lkey, &rkey))
        return 0;
    *(struct memory *)out =
        (struct memory){(char *)(uintptr_t)bytes, length, address, lkey, rkey, true};
    return 1;
}

static PyObject *messenger_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"handles",         "serial",           "raw",       "slots",
                            "send_ring",       "probe_sink",       "slot_size", "slot_count",
                            "send_depth",      "max_inline",       "max_frame", "max_request",
                            "transfer_budget", "max_message_size", NULL};
    unsigned long long calls, qp, cq, pd, serial, largest;
    struct layout layout;
    int raw;

    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "(KKKK)KpO&O&O&IIIIIIIK", names, &calls,
                                     &qp, &cq, &pd, &serial, &raw, read_memory, &layout.slots,
                                     read_memory, &layout.send_ring, read_memory,
                                     &layout.probe_sink, &layout.slot_size, &layout.slot_count,
                                     &layout.send_depth, &layout.max_inline, &layout.max_frame,
                                     &layout.max_request, &layout.transfer_budget, &largest))
        return NULL;
    layout.raw = raw;
    layout.max_message_size = largest;
    Messenger *self = (Messenger *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    rings_init(&self->rings, progress_calls, serial);
    struct verbs_handles native = {(void *)(uintptr_t)calls, (void *)(uintptr_t)qp,
                                   (void *)(uintptr_t)cq, (void *)(uintptr_t)pd};
    struct verbs_handles rings = {&rings_table, &self->rings, &self->rings, NULL};
    if ((self->driver = driver_create(calls ? &native : &rings, &layout, serial)))
        return (PyObject *)self;
    int error = errno;
    Py_DECREF((PyObject *)self);
    return raise_errno(error);
}

static void messenger_dealloc(PyObject *object)
{
    Messenger *self = (Messenger *)object;

    if (self->driver && driver_inherited(self->driver))
        return free_object(object);
    if (self->driver) {
        driver_end(self->driver);
        driver_put(self->driver);
    }
    rings_free_entries(&self->rings.posted);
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

/* The spans are copied before they are checked, so that the caller cannot change them after. */
static bool describe(struct operation *operation, const Py_buffer *pairs, const Py_buffer *spans,
                     size_t columns, const Py_buffer *notify)
{
    size_t span_count = columns ? spans->len / (columns * sizeof(int64_t)) : 0;
    struct transfer *transfer = operation->transfer =
        transfer_create(pairs->len / sizeof(struct pair), span_count, columns);
    struct memory part = {.bytes = notify->buf, .length = notify->len};
    struct buffers message = {.parts = &part, .count = 1, .size = part.length};

    if (!transfer || (notify->obj && !(transfer->notify = operation_create_copy(&message))))
        return PyErr_NoMemory();
    memcpy(transfer->pairs, pairs->buf, transfer->pair_count * sizeof(struct pair));
    if (span_count)
        memcpy(transfer->spans, spans->buf, span_count * columns * sizeof(int64_t));
    size_t bad = transfer_check(transfer);
    return bad == span_count || raise_failure(FAILURE_BAD_SPAN, bad);
}

static PyObject *start_transfer(Messenger *self, PyObject *arguments)
{
    Py_buffer pairs, spans, notify;
    int reads, columns, confirmed;

    if (!PyArg_ParseTuple(arguments, "py*y*iz*p", &reads, &pairs, &spans, &columns, &notify,
                          &confirmed))
        return NULL;
    Operation *operation = operation_new(self, OPERATION_TRANSFER, Py_None);
    if (operation && describe(operation->operation, &pairs, &spans, columns, &notify)) {
        operation->operation->transfer->opcode = reads ? VERBS_READ : VERBS_WRITE;
        operation->operation->transfer->confirmed = confirmed;
    } else {
        Py_CLEAR(operation);
    }
    PyBuffer_Release(&pairs);
    PyBuffer_Release(&spans);
    PyBuffer_Release(&notify);
    return started(operation, PATIENCE_NONE);
}

static PyObject *next_finished(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    return usable(self) ? PyLong_FromUnsignedLongLong(driver_next_finished(self->driver)) : NULL;
}

/* Life */

static PyObject *meet(Messenger *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"credits", "slot_size", "max_message_size", "writes", "reads",
                            "probe",   NULL};
    unsigned long long largest, address;
    struct terms terms;
    int writes, reads;

    if (!usable(self) ||
        !PyArg_ParseTupleAndKeywords(arguments, keywords, "IIKpp(KII)", names, &terms.credits,
                                     &terms.slot_size, &largest, &writes, &reads, &address,
                                     &terms.probe_key, &terms.probe_length))
        return NULL;
    terms.max_message_size = largest;
    terms.writes = writes;
    terms.reads = reads;
    terms.probe_address = address;
    WITH_MESSENGER(self, messenger_meet(m, &terms));
    Py_RETURN_NONE;
}

static PyObject *open_messenger(Messenger *self, PyObject *arguments)
{
    struct proof proof = {0};
    const char *bytes;
    Py_ssize_t length;

    if (!usable(self) || !PyArg_ParseTuple(arguments, "z#", &bytes, &length))
        return NULL;
    if (bytes)
        memcpy(&proof, bytes, smaller(length, sizeof proof));
    WITH_MESSENGER(self, messenger_open(m, bytes ? &proof : NULL));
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

static PyObject *lose(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITH_MESSENGER(self, messenger_lose(m));
    Py_RETURN_NONE;
}

static PyObject *end(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self))
        return NULL;
    WITHOUT_GIL(driver_end(self->driver));
    Py_RETURN_NONE;
}

static PyObject *provide(Messenger *self, PyObject *arguments)
{
    struct memory pool;
    int asked;

    if (!usable(self) || !PyArg_ParseTuple(arguments, "iO&", &asked, read_memory, &pool))
        return NULL;
    WITH_MESSENGER(self, messenger_provide(m, asked, pool.length ? &pool : NULL));
    Py_RETURN_NONE;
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
    return Py_BuildValue("iiisNNKKKKKKKKKy#", now.state, now.cause.kind, now.cause.code,
                         now.cause.text, PyBool_FromLong(now.opened), PyBool_FromLong(now.in_doubt),
                         c->messages_sent, c->messages_received, c->bytes_sent, c->bytes_received,
                         c->bytes_read, c->bytes_written, c->credit_waits, c->answers, c->retired,
                         now.proof.bytes, (Py_ssize_t)sizeof now.proof);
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

/* The rings */

static PyObject *describe_entry(const struct ring_entry *entry)
{
    const struct verbs_request *request = &entry->request;

    return Py_BuildValue("IiKNy#(KII)KI", entry->receives, request->opcode, request->id,
                         PyBool_FromLong(request->signaled), request->inline_data,
                         (Py_ssize_t)request->length, request->address, request->length,
                         request->lkey, request->remote_address, request->rkey);
}

static PyObject *take_posted(Messenger *self, PyObject *Py_UNUSED(nothing))
{
    struct ring_entries taken = STAILQ_HEAD_INITIALIZER(taken);
    PyObject *list = usable(self) ? PyList_New(0) : NULL;

    if (!list)
        return NULL;
    driver_enter(self->driver);
    STAILQ_CONCAT(&taken, &self->rings.posted);
    driver_leave(self->driver);
    for (struct ring_entry *entry = STAILQ_FIRST(&taken); entry && list;
         entry = STAILQ_NEXT(entry, link)) {
        PyObject *item = describe_entry(entry);

        if (!item || PyList_Append(list, item))
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    rings_free_entries(&taken);
    return list;
}

static void hand_in(Messenger *self, const void *completions, size_t size)
{
    driver_enter(self->driver);
    self->rings.completions = completions;
    self->rings.completion_count = size / sizeof *self->rings.completions;
    driver_leave(self->driver); /* which handles them all, unless the Messenger ends first */
}

static PyObject *push(Messenger *self, PyObject *packed)
{
    char *bytes;
    Py_ssize_t size;

    if (!usable(self) || PyBytes_AsStringAndSize(packed, &bytes, &size))
        return NULL;
    WITHOUT_GIL(hand_in(self, bytes, size));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("call", call, METH_FASTCALL),
    METHOD("start", start, METH_FASTCALL),
    METHOD("start_transfer", start_transfer, METH_VARARGS),
    METHOD("next_finished", next_finished, METH_NOARGS),
    METHOD("meet", meet, METH_VARARGS | METH_KEYWORDS),
    METHOD("open", open_messenger, METH_VARARGS),
    METHOD("set_receive_limit", set_receive_limit, METH_O),
    METHOD("catch_up", catch_up, METH_NOARGS),
    METHOD("announce_abort", announce_abort, METH_NOARGS),
    METHOD("lose", lose, METH_NOARGS),
    METHOD("end", end, METH_NOARGS),
    METHOD("provide", provide, METH_VARARGS),
    METHOD("rest", rest, METH_NOARGS),
    METHOD("status", status, METH_NOARGS),
    METHOD("descriptor", descriptor, METH_NOARGS),
    METHOD("close_descriptor", close_descriptor, METH_NOARGS),
    METHOD("take_posted", take_posted, METH_NOARGS),
    METHOD("push", push, METH_O),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, messenger_new}, {Py_tp_dealloc, messenger_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec messenger_spec = {"rdmacm_core.messaging._native.Messenger", sizeof(Messenger), 0,
                              Py_TPFLAGS_DEFAULT, slots};
