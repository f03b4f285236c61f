/* Keys and Exports: registered memory as Messengers know it. _native.pyi says what each call does.
 * All of these keep the GIL, so only one thread at a time changes either. */
#include "door.h"

static PyObject *keys_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    unsigned long long place, length;
    int on_host;

    if (!PyArg_ParseTuple(arguments, "KKp", &place, &length, &on_host))
        return NULL;
    Keys *self = (Keys *)PyType_GenericAlloc(type, 0);
    if (!self || (self->region = region_create(place, length, on_host)))
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return PyErr_NoMemory();
}

static void keys_dealloc(PyObject *self)
{
    region_put(((Keys *)self)->region);
    free_object(self);
}

static PyObject *keys_add(Keys *self, PyObject *arguments)
{
    unsigned long long address, witness;
    struct key key;

    if (!PyArg_ParseTuple(arguments, "IIKII(KII)", &key.device, &key.access, &address, &key.lkey,
                          &key.rkey, &witness, &key.witness.rkey, &key.witness.length))
        return NULL;
    key.address = address;
    key.witness.address = witness;
    return region_add_key(self->region, key) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *keys_close(Keys *self, PyObject *Py_UNUSED(nothing))
{
    self->region->closed = true;
    Py_RETURN_NONE;
}

static PyMethodDef keys_methods[] = {
    METHOD("add", keys_add, METH_VARARGS), METHOD("close", keys_close, METH_NOARGS), {0}};
static PyType_Slot keys_slots[] = {
    {Py_tp_new, keys_new}, {Py_tp_dealloc, keys_dealloc}, {Py_tp_methods, keys_methods}, {0}};
PyType_Spec keys_spec = {"rdmacm_core.messaging._native.Keys", sizeof(Keys), 0, Py_TPFLAGS_DEFAULT,
                         keys_slots};

static PyObject *exports_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                             PyObject *Py_UNUSED(keywords))
{
    Exports *self = (Exports *)PyType_GenericAlloc(type, 0);

    if (!self || (self->exports = exports_create()))
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return PyErr_NoMemory();
}

static void exports_dealloc(PyObject *object)
{
    Exports *self = (Exports *)object;

    if (self->exports)
        exports_put(self->exports);
    free_object(object);
}

static PyObject *add_export(Exports *self, PyObject *arguments)
{
    unsigned long long id;
    Keys *keys;
    uint32_t access;

    if (!PyArg_ParseTuple(arguments, "KO!I", &id, keys_type, &keys, &access))
        return NULL;
    return exports_add(self->exports, id, keys->region, access) ? Py_NewRef(Py_None)
                                                                : PyErr_NoMemory();
}

static PyObject *withdraw(Exports *self, PyObject *number)
{
    unsigned long long id = PyLong_AsUnsignedLongLong(number);

    return PyErr_Occurred() ? NULL
                            : PyLong_FromUnsignedLongLong(exports_withdraw(self->exports, id));
}

static PyMethodDef exports_methods[] = {
    METHOD("add", add_export, METH_VARARGS), METHOD("withdraw", withdraw, METH_O), {0}};
static PyType_Slot exports_slots[] = {{Py_tp_new, exports_new},
                                      {Py_tp_dealloc, exports_dealloc},
                                      {Py_tp_methods, exports_methods},
                                      {0}};
PyType_Spec exports_spec = {"rdmacm_core.messaging._native.Exports", sizeof(Exports), 0,
                            Py_TPFLAGS_DEFAULT, exports_slots};
