/* libFuzzer target for the RC, UC and UD receive path, from either link's framing to placement.
 *
 * An input is a byte of settings and then steps: packets, posted requests, time, and closing a
 * region. A packet's flags have the harness mend what chance would never hit: the CRCs, the QP
 * number, the PSN, the key and the address. Regions lie between poisoned guard bytes, which the
 * engine may neither read nor write. The clock is virtual, and nothing leaves the process.
 */
#include "udp_link.h"

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#include "calls.h"
#include "local_link.h"

#define REGION_SIZE 6000
#define GUARD_SIZE 8192
#define FILL 0xa5
#define PEER_LID 7
#define QKEY 0x01234567
#define RC_NUMBER 0x11
#define UD_NUMBER 0x12

enum setting {
    ON_UDP = 1,
    ON_IPV6 = 2,
    LARGE_MTU = 4,
    WITH_SRQ = 8,
    IMPAIRED = 16,
    WITH_ALTERNATE = 32,
    UNRELIABLE = 64 /* the connected QP is UC */
};
enum step { PACKET, POST_SEND, POST_RECV, WAIT, CLOSE_REGION, STEP_KINDS };
enum flag {
    RAW_FRAME = 1,
    RAW_HEADER = 2,
    RAW_KEY = 4,
    TO_QP_1 = 8,
    MULTICAST = 16,
    BY_PORT_2 = 32,
    WITH_GRH = 64,
    MARKED = 128
};
enum { OPEN, READ_ONLY, WRITE_ONLY, FOREIGN, REGIONS };

static const uint32_t accesses[REGIONS] = {15 | SOFT_MW_BIND, SOFT_REMOTE_READ, 3, 15};
static const uint8_t own_gids[2][16] = {{[10] = 0xff, 0xff, 127, 0, 0, 1}, {[15] = 1}};
static const uint8_t peer_gids[2][16] = {{[10] = 0xff, 0xff, 127, 0, 0, 2}, {[15] = 2}};
static const uint8_t group_gids[2][16] = {{[10] = 0xff, 0xff, 239, 0, 0, 1}, {0xff, [15] = 1}};

static struct {
    _Alignas(8) uint8_t before[GUARD_SIZE], bytes[REGION_SIZE], after[GUARD_SIZE];
} memory[REGIONS];

static struct run {
    const uint8_t *input, *end;
    unsigned settings, family;
    uint64_t now;
    struct ib_adapter *adapter;
    struct ib_link *link;
    void *pds[2], *cq, *srq;
    struct soft_qp *rc, *ud;
    uint32_t keys[REGIONS], window_key;
    bool closed[REGIONS];
} run;

static uint32_t take(int size)
{
    uint32_t value = 0;
    while (size--)
        value = value << 8 | (run.input < run.end ? *run.input++ : 0);
    return value;
}

static uint64_t virtual_now(void)
{
    return run.now;
}

static int never_watch(struct soft_engine *engine, int fd)
{
    (void)engine, (void)fd;
    return 0;
}

static void ignore_event(struct soft_qp *qp, uint32_t code, uint32_t detail)
{
    (void)qp, (void)code, (void)detail;
}

static void ignore_async_event(struct soft_qp *qp, enum soft_async_event event)
{
    (void)qp, (void)event;
}

/* Stands in for the wire: what the engine sends must be whole, and must be the peer's to see. */
static void inspect(struct ib_link *link, const struct ib_path *path, const struct iovec *pieces,
                    int count, size_t length)
{
    (void)link, (void)path;
    uint8_t bytes[IB_MAX_PACKET];
    struct ib_packet packet;
    assert(length <= sizeof bytes);
    ib_gather(bytes, pieces, count);
    assert(ib_packet_parse(&packet, bytes, length) == IB_RECEIVED);
    if (ib_traits[packet.opcode] & IS_RESPONSE && packet.length)
        assert((uintptr_t)pieces[1].iov_base < (uintptr_t)&memory[WRITE_ONLY]);
}

static struct ib_path way_by(uint8_t port)
{
    struct ib_path path = {.lid = PEER_LID, .port = port};
    memcpy(path.gid, peer_gids[run.family], 16);
    return path;
}

