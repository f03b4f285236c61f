/* A poller: one descriptor through which an event loop drives any number of Messengers, and hears
 * of the operations that have news, whichever thread made it. */
#ifndef RDMACM_MESSAGING_POLLER_H
#define RDMACM_MESSAGING_POLLER_H

#include <stddef.h>
#include <stdint.h>

enum { POLLER_BATCH = 64 };

struct driver;

/* NULL sets errno. */
struct poller *poller_create(void);
struct poller *poller_get(struct poller *poller);
void poller_put(struct poller *poller);
int poller_descriptor(const struct poller *poller);
int poller_add(struct poller *poller, int descriptor, struct driver *driver);
void poller_remove(struct poller *poller, int descriptor);
/* Make room for one more report, so that reporting cannot fail; or give that room up. */
int poller_reserve(struct poller *poller);
void poller_forgo(struct poller *poller);
void poller_report(struct poller *poller, uint64_t token);
/* A round of the loop: find the drivers that are ready, drive them, then take the reports until
 * that returns 0. No driver may be freed during the first, which takes a reference to each. */
int poller_ready(struct poller *poller, struct driver *drivers[POLLER_BATCH]);
size_t poller_take(struct poller *poller, uint64_t tokens[POLLER_BATCH]);

#endif
