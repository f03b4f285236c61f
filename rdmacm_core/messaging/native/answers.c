/* Our keys, as the peer learns them: the answers to its ASKs, and the news that an export has
 * ended.
 *
 * That news is part of the stream, so it outlives a rail and comes before any later message.
 */
#include "protocol.h"

#include <stdlib.h>

enum { MOST_UNTOLD = 1 << 20 }; /* a peer that takes no frames hears of no more than these */

void messenger_serve(struct messenger *m, struct exports *exports, uint64_t name)
{
    struct asker *askers = m->exporter.askers;

    if (m->state != MESSENGER_ENDED && askers[0].exports != exports && !askers[1].exports)
        asker_join(&askers[askers[0].exports != NULL], exports, name);
}

void answers_on_ask(struct rail *rail, const struct frame *frame)
{
    struct questions *questions = &rail->questions;
    size_t count = frame->length / ID_SIZE;

    if (questions->count || !count || count > MOST_ASKED ||
        count * ANSWER_SIZE > rail->log.payload_size)
        return violation(rail, "the peer asked for no key, or for too many at once");
    for (; questions->count < count; questions->count++)
        questions->ids[questions->count] = id_decode(frame->body + questions->count * ID_SIZE);
}

/* They are looked up only now, so that a revocation cannot come between that and the answer. */
void answers_send(struct rail *rail)
{
    struct questions *questions = &rail->questions;
    struct asker *askers = rail->m->exporter.askers;
    size_t length = questions->count * ANSWER_SIZE;

    if (!length || !usable(rail) || !work_fits(rail, HEADER_SIZE + length))
        return;
    char body[length];
    for (unsigned i = 0; i < questions->count; i++) {
        struct answer answer = asker_look_up(&askers[0], questions->ids[i], rail->layout.device);

        if (!answer.live)
            answer = asker_look_up(&askers[1], questions->ids[i], rail->layout.device);
        answer_encode(&answer, body + i * ANSWER_SIZE);
    }
    questions->count = 0;
    work_send_frame(rail, &(struct frame){.kind = FRAME_KEYS, .body = body, .length = length});
}

void messenger_revoke(struct messenger *m, uint64_t id)
{
    struct exporter *exporter = &m->exporter;

    if (m->state == MESSENGER_ENDED || exporter->revoked_count == MOST_UNTOLD)
        return;
    if (exporter->revoked_count == exporter->revoked_room) {
        size_t room = larger(2 * exporter->revoked_room, 8);
        char *more = realloc(exporter->revoked, room * ID_SIZE);

        if (!more)
            return messenger_end(m);
        exporter->revoked = more;
        exporter->revoked_room = room;
    }
    id_encode(id, exporter->revoked + exporter->revoked_count++ * ID_SIZE);
    want_watch(m);
    advance(m);
}

bool answers_revoke(struct messenger *m)
{
    struct exporter *exporter = &m->exporter;
    struct rail *rail;

    while (exporter->revoked_count && (rail = stream_ready(m, exporter->revoked_count * ID_SIZE))) {
        size_t count = smaller(exporter->revoked_count, rail->log.payload_size / ID_SIZE);
        struct part part = {.bytes =
                                exporter->revoked + (exporter->revoked_count -= count) * ID_SIZE,
                            .length = count * ID_SIZE};
        struct buffers ids = buffers_of(&part);

        stream_send(rail, (struct frame){.kind = FRAME_REVOKED}, &ids, 0, part.length);
    }
    return !exporter->revoked_count;
}

void answers_release(struct messenger *m)
{
    asker_leave(&m->exporter.askers[0]);
    asker_leave(&m->exporter.askers[1]);
    free(m->exporter.revoked);
}
