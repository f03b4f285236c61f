/* A rail's windows: the keys through which the peer writes a large message, two at a time.
 *
 * Where keys can move, a window leads straight to the destination, and its key dies with its
 * answer. Where they cannot, the windows are the two halves of a pool that is registered once and
 * copied from, unless the destination is a region that the peer may write.
 */
#include "protocol.h"

#include <string.h>
#include <sys/mman.h>

/* Below 128 KiB, a copy costs less than a window of its own. One of 512 KiB stays in the cache. */
#define WORTH_BOUNCING ((struct run_limits){128 << 10, 512 << 10})

struct window *window_at(struct rail *rail, unsigned index)
{
    return &rail->windows.ring[(rail->windows.first + index) % MOST_WINDOWS];
}

bool window_serves(const struct window *window)
{
    return window->state != WINDOW_AHEAD && window->state != WINDOW_DISCARDED;
}

static void unmap_bounce(struct window *window)
{
    if (window->bounce.length)
        munmap(window->bounce.bytes, window->bounce.length);
    window->bounce = (struct memory){0};
}

/* It is kept for the next window, since fresh pages cost more than a copy. */
static bool map_bounce(struct window *window, size_t length)
{
    if (window->bounce.length < length) {
        void *bytes =
            mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        if (bytes == MAP_FAILED)
            return false;
        unmap_bounce(window);
        window->bounce = (struct memory){.bytes = bytes, .length = length};
    }
    return true;
}

static bool open_key(struct rail *rail, struct window *window)
{
    int64_t key = rail->verbs.calls->open_window(rail->verbs.pd, window->length);

    if (key < 0)
        rail_fail(rail, CAUSE_VERB, -key);
    window->key = key < 0 ? 0 : key;
    return key >= 0;
}

static void revoke_key(struct rail *rail, struct window *window)
{
    if (window->key)
        rail->verbs.calls->revoke(rail->verbs.pd, window->key);
    window->key = 0;
}

void window_place(struct rail *rail, struct window *window, struct buffers *to, bool fresh,
                  bool answered)
{
    const struct verbs *calls = rail->verbs.calls;
    struct part piece = buffers_piece(to, window->offset, window->length);
    bool bounces = piece.length < window->length;

    if (bounces && !map_bounce(window, window->length))
        return fail(rail->m, CAUSE_NO_MEMORY);
    if (!bounces && calls->prefault)
        calls->prefault(piece.bytes, piece.length);
    /* Or a peer that writes nothing would have us deliver old contents of the heap. */
    if (!bounces && fresh && !answered)
        memset(piece.bytes, 0, piece.length);
    window->state = bounces ? WINDOW_BOUNCED : WINDOW_DIRECT;
    calls->move(rail->verbs.pd, window->key, bounces ? window->bounce.bytes : piece.bytes,
                window->length, !answered);
}

static bool has_pool(struct rail *rail)
{
    if (rail->windows.pool_state == POOL_ABSENT) {
        rail->windows.pool_state = POOL_WANTED;
        rail_notice(rail, NOTICE_WANTS_WINDOWS, 0);
    }
    return rail->windows.pool_state == POOL_PRESENT;
}

void windows_provide(struct rail *rail, const struct memory *pool)
{
    for (int i = 0; i < MOST_WINDOWS; i++) {
        struct memory *half = &rail->windows.ring[i].bounce;

        *half = *pool;
        half->length /= MOST_WINDOWS;
        half->bytes += i * half->length;
        half->address += i * half->length;
    }
    rail->windows.pool_state = POOL_PRESENT;
}

static void send_grant(struct rail *rail, uint32_t number, uint64_t address, uint32_t rkey)
{
    const struct window *window = window_at(rail, rail->windows.count++);

    work_control(rail, (struct control){.kind = FRAME_GRANT,
                                        .word = number,
                                        .size = window->offset,
                                        .window = {address, rkey, window->length}});
}

size_t window_grant(struct rail *rail, uint32_t number, struct buffers *to, size_t offset,
                    size_t limit, bool fresh)
{
    struct window *window = window_at(rail, rail->windows.count);
    struct part piece = buffers_piece(to, window->offset = offset, limit);
    const struct key *key = key_for(rail, piece, ACCESS_REMOTE_WRITE);

    if (movable(rail)) {
        window->length = buffers_run(to, offset, limit, WORTH_BOUNCING);
        if (!open_key(rail, window))
            return 0;
        window_place(rail, window, to, fresh, false);
        send_grant(rail, number, 0, window->key);
    } else if (key) {
        window->state = WINDOW_REGION;
        window->length = piece.length;
        send_grant(rail, number, address_for(key, piece), key->rkey);
    } else if (has_pool(rail)) {
        window->state = WINDOW_BOUNCED;
        window->length = buffers_run(to, offset, smaller(limit, window->bounce.length), ANY_RUN);
        send_grant(rail, number, window->bounce.address, window->bounce.rkey);
    } else {
        return 0;
    }
    return window->length;
}

void window_grant_ahead(struct rail *rail, uint32_t number, size_t length, bool streaming)
{
    struct window *window = window_at(rail, rail->windows.count);

    window->state = WINDOW_AHEAD;
    window->offset = 0;
    window->length = length;
    if (!open_key(rail, window))
        return;
    /* Only a stream gets spare memory at once. A lone message may be the last for a long time. */
    if (streaming && map_bounce(window, length))
        rail->verbs.calls->move(rail->verbs.pd, window->key, window->bounce.bytes, length, true);
    send_grant(rail, number, 0, window->key);
}

void window_discard(struct rail *rail, struct window *window)
{
    revoke_key(rail, window);
    window->state = WINDOW_DISCARDED;
}

void window_pop(struct rail *rail)
{
    revoke_key(rail, window_at(rail, 0));
    rail->windows.first++;
    rail->windows.count--;
}

static void drop_memory(struct rail *rail)
{
    for (int i = 0; movable(rail) && i < MOST_WINDOWS; i++)
        unmap_bounce(&rail->windows.ring[i]);
    rail->windows.pool_state = POOL_ABSENT;
}

/* Asking already takes a window ahead off its spare memory, so that no write can come between. */
bool windows_rest(struct rail *rail, bool only_ask)
{
    if (!only_ask) {
        drop_memory(rail);
        return true;
    }
    for (unsigned i = 0; i < rail->windows.count; i++) {
        struct window *window = window_at(rail, i);

        if (window->state != WINDOW_AHEAD ||
            rail->verbs.calls->move(rail->verbs.pd, window->key, NULL, window->length, true))
            return false;
    }
    return rail->windows.pool_state != POOL_WANTED;
}

void windows_release(struct rail *rail)
{
    while (rail->windows.count)
        window_pop(rail);
    drop_memory(rail);
}
