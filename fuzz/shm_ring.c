/* libFuzzer target for the shared memory engine, in which the input plays the peer.
 *
 * An input is a byte of settings and then steps: records, stray bytes and counts in the peer's
 * ring, posted requests, and closing a region. A record's flags have the harness mend what chance
 * would never hit, the key and the address. Regions lie between poisoned guard bytes, and each ring
 * before pages that cannot be touched. Only this thread drives the engine.
 */
#define _GNU_SOURCE
#include "shm.h"

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../rdmacm_core/soft/native/calls.h"

enum { AREA_SIZE = 50000, MARGIN = 1 << 17, UNTOUCHED = 0xc3, HIDDEN = 0x3c, QUEUE_DEPTH = 16 };
enum setting { NEAR_THE_END = 1, NEAR_OVERFLOW = 2, SHARED_RECEIVES = 4, NO_READS = 8 };
enum step { RECORD, SCRIBBLE, COUNT, DRAIN, RECEIVE, REQUEST, REVOKE, TRIM, HANG_UP, STEPS };
enum flag { ANY_KEY = 1, ANY_SIZE = 2, UNANNOUNCED = 4, UNCUT = 8 };
enum area { BOTH_WAYS, READABLE, WRITABLE, OF_ANOTHER_DOMAIN, AREAS };

static struct {
    _Alignas(8) uint8_t below[MARGIN], bytes[AREA_SIZE], above[MARGIN];
} areas[AREAS];

static struct play {
    const uint8_t *at, *end;
    void *pd, *other_pd, *cq, *srq, *qp;
    uint32_t keys[AREAS]; /* kept after they are revoked */
    bool revoked[AREAS];
    struct link peer;
    int sockets[2];
} play;

/* ASan does not watch mappings, so a ring gets a margin of its own. */
void *__real_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *at, size_t size);

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (size == sizeof(struct ring)) {
        at = __real_mmap(NULL, size + MARGIN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        flags |= MAP_FIXED;
    }
    return __real_mmap(at, size, protection, flags, fd, offset);
}

int __wrap_munmap(void *at, size_t size)
{
    return __real_munmap(at, size == sizeof(struct ring) ? size + MARGIN : size);
}

static uint64_t draw(int bytes)
{
    uint64_t value = 0;

    for (; bytes && play.at < play.end; bytes--)
        value = value << 8 | *play.at++;
    return value;
}

/* Both sides of each edge come up. */
static uint64_t draw_address(enum area area)
{
    return (uintptr_t)areas[area].bytes - 32 + draw(2);
}

static void put_record(void)
{
    unsigned flags = draw(1), area = draw(1) % AREAS;
    struct record record = {.kind = draw(1) % 6, .size = draw(2), .length = draw(2)};

    record.key = flags & ANY_KEY ? draw(4) : play.keys[area];
    record.address = flags & ANY_KEY ? draw(8) : draw_address(area);
    uint32_t fits = record.size;
    char *payload = link_reserve(&play.peer, &fits);
    if (!payload)
        return;
    memset(payload, 1, fits);
    record.size = flags & UNCUT ? record.size : fits;
    link_commit(&play.peer, &record);
    if (flags & ANY_SIZE)
        ((struct record *)payload - 1)->size = draw(4);
    if (!(flags & UNANNOUNCED))
        link_publish(&play.peer);
}

static void set_count(void)
{
    struct ring *ring = play.peer.ours;
    unsigned which = draw(1);
    uint64_t change = which & 8 ? draw(8) : (uint64_t)(int16_t)draw(2) * 32;

    if (which & 1)
        ring->written = play.peer.written + change;
    if (which & 2)
        ring->consumed = play.peer.consumed + change;
    if (which & 4)
        ring->naps = ring->wants_room = ring->cpu = ring->fault = change;
}

/* A peer that has lied about what it consumed may find records overwritten, but never secrets. */
static void drain(void)
{
    struct record record;
    const char *payload;

    link_poll(&play.peer);
    while (link_has_record(&play.peer) && (payload = link_peek(&play.peer, &record))) {
        char secret[32];

        memset(secret, HIDDEN, sizeof secret);
        assert(!memmem(payload, record.size, secret, sizeof secret));
        link_consume(&play.peer, &record);
    }
    link_nap(&play.peer);
}

static void post(enum step step)
{
    static const uint32_t opcodes[] = {SOFT_SEND, SOFT_WRITE, SOFT_READ, SOFT_READ};
    _Alignas(struct soft_wr) char packed[sizeof(struct soft_wr) + 2 * sizeof(struct soft_sge)];
    struct soft_wr *wr = (struct soft_wr *)packed;
    unsigned form = draw(1);

    *wr = (struct soft_wr){.opcode = opcodes[form % 4],
                           .flags = form >> 2 & (SOFT_FENCE | SOFT_SIGNALED),
                           .num_sge = (form >> 4) % 3};
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        wr->sge[i] = (struct soft_sge){draw_address(BOTH_WAYS), 0, play.keys[BOTH_WAYS]};
        wr->length += wr->sge[i].length = draw(2);
    }
    for (int times = form & 0x80 ? QUEUE_DEPTH : 1; times; times--) {
        if (step == REQUEST)
            soft_qp_post_send(play.qp, packed, 1);
        else if (play.srq)
            soft_srq_post(play.srq, packed, 1);
        else
            soft_qp_post_recv(play.qp, packed, 1);
    }
}

