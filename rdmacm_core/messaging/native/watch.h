/* A driver's place with an event loop's poller. The driver's lock guards it. */
#ifndef RDMACM_MESSAGING_WATCH_H
#define RDMACM_MESSAGING_WATCH_H

#include "messenger.h"
#include "poller.h"

struct watch {
    struct poller *poller;
    int descriptor;      /* in the poller's set, or -1 */
    uint32_t operations; /* those with a token, which tasks are waiting for */
};

/* As driver_watch. Gives -EBUSY while tasks of another loop wait. */
int watch_add(struct watch *watch, struct driver *driver, struct operation *operation,
              struct poller *poller, int descriptor, uint64_t token);
/* If the operation is watched, it is no longer, and with has_news its token is reported. */
void watch_remove(struct watch *watch, struct operation *operation, bool has_news);
void watch_leave_set(struct watch *watch);
void watch_leave_poller(struct watch *watch);

#endif
