/* The door: the Python types of rdmacm_core.messaging._native, which _native.pyi describes.
 *
 * It is a plain extension and not cffi, because a call must hold the caller's buffers, run signal
 * handlers while it waits and hand back a bytearray, with no Python between those steps in which an
 * exception could lose a message or free memory that is in use. Python's API is only ever used on
 * the caller's thread, and never under the driver's lock.
 */
#ifndef RDMACM_MESSAGING_DOOR_H
#define RDMACM_MESSAGING_DOOR_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "driver.h"

/* Failures of the door's own, which continue enum outcome. */
enum { FAILURE_INHERITED = 100, FAILURE_BAD_TIMEOUT, FAILURE_BAD_SPAN, FAILURE_OTHER_LOOP };

typedef struct {
    PyObject_HEAD struct driver *driver;
} Messenger;

typedef struct {
    PyObject_HEAD struct region *region;
} Keys;

typedef struct {
    PyObject_HEAD struct exports *exports;
} Exports;

typedef struct {
    PyObject_HEAD Messenger *messenger;
    struct operation *operation; /* NULL once it is closed */
    PyObject *lent;              /* the bytearray into which an elastic receive lands */
    Py_buffer *views, only_view;
    size_t view_count;
    bool taken; /* its result has been handed over */
} Operation;

typedef struct {
    PyObject_HEAD struct poller *poller;
} Poller;

#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

/* Runs a statement on the Messenger, as m. The calls that use this are rare and short. */
#define WITH_MESSENGER(object, statement)                                                          \
    WITHOUT_GIL(struct messenger *m = driver_enter((object)->driver); (void)m; statement;          \
                driver_leave((object)->driver))

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* door.c */
extern PyTypeObject *messenger_type, *operation_type, *poller_type, *keys_type, *exports_type;
extern const struct progress_calls *progress_calls;
/* Both raise and return NULL. */
PyObject *raise_failure(int code, size_t size);
PyObject *raise_errno(int code);
bool usable(const Messenger *messenger);
bool takes_arguments(Py_ssize_t given, Py_ssize_t wanted);
bool read_timeout(PyObject *timeout, uint64_t *nanoseconds);
void free_object(PyObject *object);

/* door_operation.c */
extern PyType_Spec operation_spec;
/* buffers is None, one part or a list of them. A part is a buffer, or for a registered one a tuple
 * of the buffer and the Keys of its region. */
Operation *operation_new(Messenger *messenger, enum operation_kind kind, PyObject *buffers);
/* Both return whether it is done, or -1 with an exception. */
int operation_advance(Operation *self, enum patience patience);
int operation_wait(Operation *self, uint64_t nanoseconds);
void operation_give_up(Operation *self);
PyObject *operation_result(Operation *self, PyObject *unused);

/* door_messenger.c, door_rail.c and door_memory.c */
extern PyType_Spec messenger_spec, rail_spec, keys_spec, exports_spec;

#endif
