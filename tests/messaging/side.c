/* See side.h. */
#include "side.h"

static void on_news(struct host *host, struct operation *operation)
{
    struct side *side = (struct side *)host;

    if (side->on_news)
        side->on_news(side, operation);
}

static void on_notice(struct host *host, enum notice notice, uint64_t size)
{
    struct side *side = (struct side *)host;

    if (notice == NOTICE_WANTS_WINDOWS || notice == NOTICE_WANTS_STAGING)
        side->pools_wanted[notice - NOTICE_WANTS_WINDOWS] = size + 1;
    else if (notice == NOTICE_ENDED)
        port_fail(&side->port);
}

static struct memory map(struct side *side, size_t size)
{
    return port_register(&side->port, calloc(1, size), size);
}

static void unmap(struct side *side, struct memory *memory)
{
    if (memory->bytes)
        port_deregister(&side->port, memory->lkey);
    free(memory->bytes);
    *memory = (struct memory){0};
}

void side_init(struct side *side, struct side *peer, struct habits habits, struct layout layout)
{
    *side = (struct side){.host = {on_news, on_notice}};
    port_init(&side->port, &peer->port, habits);
    layout.send_depth = habits.send_depth;
    layout.max_inline = habits.max_inline;
    layout.slots = map(side, layout.slot_size * layout.slot_count);
    layout.send_ring = map(side, 32 * layout.send_depth + 3 * layout.max_frame);
    layout.probe_sink = map(side, 1);
    side->layout = layout;
    struct verbs_handles handles = port_handles(&side->port);
    CHECK((side->m = messenger_create(&side->host, &handles, &layout)));
}

void side_meet(struct side *side, const struct layout *peer, bool writes, bool reads)
{
    uint64_t largest = peer->raw ? peer->slot_size : peer->max_message_size;

    messenger_meet(side->m, &(struct terms){.credits = peer->raw ? 0 : peer->slot_count - 8,
                                            .slot_size = peer->slot_size,
                                            .max_message_size = largest,
                                            .writes = writes,
                                            .reads = reads});
}

bool side_provide(struct side *side, size_t size, bool deny)
{
    bool any = false;

    for (int i = 0; i < 2; i++) {
        uint64_t wanted = side->pools_wanted[i];
        enum notice asked = NOTICE_WANTS_WINDOWS + i;

        if (!wanted)
            continue;
        side->pools_wanted[i] = 0;
        unmap(side, &side->pools[i]);
        if (!deny || asked == NOTICE_WANTS_WINDOWS)
            side->pools[i] = map(side, size > wanted ? size : wanted - 1);
        messenger_provide(side->m, asked, side->pools[i].bytes ? &side->pools[i] : NULL);
        any = true;
    }
    return any;
}

void side_rest(struct side *side)
{
    if (messenger_rest(side->m)) {
        unmap(side, &side->pools[0]);
        unmap(side, &side->pools[1]);
    }
}

void side_free(struct side *side)
{
    struct memory *mapped[] = {&side->pools[0], &side->pools[1], &side->layout.slots,
                               &side->layout.send_ring, &side->layout.probe_sink};

    messenger_destroy(side->m);
    for (size_t i = 0; i < sizeof mapped / sizeof *mapped; i++)
        unmap(side, mapped[i]);
    port_free(&side->port);
}
