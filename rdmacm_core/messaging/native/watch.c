#include "watch.h"

#include <errno.h>

int watch_add(struct watch *watch, struct driver *driver, struct operation *operation,
              struct poller *poller, int descriptor, uint64_t token)
{
    int error = 0;

    if (watch->poller != poller) {
        if (watch->operations)
            return -EBUSY;
        watch_leave_poller(watch);
        watch->poller = poller_get(poller);
    }
    if (watch->descriptor < 0 && descriptor >= 0) {
        if ((error = poller_add(poller, descriptor, driver)))
            return error;
        watch->descriptor = descriptor;
    }
    if (!operation->token && !(error = poller_reserve(poller)))
        watch->operations++;
    if (!error)
        operation->token = token;
    return error;
}

void watch_remove(struct watch *watch, struct operation *operation, bool has_news)
{
    if (!operation->token)
        return;
    if (has_news)
        poller_report(watch->poller, operation->token);
    else
        poller_forgo(watch->poller);
    operation->token = 0;
    watch->operations--;
}

void watch_leave_set(struct watch *watch)
{
    if (watch->descriptor >= 0)
        poller_remove(watch->poller, watch->descriptor);
    watch->descriptor = -1;
}

void watch_leave_poller(struct watch *watch)
{
    watch_leave_set(watch);
    if (watch->poller)
        poller_put(watch->poller);
    watch->poller = NULL;
}
