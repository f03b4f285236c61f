/* Rail: one queue pair of a Messenger. _native.pyi says what each call does. */
#include "door.h"

#include <string.h>

#include "rings.h"

typedef struct {
    PyObject_HEAD Messenger *messenger;
    struct queue queue; /* its rail is NULL once it is shut */
    struct rings rings;
    struct rail_status last;
} Rail;

/* Runs a statement on the rail, as rail, unless that is shut. */
#define WITH_RAIL(self, statement)                                                                 \
    WITH_MESSENGER((self)->messenger, struct rail *rail = (self)->queue.rail; if (rail) statement)

/* From (bytes' address, length, the adapter's address, lkey, rkey). */
static int read_memory(PyObject *tuple, void *out)
{
    unsigned long long bytes, length, address;
    uint32_t lkey, rkey;

    if (!PyArg_ParseTuple(tuple, "KKKII", &bytes, &length, &address, &lkey, &rkey))
        return 0;
    *(struct memory *)out = (struct memory){(char *)(uintptr_t)bytes, length, address, lkey, rkey};
    return 1;
}

static PyObject *rail_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    unsigned long long calls, qp, cq, pd, serial;
    Messenger *messenger;
    struct layout layout;
    int relaxed, exposes_sinks, error;

    if (!PyArg_ParseTuple(arguments, "O!K(KKKKI)(IIIIIII)(O&O&O&)Ipp", messenger_type, &messenger,
                          &serial, &calls, &qp, &cq, &pd, &layout.max_inline, &layout.slot_size,
                          &layout.slot_count, &layout.credits, &layout.send_depth,
                          &layout.max_frame, &layout.max_request, &layout.transfer_budget,
                          read_memory, &layout.slots, read_memory, &layout.send_ring, read_memory,
                          &layout.probe_sink, &layout.device, &relaxed, &exposes_sinks))
        return NULL;
    layout.relaxed = relaxed;
    layout.exposes_sinks = exposes_sinks;
    Rail *self = usable(messenger) ? (Rail *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self)
        return NULL;
    self->messenger = (Messenger *)Py_NewRef((PyObject *)messenger);
    self->queue.serial = serial;
    rings_init(&self->rings, progress_calls, serial);
    struct verbs_handles native = {(void *)(uintptr_t)calls, (void *)(uintptr_t)qp,
                                   (void *)(uintptr_t)cq, (void *)(uintptr_t)pd};
    struct verbs_handles rings = {&rings_table, &self->rings, &self->rings, NULL};
    WITHOUT_GIL(error = driver_add_rail(messenger->driver, &self->queue, calls ? &native : &rings,
                                        &layout));
    if (!error)
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_errno(-error);
}

/* One that was never shut is garbage together with its queues, so those are not polled again. */
static void rail_dealloc(PyObject *object)
{
    Rail *self = (Rail *)object;
    struct driver *driver = self->messenger->driver;

    if (!driver_inherited(driver)) {
        if (self->queue.rail) {
            driver_end(driver);
            driver_shut_rail(driver, &self->queue);
        }
        rings_free_entries(&self->rings.posted);
    }
    Py_DECREF((PyObject *)self->messenger);
    free_object(object);
}

static PyObject *meet(Rail *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"number", "rank",  "credits",          "slot_size", "writes",
                            "reads",  "probe", "max_message_size", "rejoins",   NULL};
    unsigned long long largest, address;
    struct terms terms;
    int writes, reads, rejoins;

    if (!usable(self->messenger) ||
        !PyArg_ParseTupleAndKeywords(arguments, keywords, "IIIIpp(KII)Kp", names, &terms.number,
                                     &terms.rank, &terms.credits, &terms.slot_size, &writes, &reads,
                                     &address, &terms.probe.rkey, &terms.probe.length, &largest,
                                     &rejoins))
        return NULL;
    terms.writes = writes;
    terms.reads = reads;
    terms.probe.address = address;
    terms.max_message_size = largest;
    terms.rejoins = rejoins;
    WITH_RAIL(self, rail_meet(rail, &terms));
    Py_RETURN_NONE;
}

static PyObject *commit(Rail *self, PyObject *given)
{
    struct proof proof = {0};
    char *bytes;
    Py_ssize_t length;

    if (!usable(self->messenger) || PyBytes_AsStringAndSize(given, &bytes, &length))
        return NULL;
    memcpy(&proof, bytes, smaller(length, sizeof proof));
    WITH_RAIL(self, rail_commit(rail, &proof));
    Py_RETURN_NONE;
}

