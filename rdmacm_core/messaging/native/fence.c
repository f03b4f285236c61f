/* Settles the loss of a rail with the peer, over the rails that are left.
 *
 * Each side shuts its end, and only then says how much of the stream it got there. From then on
 * nothing can land by that rail, so the other side may send the rest again and post its batches
 * anew, and no duplicate is ever sent.
 *
 * A FENCE goes on every rail, since any of them may be dead too, and each has one unanswered at
 * most. The rail is remembered until one is answered, which shows that the peer has our count. So
 * a rail that we do not know either carried nothing, or the peer needs nothing more to settle it.
 */
#include "protocol.h"

static struct rail *find(struct messenger *m, uint32_t number)
{
    EACH_RAIL (rail, m)
        if (rail->met && rail->terms.number == number)
            return rail;
    return NULL;
}

static void settle(struct rail *rail)
{
    if (rail->state != RAIL_SHUT || !rail->fence.heard || rail->fence.settled)
        return;
    rail->fence.settled = true;
    if (!stream_rewind(rail, rail->fence.streamed_to_peer))
        return violation(rail, "the peer's count of a lost rail's frames cannot be right");
    /* It may have died of an export that has ended, and the news of that with it. */
    EACH_RAIL (each, rail->m)
        keys_forget(each);
    batches_recover(rail);
}

void fence_on_shut(struct rail *rail)
{
    settle(rail);
}

static void hear(struct rail *rail, const struct frame *frame)
{
    if (!rail->fence.heard)
        rail->fence.streamed_to_peer = frame->size >> 32;
    rail->fence.heard = true;
    rail_fail(rail, CAUSE_FENCED, 0);
    settle(rail);
}

void fence_on_frame(struct rail *carrier, const struct frame *frame)
{
    struct fence *fence = &carrier->fence;
    struct rail *rail = find(carrier->m, frame->word);
    bool asks = frame->kind == FRAME_FENCE;

    if (rail == carrier || (asks ? fence->owing : !fence->asking || fence->asked != frame->word))
        return violation(carrier, "the peer sent a fence that is out of place");
    offer_on_received(carrier->m, frame->size); /* its RECEIVED may have been on that rail */
    if (rail)
        hear(rail, frame);
    if (asks) {
        fence->owing = true;
        fence->owed = frame->word;
    } else {
        fence->asking = false;
        if (rail && rail->state == RAIL_SHUT && !failed(carrier->m))
            rail_free(rail);
    }
}

static void tell(struct rail *carrier, enum frame_kind kind, uint32_t number,
                 const struct rail *rail)
{
    uint64_t streamed = rail ? rail->slots.streamed : 0;

    work_control(carrier, (struct control){.kind = kind,
                                           .word = number,
                                           .size = streamed << 32 | carrier->m->intake.completed});
}

void fence_advance(struct rail *carrier)
{
    struct messenger *m = carrier->m;
    struct fence *fence = &carrier->fence;

    if (!(fence->owing || m->rail_count > m->rails_up) || !usable(carrier))
        return;
    const struct rail *owed = fence->owing ? find(m, fence->owed) : NULL;
    if (fence->owing && (!owed || owed->state == RAIL_SHUT)) {
        fence->owing = false;
        tell(carrier, FRAME_FENCED, fence->owed, owed);
    }
    EACH_RAIL (rail, m) {
        if (rail->state == RAIL_SHUT && !fence->asking) {
            fence->asking = true;
            tell(carrier, FRAME_FENCE, fence->asked = rail->terms.number, rail);
        }
    }
}

bool fence_pending(const struct messenger *m)
{
    EACH_RAIL (rail, m)
        if (rail->was_up && !rail->fence.settled && !usable(rail))
            return m->state != MESSENGER_ENDED;
    return false;
}
