/* The rails between the two users, and what their hosts do about them. The first user dials. */
#include "user.h"

enum { MOST_CABLES = 48, MOST_LIVE = 3, KEPT_FOR_MENDING = 16 };

struct cable {
    struct end ends[2];
    int device;
    bool silent; /* what is on its wires stays there, and may yet arrive late */
};

static _Thread_local struct cable *cables;
static _Thread_local unsigned count;

static bool is_live(const struct cable *cable)
{
    return !cable->ends[0].port.failed && !cable->ends[1].port.failed;
}

static bool both_live(void)
{
    return messenger_state(world.users[0].side.m) != MESSENGER_ENDED &&
           messenger_state(world.users[1].side.m) != MESSENGER_ENDED;
}

static void lay(int device)
{
    struct cable *cable = &cables[count];

    CHECK(count < MOST_CABLES);
    cable->device = device;
    cable->silent = false;
    for (int i = 0; i < 2; i++)
        end_open(&cable->ends[i], &world.users[i].side, device, &cable->ends[!i]);
    for (int i = 0; i < 2; i++) {
        const struct layout *peer = &cable->ends[!i].layout;

        rail_meet(cable->ends[i].rail,
                  &(struct terms){.number = count,
                                  .rank = draw(2),
                                  .credits = world.raw ? 0 : peer->credits,
                                  .slot_size = peer->slot_size,
                                  .writes = world.writes,
                                  .reads = world.reads,
                                  .max_message_size = world.raw ? peer->slot_size : LARGEST - 999,
                                  .rejoins = world.rejoins});
    }
    totals[JOINS] += count++ > 0;
    if (!world.raw)
        rail_commit(cable->ends[0].rail, &(struct proof){0});
}

/* Admit the rail or shut it, if it asks for that. */
static bool tend(struct cable *cable, int side)
{
    struct end *end = &cable->ends[side];
    enum rail_state state = end->rail ? rail_state(end->rail) : RAIL_SHUT;
    bool admits = world.raw ? state == RAIL_CONNECTING : side && state == RAIL_COMMITTED;

    if (admits)
        rail_admit(end->rail);
    else if (state == RAIL_LOST)
        end_shut(end);
    return admits || state == RAIL_LOST;
}

static bool move_all(struct cable *cable, int side)
{
    struct end *end = &cable->ends[side];
    bool moved = port_send(&end->port) | port_deliver(&end->port) | tend(cable, side) |
                 end_provide(end, 65536, false);

    virtual_time += 1000;
    return messenger_poll(end->side->m) || moved;
}

void cables_open(void)
{
    cables = malloc(MOST_CABLES * sizeof *cables);
    count = 0;
    virtual_time = 1;
    lay(0);
    while (move_all(cables, 0) | move_all(cables, 1))
        ;
}

static unsigned count_live(unsigned devices)
{
    unsigned live = 0;

    for (unsigned i = 0; i < count; i++)
        live += is_live(&cables[i]) && devices >> cables[i].device & 1;
    return live;
}

/* Mostly one that has something left to do. */
static struct cable *draw_cable(void)
{
    for (int tries = 0;; tries++) {
        struct cable *cable = &cables[draw(count)];

        if (cable->ends[0].rail || cable->ends[1].rail || tries == 40)
            return cable;
    }
}

static bool peer_has_gone(const struct end *end)
{
    return end->rail && end->port.peer->failed && !end->port.peer->wire.first &&
           rail_state(end->rail) < RAIL_LOST;
}

void cables_step(struct user *user)
{
    struct cable *cable = draw_cable();
    int side = user - world.users;
    struct end *end = &cable->ends[side];
    size_t steps = PICK(1, 1, 3, 40), choice = draw(20);

    virtual_time += PICK(1000, 100000, 1000000);
    if (choice < 8)
        while (steps-- && port_send(&end->port))
            ;
    else if (choice < 16)
        while (steps-- && !cable->silent && port_deliver(&end->port))
            ;
    else if (choice < 18)
        end_provide(end, PICK(8192, 65536), !world.raw && !draw(4));
    else if (!tend(cable, side) && peer_has_gone(end))
        rail_lose(end->rail);
}

static void cut(struct cable *cable, struct end *end)
{
    totals[CUTS]++;
    port_fail(&end->port);
    if (end->rail && world.rejoins && draw(2))
        return rail_lose(end->rail); /* as when it has been silent for too long */
    if (world.rejoins && draw(2)) {
        port_fail(end->port.peer);
        port_clear_wire(&cable->ends[0].port);
        port_clear_wire(&cable->ends[1].port);
    }
}

void cables_upset(struct user *user)
{
    struct cable *cable = draw_cable();
    struct end *end = &cable->ends[user - world.users];
    size_t choice = draw(12);

    if (!world.rejoins) {
        if (world.may_end && !draw(40))
            cut(cable, end);
    } else if (choice < 6) {
        if (count < MOST_CABLES - KEPT_FOR_MENDING && count_live(3) < MOST_LIVE && both_live())
            lay(draw(DEVICES));
    } else if (choice < 8) {
        cut(cable, end);
    } else if (choice < 11) {
        totals[SILENCES] += cable->silent = !draw(4);
    } else if (end->rail && rail_state(end->rail) == RAIL_UP) {
        rail_probe(end->rail);
    }
}

static bool mend(void)
{
    for (unsigned i = 0; i < count; i++) {
        for (struct end *end = cables[i].ends; end < cables[i].ends + 2; end++) {
            if (peer_has_gone(end)) {
                rail_lose(end->rail);
                return true;
            }
        }
    }
    if (count_live(1) || !world.rejoins)
        return false;
    if (both_live()) {
        lay(0);
        return true;
    }
    for (struct user *user = world.users; user < world.users + 2; user++) {
        if (messenger_state(user->side.m) != MESSENGER_ENDED) {
            messenger_end(user->side.m); /* its host has waited long enough */
            return true;
        }
    }
    return false;
}

bool cables_settle(void)
{
    bool moved = false;

    for (unsigned i = 0; i < count; i++)
        moved |= move_all(&cables[i], 0) | move_all(&cables[i], 1);
    return moved || mend();
}

void cables_drain(struct user *user)
{
    for (unsigned i = 0; i < count; i++) {
        struct port *port = &cables[i].ends[user - world.users].port;

        if (port->failed)
            port_fail(port->peer);
        while (port_send(port) || port_deliver(port))
            ;
    }
}

void cables_close(void)
{
    unsigned carriers = 0;

    for (unsigned i = 0; i < count; i++) {
        struct end *end = cables[i].ends;

        carriers += end->rail && rail_status(end->rail).counters.bytes_sent;
    }
    totals[SHARED_WORK] += carriers > 1;
    side_free(&world.users[0].side);
    side_free(&world.users[1].side);
    for (unsigned i = 0; i < count; i++) {
        port_clear_wire(&cables[i].ends[0].port);
        port_clear_wire(&cables[i].ends[1].port);
    }
    free(cables);
}