static struct soft_qp *make_qp(uint32_t number)
{
    bool datagram = number == UD_NUMBER;
    struct soft_qp *qp = soft_qp_create(run.adapter, run.pds[0], run.cq, run.cq, run.srq,
                                        (uint32_t[]){8, 8, 2, 2}, number, 0);
    assert(qp && ib_qp_attach(qp, datagram ? IB_UD : run.settings & UNRELIABLE ? IB_UC : IB_RC));
    struct ib_qp_attr attr = {
        .access = 15,
        .port = 1,
        .qkey = QKEY,
        .path_mtu = run.settings & LARGE_MTU ? 5 : 1,
        .rq_psn = MASK_24 - 2,
        .sq_psn = MASK_24 - 2,
        .max_rd_atomic = 2,
        .timeout = 15,
        .retry_count = 2,
        .rnr_retry = 2,
        .migration = REARM,
    };
    struct ib_path primary = way_by(1), alternate = way_by(2);
    memcpy(attr.path, &primary, sizeof primary);
    memcpy(attr.alt_path, &alternate, sizeof alternate);
    uint32_t masks[] = {0x79, 0x129181, 0x12e01};
    if (!datagram && run.settings & WITH_ALTERNATE)
        masks[2] |= 0x44000;
    for (uint32_t state = SOFT_RESET; state < SOFT_RTS; state++) {
        attr.mask = masks[state];
        attr.state = state + 1;
        assert(!ib_qp_modify(qp, state, &attr));
    }
    return qp;
}

static void set_up(void)
{
    static struct soft_api core;
    static struct ib_link_ops ops;
    core = *(const struct soft_api *)soft_api_table();
    core.now = virtual_now;
    core.engine_watch = never_watch;
    core.qp_event = ignore_event;
    core.async_event = ignore_async_event;

    const char *gid = (const char *)own_gids[run.family];
    run.adapter = ib_adapter_new(&core, 2);
    for (int port = 1; port <= 2; port++)
        ib_port_set(run.adapter, port, gid, port, 4096, (uint16_t[]){0xffff, 5}, 2);
    /* A socket that is never bound has nothing to read. */
    int idle = socket(AF_UNIX, SOCK_DGRAM, 0);
    run.link = run.settings & ON_UDP ? roce_link_new(ib_engine_api(), idle, gid, 0, 1 << 16, true)
                                     : ib_local_link_new("", &idle, 1);
    ops = *run.link->ops;
    ops.send = inspect;
    run.link->ops = &ops;
    assert(!ib_adapter_start(run.adapter, run.link, -1));
    if (run.settings & IMPAIRED)
        ib_impair(run.adapter, 0.1, 0.3, 0.3, 1);

    run.pds[0] = soft_pd_create();
    run.pds[1] = soft_pd_create();
    for (int i = 0; i < REGIONS; i++) {
        ASAN_POISON_MEMORY_REGION(&memory[i], sizeof memory[i]);
        if (i != FOREIGN) {
            ASAN_UNPOISON_MEMORY_REGION(memory[i].bytes, REGION_SIZE);
            memset(memory[i].bytes, FILL, REGION_SIZE);
        }
        run.keys[i] = soft_pd_register(run.pds[i == FOREIGN], (uintptr_t)memory[i].bytes,
                                       REGION_SIZE, accesses[i]);
    }
    run.window_key = soft_pd_alloc_window(run.pds[0]);
    run.cq = soft_cq_create();
    run.srq = run.settings & WITH_SRQ ? soft_srq_create(8, 2) : NULL;
    run.rc = make_qp(RC_NUMBER);
    run.ud = make_qp(UD_NUMBER);
    ib_qp_join(run.ud, (const char *)group_gids[run.family]);
}

static void close_region(int i)
{
    if (run.closed[i])
        return;
    if (i == READ_ONLY)
        assert(memory[i].bytes[0] == FILL &&
               !memcmp(memory[i].bytes, memory[i].bytes + 1, REGION_SIZE - 1));
    run.closed[i] = true;
    soft_pd_revoke(run.pds[i == FOREIGN], run.keys[i]);
    ASAN_POISON_MEMORY_REGION(memory[i].bytes, REGION_SIZE);
}

