#include "readiness.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

void readiness_init(struct readiness *readiness)
{
    *readiness = (struct readiness){.descriptor = -1};
    TAILQ_INIT(&readiness->finished);
}

int readiness_open(struct readiness *readiness)
{
    if (readiness->descriptor < 0)
        readiness->descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return readiness->descriptor < 0 ? -errno : readiness->descriptor;
}

void readiness_close(struct readiness *readiness)
{
    if (readiness->descriptor >= 0)
        close(readiness->descriptor);
    readiness->descriptor = -1;
    readiness->readable = false;
}

void readiness_update(struct readiness *readiness, const struct messenger *m)
{
    eventfd_t rings;

    if (readiness->descriptor < 0)
        return;
    bool readable = messenger_has_message(m) || !TAILQ_EMPTY(&readiness->finished) ||
                    messenger_state(m) >= MESSENGER_CLOSING ||
                    (readiness->send_refused && messenger_can_send(m));
    if (readable && !readiness->readable)
        eventfd_write(readiness->descriptor, 1);
    else if (!readable && readiness->readable)
        eventfd_read(readiness->descriptor, &rings);
    readiness->readable = readable;
}

void readiness_list(struct readiness *readiness, struct operation *transfer)
{
    transfer->listed = true;
    if (transfer->outcome != OUTCOME_PENDING)
        readiness_note_news(readiness, transfer);
}

void readiness_unlist(struct readiness *readiness, struct operation *transfer)
{
    if (transfer->listed && transfer->outcome != OUTCOME_PENDING)
        TAILQ_REMOVE(&readiness->finished, transfer, link);
    transfer->listed = false;
}

void readiness_note_news(struct readiness *readiness, struct operation *operation)
{
    if (operation->listed)
        TAILQ_INSERT_TAIL(&readiness->finished, operation, link);
}
