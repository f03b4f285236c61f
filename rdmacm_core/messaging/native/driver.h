/* The driver: a Messenger's host, which adds the lock, the clock and the waiting.
 *
 *  - One lock guards the Messenger, and no Python code runs under it. So a signal handler or a
 *    finalizer never finds a Messenger half changed, and may use the one that it interrupted.
 *  - A caller that waits does the backend's work itself. One of them, the leader, sleeps on the
 *    queue in front (queues.h); the others sleep until their own operation has news or it leaves.
 *  - A caller that leaves keeps a short lease. Once that has run out, the progress thread drives
 *    the Messenger whenever the doorbell rings, and it alone takes in what nobody has asked for.
 *  - Nobody keeps the lock for more than a turn of a few rounds, however fast the backend is.
 *  - Completions are only ever taken under the lock, so an interrupted wait loses none.
 *
 * No call here may be made on a driver that was inherited through fork, but driver_inherited.
 */
#ifndef RDMACM_MESSAGING_DRIVER_H
#define RDMACM_MESSAGING_DRIVER_H

#include "queues.h"

struct driver;
struct poller;

enum patience {
    PATIENCE_NONE,  /* look at what has completed, and no more */
    PATIENCE_POLL,  /* do the backend's work once */
    PATIENCE_SPIN,  /* and for some microseconds, if that has paid lately */
    PATIENCE_SLEEP, /* and then sleep */
};

void driver_init(const struct progress_calls *calls);
uint64_t driver_now(void);
/* Notices go to the service under that serial. NULL if there is no memory. */
struct driver *driver_create(bool raw, uint64_t max_message_size, uint64_t serial);
bool driver_inherited(const struct driver *driver);
void driver_get(struct driver *driver);
void driver_put(struct driver *driver);
/* Any call on the Messenger may be made between these two. */
struct messenger *driver_enter(struct driver *driver);
void driver_leave(struct driver *driver);
/* Start the operation, if it is new. Then wait until it is done or wants a buffer, the deadline
 * comes, or a signal may have. Returns the size of the buffer that it wants, or 0. */
size_t driver_wait(struct driver *driver, struct operation *operation, enum patience patience,
                   uint64_t deadline);
/* Send a copy, if that can start without waiting. Returns OUTCOME_DONE or why not. */
enum outcome driver_send_copy(struct driver *driver, struct buffers *message, size_t *limit);
/* Nobody holds the operation any more. All but a transfer or a close is cancelled. */
void driver_drop(struct driver *driver, struct operation *operation);
/* Do the backend's work once, unless a caller is doing so. */
void driver_poll(struct driver *driver);
/* The peer is about to ask for a key, so for the next few calls nobody keeps a lease. */
void driver_expect_question(struct driver *driver);
struct status driver_status(struct driver *driver);
struct rail_status driver_rail_status(struct driver *driver, const struct queue *queue);

/* Only one thread at a time may make the next four calls.
 *
 * Give the queue, which has its serial, a rail. Returns a negative errno on failure. */
int driver_add_rail(struct driver *driver, struct queue *queue, const struct verbs_handles *verbs,
                    const struct layout *layout);
/* Lose the rail, and return once no thread is using its queues. */
void driver_lose_rail(struct driver *driver, struct queue *queue);
/* As rail_shut, after that or driver_end. The queue may then be freed. */
void driver_shut_rail(struct driver *driver, struct queue *queue);
/* End the Messenger, and return once no thread is using any of its queues. */
void driver_end(struct driver *driver);

/* An eventfd that is readable while there is a message, a listed transfer that is done, room for a
 * send that was refused, or the end. Returns a negative errno on failure. */
int driver_descriptor(struct driver *driver);
void driver_close_descriptor(struct driver *driver);
/* The serial of a listed transfer that is done, which is then no longer listed; or 0. */
uint64_t driver_next_finished(struct driver *driver);
void driver_enlist(struct driver *driver, struct operation *transfer);
void driver_unlist(struct driver *driver, struct operation *transfer);

/* Have NOTICE_DONE sent when the operation is done, unless it already is. */
void driver_notice_when_done(struct driver *driver, struct operation *operation);

/* Have the poller report token when the operation next has news, and meanwhile drive us. 1 means
 * that it has news already. */
int driver_watch(struct driver *driver, struct operation *operation, struct poller *poller,
                 uint64_t token);
/* The poller has seen our descriptor ready. */
void driver_on_readable(struct driver *driver);

#endif