static void tear_down(void)
{
    soft_qp_put(run.rc);
    soft_qp_put(run.ud);
    for (int i = 0; i < REGIONS; i++)
        close_region(i);
    soft_pd_revoke(run.pds[0], run.window_key);
    assert(!run.adapter->early_bytes && !run.adapter->fetching);
    soft_srq_put(run.srq);
    soft_cq_put(run.cq);
    soft_pd_put(run.pds[0]);
    soft_pd_put(run.pds[1]);
    ib_adapter_put(run.adapter);
}

/* The PSN becomes an offset from the one expected, and the key that of a region that the address is
 * in, or of the window. */
static void aim(uint8_t *bytes, size_t length, unsigned flags)
{
    const struct ib_qp *qp = run.rc->context;
    unsigned traits = ib_traits[bytes[0]];
    uint32_t number = traits & HAS_DETH ? UD_NUMBER : RC_NUMBER;
    uint32_t psn = traits & IS_RESPONSE || bytes[0] == OP_REPORT ? qp->requester.unacked
                                                                 : qp->responder.expected;
    put_be(bytes + 2, 2, ~get_be(bytes + 2, 2));
    put_be(bytes + 5, 3, flags & MULTICAST ? MASK_24 : flags & TO_QP_1 ? 1 : number);
    put_be(bytes + 9, 3, psn + (int8_t)bytes[11]);
    if (traits & HAS_IETH && !(flags & RAW_KEY) && length >= IB_BTH_SIZE + 4)
        put_be(bytes + 12, 4, bytes[15] < REGIONS ? run.keys[bytes[15]] : run.window_key);
    if (flags & RAW_KEY || length < IB_BTH_SIZE + 12)
        return;
    if (traits & HAS_ROUND) {
        put_be(bytes + 12, 4, qp->requester.recovery.round - bytes[15] % 4);
        put_be(bytes + 16, 4, psn + (int16_t)get_be(bytes + 18, 2));
        put_be(bytes + 20, 4, qp->dest_qp);
    }
    if (traits & HAS_DETH)
        put_be(bytes + 12, 4, flags & TO_QP_1 ? 0x80010000 : QKEY);
    if (traits & (HAS_RETH | HAS_ATOMIC)) {
        int region = bytes[23] % REGIONS;
        put_be(bytes + 12, 8, get_be(bytes + 12, 8) + (uintptr_t)memory[region].bytes);
        put_be(bytes + 20, 4, bytes[23] & 0x80 ? run.window_key : run.keys[region]);
    }
}

/* These two allocate the frame to fit, so that reading past its end is caught. */
static void arrive_by_udp(const uint8_t *bytes, size_t length, unsigned flags)
{
    struct udp_link *udp = (struct udp_link *)run.link;
    struct envelope envelope = {
        .source = peer_gids[run.family],
        .destination = flags & MULTICAST ? group_gids[run.family] : udp->own.gid,
        .id = length,
        .traffic_class = flags & MARKED ? IB_ECN_MARK : 0,
    };
    size_t size = length + (flags & RAW_FRAME ? 0 : IB_ICRC_SIZE);
    uint8_t headers[MAX_HEADERS], *frame = memcpy(malloc(size), bytes, length);
    roce_headers(headers, &envelope, size);
    if (size > length)
        put_le(frame + length, IB_ICRC_SIZE, roce_icrc(ib_engine_api(), headers, bytes, length));
    envelope.id = 0;
    roce_receive_packet(udp, &envelope, frame, size);
    free(frame);
}

static void arrive_locally(const uint8_t *bytes, size_t length, unsigned flags)
{
    struct local_link *local = (struct local_link *)run.link;
    int port = flags & BY_PORT_2 ? 2 : 1;
    if (!(flags & RAW_FRAME)) {
        struct ib_port peer = {.lid = PEER_LID};
        struct ib_path path = {.lid = flags & MULTICAST ? 0xc000 : port,
                               .is_global = !!(flags & WITH_GRH)};
        memcpy(path.gid, (flags & MULTICAST ? group_gids : own_gids)[run.family], 16);
        length = ib_local_link_frame(local->incoming, &peer, &path,
                                     &(struct iovec){(void *)bytes, length}, 1, length);
        bytes = local->incoming;
    }
    uint8_t *frame = memcpy(malloc(length), bytes, length);
    ib_local_link_unpack(local, port, frame, length);
    free(frame);
}

