/* See rings.h. */
#include "rings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "messenger.h"

void rings_init(struct rings *rings, const struct progress_calls *progress, uint64_t serial)
{
    *rings = (struct rings){.progress = progress, .serial = serial};
    STAILQ_INIT(&rings->posted);
}

void rings_free_entries(struct ring_entries *entries)
{
    for (struct ring_entry *first; (first = STAILQ_FIRST(entries)); free(first))
        STAILQ_REMOVE_HEAD(entries, link);
}

static int append(struct rings *rings, const struct verbs_request *request, uint32_t receives)
{
    size_t copied = request->inline_data ? request->length : 0;
    struct ring_entry *entry = malloc(sizeof *entry + copied);

    if (!entry)
        return -ENOMEM;
    *entry = (struct ring_entry){.receives = receives, .request = *request};
    if (request->inline_data)
        entry->request.inline_data = memcpy(entry->bytes, request->inline_data, copied);
    if (STAILQ_EMPTY(&rings->posted))
        rings->progress->notify(rings->serial, NOTICE_POSTED, 0);
    STAILQ_INSERT_TAIL(&rings->posted, entry, link);
    return 0;
}

static int post_send(void *rings, const struct verbs_request *requests, int count)
{
    int error = 0;

    for (int i = 0; i < count && !error; i++)
        error = append(rings, &requests[i], 0);
    return error;
}

static int post_recv(void *rings, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                     uint64_t id)
{
    struct verbs_request first = {.id = id, .address = address, .length = size, .lkey = lkey};

    return append(rings, &first, count);
}

static int poll_rings(void *handle, struct verbs_completion *completions, int most)
{
    struct rings *rings = handle;
    size_t count = smaller(rings->completion_count, most);

    for (size_t i = 0; i < count; i++)
        completions[i] = *rings->completions++;
    rings->completion_count -= count;
    return count;
}

const struct verbs rings_table = {
    .post_send = post_send, .post_recv = post_recv, .poll = poll_rings};
