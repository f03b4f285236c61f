/* The table of verbs through which a Messenger reaches a rail's queue pair and completion queue.
 *
 * It is private to the core. The soft backends, the kernel backend and the rings each fill one in,
 * and a test scripts its own. A call that returns int gives a negative errno on failure. Only wait
 * may sleep, and only it is called without the Messenger's lock.
 */
#ifndef RDMACM_VERBS_H
#define RDMACM_VERBS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both have the values of libibverbs. */
enum verbs_opcode { VERBS_WRITE = 0, VERBS_SEND = 2, VERBS_READ = 4 };
enum verbs_status { VERBS_SUCCESS = 0, VERBS_TOO_LONG = 1, VERBS_BAD_KEY = 4, VERBS_FLUSHED = 5 };

enum { VERBS_BATCH = 64 }; /* the most requests or completions in one call */

struct verbs_request {
    uint64_t id, address, remote_address;
    const void *inline_data; /* if set, a SEND of a copy of this, in place of address and lkey */
    uint32_t length, lkey, rkey;
    enum verbs_opcode opcode;
    bool signaled;
};

struct verbs_completion {
    uint64_t id;
    uint32_t status, length;
};

struct verbs {
    /* A request with inline data comes alone. */
    int (*post_send)(void *qp, const struct verbs_request *requests, int count);
    /* Post count receives that lie back to back, with rising ids. */
    int (*post_recv)(void *qp, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                     uint64_t id);
    int (*poll)(void *cq, struct verbs_completion *completions, int most);
    /* Where this is set, what is posted may wait until it is called, and then go together. */
    void (*transmit)(void *qp);

    /* These four are set where registering is free and a key can be pointed at other memory.
     *
     * open_source returns a key that reads memory at its own address. open_window returns one that
     * the peer may write from address 0 on; it takes no memory until it is moved or written. */
    int64_t (*open_source)(void *pd, const void *memory, size_t length);
    int64_t (*open_window)(void *pd, size_t length);
    /* Copy what is behind the key, or only what the peer wrote, and carry on in the new place. With
     * no memory, a window becomes as it was opened, unless it has been written. */
    int (*move)(void *pd, uint32_t key, void *memory, size_t length, bool written_only);
    void (*revoke)(void *pd, uint32_t key);
    /* Hints, which may be NULL. All of this memory is about to be written. The pages of the receive
     * slots may be given back, unless a message is in them. */
    void (*prefault)(void *memory, size_t length);
    void (*discard_slots)(void *qp, void *memory, size_t length);

    /* The rest is for waiting, and is NULL where completions are pushed from outside.
     *
     * wait does the backend's work until there is something to poll, wake is called or the time is
     * up. It gives -EINTR for a signal. */
    int (*wait)(void *cq, uint64_t nanoseconds, bool spin);
    /* End the wait, or with nobody waiting make the doorbell readable. */
    void (*wake)(void *cq);
    /* A descriptor that turns readable when there is something to poll. arm quiets it, and with
     * for_loop also the queue's own descriptor, which an event loop then watches. */
    int (*doorbell)(void *cq);
    int (*descriptor)(void *cq);
    int (*arm)(void *cq, bool for_loop);
    /* Hints, which may be NULL. A caller has come or gone, and while here needs no doorbell. Nobody
     * will call wait soon, so the backend must look after itself. */
    void (*attend)(void *cq, bool present);
    void (*hand_back)(void *cq);
};

/* What the soft core lends every Messenger: its progress thread, and its way to the service. */
struct soft_engine;
struct progress_calls {
    const struct soft_api *api;
    /* With the engine's lock: a caller has just driven it, so the thread should keep off. */
    void (*renew_lease)(struct soft_engine *engine);
    /* Have the thread run the engine in a tenth of a millisecond, whoever has the lease. */
    bool (*remind)(struct soft_engine *engine);
    /* Before taking the engine's lock for another turn: let those who wait for it go first. */
    void (*give_way)(const struct soft_engine *engine);
    void (*notify)(uint64_t serial, uint32_t code, uint32_t detail);
    const unsigned *generation; /* rises in a forked child */
};

struct verbs_handles {
    const struct verbs *calls;
    void *qp, *cq, *pd;
};

#endif