static void revoke_area(enum area area)
{
    if (!play.revoked[area])
        soft_pd_revoke(area == OF_ANOTHER_DOMAIN ? play.other_pd : play.pd, play.keys[area]);
    play.revoked[area] = true;
    ASAN_POISON_MEMORY_REGION(areas[area].bytes, AREA_SIZE);
}

static void take_step(enum step step)
{
    switch (step) {
    case RECORD:
        return put_record();
    case SCRIBBLE:
        for (size_t at = play.peer.written - draw(2), count = draw(1) % 16; count; count--)
            play.peer.ours->records[at++ % RING_SIZE] = draw(1);
        return;
    case COUNT:
        return set_count();
    case DRAIN:
        return drain();
    case REVOKE:
        return revoke_area(draw(1) % AREAS);
    case TRIM:
        return (void)shm_trim(play.qp);
    case HANG_UP:
        return (void)shutdown(play.sockets[1], SHUT_WR);
    default:
        return post(step);
    }
}

static void run_engine(void)
{
    struct {
        struct soft_wc completions[64];
        uint8_t count;
    } batch;

    while (soft_cq_poll(play.cq, &batch, 64, false) > 0)
        for (int i = 0; i < batch.count; i++)
            assert(batch.completions[i].status || batch.completions[i].byte_len <= 2 * AREA_SIZE);
}

static void start_counts_at(struct link *link, uint64_t count)
{
    link->ours->written = link->written = link->published = count;
    link->ours->consumed = link->consumed = link->released = link->arrived = count;
    link->room_until = count + RING_SIZE;
}

static void open_areas(void)
{
    static const uint32_t writable = SOFT_LOCAL_WRITE | SOFT_REMOTE_WRITE;
    static const uint32_t rights[AREAS] = {writable | SOFT_REMOTE_READ, SOFT_REMOTE_READ, writable,
                                           writable | SOFT_REMOTE_READ};

    ASAN_POISON_MEMORY_REGION(areas, sizeof areas);
    for (enum area area = 0; area < AREAS; area++) {
        void *pd = area == OF_ANOTHER_DOMAIN ? play.other_pd : play.pd;

        play.keys[area] =
            soft_pd_register(pd, (uintptr_t)areas[area].bytes, AREA_SIZE, rights[area]);
        if (area != OF_ANOTHER_DOMAIN) {
            ASAN_UNPOISON_MEMORY_REGION(areas[area].bytes, AREA_SIZE);
            memset(areas[area].bytes, area == WRITABLE ? HIDDEN : UNTOUCHED, AREA_SIZE);
        }
    }
}

static void connect_engine(unsigned settings)
{
    const uint32_t sizes[] = {QUEUE_DEPTH, QUEUE_DEPTH, 2, 2}, depth = settings & NO_READS ? 0 : 4;
    struct connection *conn = shm_create();

    play.srq = settings & SHARED_RECEIVES ? soft_srq_create(QUEUE_DEPTH, 2) : NULL;
    play.qp = soft_qp_create(conn, play.pd, play.cq, play.cq, play.srq, sizes, 1, 1);
    shm_put(conn);
    int rings[] = {shm_open_ring(play.qp), link_open(&play.peer)};
    assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, play.sockets));
    assert(!link_join(&play.peer, play.sockets[1], rings[0]));
    assert(!shm_start(play.qp, play.sockets[0], rings[1], depth, depth));
    close(rings[0]);
    close(rings[1]);
    uint64_t count = (uint64_t)(settings & NEAR_OVERFLOW ? 0 : RING_SIZE) - 8 * LINE;
    if (settings & (NEAR_THE_END | NEAR_OVERFLOW)) {
        start_counts_at(&conn->link, count);
        start_counts_at(&play.peer, count);
    }
}

static int watch_nothing(struct soft_engine *engine, int fd)
{
    (void)engine, (void)fd;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct soft_api api;

    api = *(const struct soft_api *)soft_api_table();
    api.engine_watch = watch_nothing;
    shm_init(&api);
    play = (struct play){data, data + size, soft_pd_create(), soft_pd_create(),
                         .cq = soft_cq_create()};
    open_areas();
    connect_engine(draw(1));
    while (play.at < play.end) {
        unsigned choice = draw(1);

        take_step((choice & 0x7f) % STEPS);
        if (!(choice & 0x80))
            run_engine();
    }
    run_engine();
    drain();
    ASAN_UNPOISON_MEMORY_REGION(areas[READABLE].bytes, AREA_SIZE);
    const uint8_t *readable = areas[READABLE].bytes;
    assert(*readable == UNTOUCHED && !memcmp(readable, readable + 1, AREA_SIZE - 1));

    soft_qp_put(play.qp);
    link_close(&play.peer, 0);
    close(play.sockets[0]);
    close(play.sockets[1]);
    for (enum area area = 0; area < AREAS; area++)
        revoke_area(area);
    soft_srq_put(play.srq);
    soft_cq_put(play.cq);
    soft_pd_put(play.pd);
    soft_pd_put(play.other_pd);
    return 0;
}