/* Some bytes of the input, and then filler, so that a full packet needs no long input. */
static void deliver_packet(void)
{
    uint8_t bytes[64 + 4200];
    unsigned flags = take(1);
    size_t given = take(1) % 64, length = given + take(2) % 4200;
    memset(bytes, 0x5a, length);
    for (size_t i = 0; i < given; i++)
        bytes[i] = take(1);
    if (length < IB_BTH_SIZE)
        flags |= RAW_FRAME;
    else if (!(flags & RAW_HEADER))
        aim(bytes, length, flags);
    ib_adapter_enter(run.adapter);
    (run.settings & ON_UDP ? arrive_by_udp : arrive_locally)(bytes, length, flags);
    ib_adapter_leave(run.adapter);
}

/* A request that binds the window to part of a region, or invalidates a key. */
static void make_keyed(struct soft_wr *wr, unsigned choice)
{
    wr->opcode = SOFT_LOCAL_INV + (choice & 3) % (run.settings & UNRELIABLE ? 2 : 3);
    wr->flags |= choice & SOFT_SOLICITED;
    wr->rkey = run.window_key;
    int region = take(1) % REGIONS;
    wr->imm_data = run.keys[region];
    wr->remote_address = (uintptr_t)memory[region].bytes + take(1);
    wr->compare_add = take(2) % 8192;
    wr->swap = 15;
}

static void post(bool sends)
{
    unsigned choice = take(1);
    struct soft_qp *qp = choice & 0x80 ? run.ud : run.rc;
    struct soft_wr *wr = calloc(1, sizeof *wr + 2 * sizeof *wr->sge);
    struct ib_path path = way_by(1);
    memcpy(wr->destination, &path, sizeof path);
    wr->opcode = (choice & 7) % (run.settings & UNRELIABLE ? SOFT_READ : SOFT_FETCH_AND_ADD + 1);
    wr->flags = choice >> 3 & 3;
    if (choice & 0x40 && qp == run.rc)
        make_keyed(wr, choice);
    wr->num_sge = choice & 0x20 ? 2 : 1;
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        int region = take(1) % REGIONS;
        wr->sge[i].address = (uintptr_t)memory[region].bytes + take(2) % 8192;
        wr->length += wr->sge[i].length = take(2) % 8192;
        wr->sge[i].lkey = run.keys[region];
    }
    if (sends)
        soft_qp_post_send(qp, (char *)wr, 1);
    else if (run.srq)
        soft_srq_post(run.srq, (char *)wr, 1);
    else
        soft_qp_post_recv(qp, (char *)wr, 1);
    free(wr);
}

static void wait_a_while(void)
{
    struct ib_mad mad;
    run.now += take(1) * MILLISECOND;
    ib_mad_poll(run.adapter, false);
    ib_mad_take(run.adapter, &mad);
}

static void check_requester(void)
{
    const struct requester *r = &((struct ib_qp *)run.rc->context)->requester;
    const struct soft_queue *sq = &run.rc->sq;
    if (run.rc->state != SOFT_RTS || run.settings & UNRELIABLE)
        return;
    assert(!psn_before(r->answered, r->unacked) && !psn_before(r->unsent, r->answered));
    assert(!psn_before(r->unsent, r->recovery.horizon) && r->unsent - r->unacked <= SPAN);
    assert(!psn_before(r->unacked, r->head_psn) && !psn_before(r->next, r->unacked));
    assert(!psn_before(r->unsent, r->next) && sq->head <= r->index && r->index <= sq->tail);
    assert(r->reads_begun - r->reads_done <= r->max_reads);
    /* While a request waits, some timer runs: it cannot hang. */
    assert(sq->head == sq->tail || r->probe_at || r->resume_at || r->send_at);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run = (struct run){.input = data, .end = data + size, .now = MILLISECOND};
    run.settings = take(1);
    run.family = !!(run.settings & ON_IPV6);
    set_up();
    while (run.input < run.end) {
        enum step step = take(1) % STEP_KINDS;
        if (step == PACKET)
            deliver_packet();
        else if (step == WAIT)
            wait_a_while();
        else if (step == CLOSE_REGION)
            close_region(take(1) % REGIONS);
        else
            post(step == POST_SEND);
        check_requester();
    }
    tear_down();
    return 0;
}