static PyObject *apply(Rail *self, void (*call)(struct rail *))
{
    if (!usable(self->messenger))
        return NULL;
    WITH_RAIL(self, call(rail));
    Py_RETURN_NONE;
}

static PyObject *admit(Rail *self, PyObject *Py_UNUSED(nothing))
{
    return apply(self, rail_admit);
}

static PyObject *probe(Rail *self, PyObject *Py_UNUSED(nothing))
{
    return apply(self, rail_probe);
}

static PyObject *provide(Rail *self, PyObject *arguments)
{
    struct memory pool;
    int asked;

    if (!usable(self->messenger) || !PyArg_ParseTuple(arguments, "iO&", &asked, read_memory, &pool))
        return NULL;
    WITH_RAIL(self, rail_provide(rail, asked, pool.length ? &pool : NULL));
    Py_RETURN_NONE;
}

static PyObject *lose(Rail *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self->messenger))
        return NULL;
    if (self->queue.rail)
        WITHOUT_GIL(driver_lose_rail(self->messenger->driver, &self->queue));
    Py_RETURN_NONE;
}

/* It keeps the GIL, so that status cannot find the rail half gone. */
static PyObject *shut(Rail *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self->messenger))
        return NULL;
    if (self->queue.rail) {
        self->last = driver_rail_status(self->messenger->driver, &self->queue);
        driver_shut_rail(self->messenger->driver, &self->queue);
    }
    Py_RETURN_NONE;
}

static PyObject *status(Rail *self, PyObject *Py_UNUSED(nothing))
{
    if (!usable(self->messenger))
        return NULL;
    struct rail_status now =
        self->queue.rail ? driver_rail_status(self->messenger->driver, &self->queue) : self->last;
    const struct rail_counters *c = &now.counters;
    return Py_BuildValue("i(iis)NNy#NNKKKK", now.state, now.cause.kind, now.cause.code,
                         now.cause.text, PyBool_FromLong(now.committed),
                         PyBool_FromLong(now.was_up), now.proof.bytes, (Py_ssize_t)sizeof now.proof,
                         PyBool_FromLong(now.probing), PyBool_FromLong(now.unproven), c->answers,
                         c->retired, c->bytes_sent, c->bytes_received);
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

static PyObject *take_posted(Rail *self, PyObject *Py_UNUSED(nothing))
{
    struct ring_entries taken = STAILQ_HEAD_INITIALIZER(taken);
    PyObject *list = usable(self->messenger) ? PyList_New(0) : NULL;

    if (!list)
        return NULL;
    driver_enter(self->messenger->driver);
    STAILQ_CONCAT(&taken, &self->rings.posted);
    driver_leave(self->messenger->driver);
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

static void hand_in(Rail *self, const void *completions, size_t size)
{
    struct messenger *m = driver_enter(self->messenger->driver);

    self->rings.completions = completions;
    self->rings.completion_count = size / sizeof *self->rings.completions;
    while (self->rings.completion_count && messenger_poll(m))
        ;
    self->rings.completion_count = 0; /* if any are left, the rail has been lost */
    driver_leave(self->messenger->driver);
}

static PyObject *push(Rail *self, PyObject *packed)
{
    char *bytes;
    Py_ssize_t size;

    if (!usable(self->messenger) || PyBytes_AsStringAndSize(packed, &bytes, &size))
        return NULL;
    WITHOUT_GIL(hand_in(self, bytes, size));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("meet", meet, METH_VARARGS | METH_KEYWORDS),
    METHOD("commit", commit, METH_O),
    METHOD("admit", admit, METH_NOARGS),
    METHOD("probe", probe, METH_NOARGS),
    METHOD("provide", provide, METH_VARARGS),
    METHOD("lose", lose, METH_NOARGS),
    METHOD("shut", shut, METH_NOARGS),
    METHOD("status", status, METH_NOARGS),
    METHOD("take_posted", take_posted, METH_NOARGS),
    METHOD("push", push, METH_O),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, rail_new}, {Py_tp_dealloc, rail_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec rail_spec = {"rdmacm_core.messaging._native.Rail", sizeof(Rail), 0, Py_TPFLAGS_DEFAULT,
                         slots};
