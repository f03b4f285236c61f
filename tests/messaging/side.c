/* See side.h. */
#include "side.h"

#include <string.h>

_Thread_local uint64_t virtual_time;

static uint64_t now(void)
{
    return virtual_time;
}

static void on_news(struct host *host, struct operation *operation)
{
    struct side *side = (struct side *)host;

    if (side->on_news)
        side->on_news(side, operation);
}

static void on_notice(struct host *host, void *context, enum notice notice, uint64_t size)
{
    struct end *end = context;

    if (notice == NOTICE_WANTS_WINDOWS) {
        end->pools_wanted[0] = size + 1;
    } else if (notice == NOTICE_WANTS_STAGING || notice == NOTICE_NEEDS_STAGING) {
        end->pools_wanted[1] = size + 1;
        end->may_deny = notice == NOTICE_WANTS_STAGING;
    } else if (notice == NOTICE_ENDED) {
        LIST_FOREACH (end, &((struct side *)host)->ends, link)
            port_fail(&end->port);
    }
}

static struct memory map(struct adapter *adapter, size_t size)
{
    return adapter_register(adapter, calloc(1, size), size, false);
}

static void unmap(struct adapter *adapter, struct memory *memory)
{
    if (memory->bytes)
        adapter_deregister(adapter, memory->lkey, false);
    free(memory->bytes);
    *memory = (struct memory){0};
}

void side_init(struct side *side, bool raw, uint64_t max_message_size)
{
    memset(side, 0, sizeof *side);
    side->host = (struct host){on_news, on_notice, now};
    CHECK((side->m = messenger_create(&side->host, raw, max_message_size)));
}

void side_add_device(struct side *side, int device, struct habits habits, struct layout layout)
{
    layout.send_depth = habits.send_depth;
    layout.max_inline = habits.max_inline;
    layout.device = device;
    side->layouts[device] = layout;
    side->adapters[device].habits = habits;
    side->witnesses[device] = map(&side->adapters[device], 1);
}

static void drop_pools(struct end *end)
{
    unmap(end->port.adapter, &end->pools[0]);
    unmap(end->port.adapter, &end->pools[1]);
}

void side_rest(struct side *side)
{
    struct end *end;

    messenger_unwatch(side->m);
    if (messenger_rest(side->m))
        LIST_FOREACH (end, &side->ends, link)
            drop_pools(end);
}

void side_free(struct side *side)
{
    messenger_end(side->m);
    while (!LIST_EMPTY(&side->ends))
        end_shut(LIST_FIRST(&side->ends));
    messenger_destroy(side->m);
    for (int i = 0; i < DEVICES; i++) {
        unmap(&side->adapters[i], &side->witnesses[i]);
        CHECK(!side->adapters[i].keys_open);
    }
}

void end_open(struct end *end, struct side *side, int device, struct end *peer)
{
    struct adapter *adapter = &side->adapters[device];
    struct layout layout = side->layouts[device];

    layout.slots = map(adapter, layout.slot_size * layout.slot_count);
    layout.send_ring = map(adapter, 32 * layout.send_depth + 3 * layout.max_frame);
    layout.probe_sink = map(adapter, 1);
    *end = (struct end){.side = side, .layout = layout};
    port_init(&end->port, &peer->port, adapter);
    LIST_INSERT_HEAD(&side->ends, end, link);
    struct verbs_handles handles = port_handles(&end->port);
    CHECK((end->rail = rail_create(side->m, end, &handles, &layout)));
}

bool end_provide(struct end *end, size_t size, bool deny)
{
    bool any = false;

    for (int i = 0; i < 2 && end->rail; i++) {
        uint64_t wanted = end->pools_wanted[i];

        if (!wanted)
            continue;
        end->pools_wanted[i] = 0;
        unmap(end->port.adapter, &end->pools[i]);
        if (!i || !deny || !end->may_deny)
            end->pools[i] = map(end->port.adapter, larger(size, wanted - 1));
        rail_provide(end->rail, NOTICE_WANTS_WINDOWS + i,
                     end->pools[i].bytes ? &end->pools[i] : NULL);
        any = true;
    }
    return any;
}

void end_shut(struct end *end)
{
    struct memory *mapped[] = {&end->layout.slots, &end->layout.send_ring, &end->layout.probe_sink};

    if (!end->rail)
        return;
    rail_lose(end->rail);
    port_fail(&end->port);
    LIST_REMOVE(end, link);
    rail_shut(end->rail);
    end->rail = NULL;
    drop_pools(end);
    for (size_t i = 0; i < sizeof mapped / sizeof *mapped; i++)
        unmap(end->port.adapter, mapped[i]);
}

void block_register(struct block *block, uint32_t access, unsigned devices)
{
    struct side *side = block->side;

    block->region = region_create((uintptr_t)block->bytes, block->length, true);
    for (int i = 0; i < DEVICES; i++) {
        bool relaxed = side->layouts[i].relaxed && access & ACCESS_REMOTE_WRITE;
        struct target witness = {side->witnesses[i].address, side->witnesses[i].rkey, 1};

        if (!(devices >> i & 1))
            continue;
        struct memory memory =
            adapter_register(&side->adapters[i], block->bytes, block->length, relaxed);
        block->keys[i] = memory.lkey;
        region_add_key(block->region,
                       (struct key){.address = memory.address,
                                    .device = i,
                                    .access = access,
                                    .lkey = memory.lkey,
                                    .rkey = memory.rkey,
                                    .witness = relaxed ? witness : (struct target){0}});
    }
}

void block_deregister(struct block *block, bool excused)
{
    for (int i = 0; i < DEVICES; i++) {
        if (block->keys[i])
            adapter_deregister(&block->side->adapters[i], block->keys[i], excused);
        block->keys[i] = 0;
    }
    region_put(block->region);
    block->region = NULL;
}
