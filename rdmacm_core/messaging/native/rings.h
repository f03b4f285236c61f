/* The rings: the table of verbs for a backend that only Python can call.
 *
 * What the Messenger posts waits here until Python drains it and posts it for real, and Python
 * pushes the completions. The driver's lock guards them. */
#ifndef RDMACM_MESSAGING_RINGS_H
#define RDMACM_MESSAGING_RINGS_H

#include <sys/queue.h>

#include "../../verbs/native/verbs.h"

struct ring_entry {
    STAILQ_ENTRY(ring_entry) link;
    uint32_t receives; /* if not 0, this is that many receives of that length, and no send */
    struct verbs_request request;
    char bytes[];
};

STAILQ_HEAD(ring_entries, ring_entry);

struct rings {
    struct ring_entries posted;
    const struct progress_calls *progress;
    uint64_t serial;
    const struct verbs_completion *completions; /* Python's, for the length of one call */
    size_t completion_count;
};

/* Both its qp and its cq are the rings. */
extern const struct verbs rings_table;

void rings_init(struct rings *rings, const struct progress_calls *progress, uint64_t serial);
void rings_free_entries(struct ring_entries *entries);

#endif
