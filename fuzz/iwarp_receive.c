/* libFuzzer target for the iWARP receive path, from the byte stream to placement.
 *
 * An input is a byte of settings and then steps: frames, posted requests, and closing a region.
 * A window lies over the write-only region, and may be invalidated by either side and bound again.
 * A frame's flags have the harness mend what chance would never hit: the CRC, the key, the address
 * and the sequence numbers. Regions lie between poisoned guard bytes. The stream is a socket pair
 * that only this thread drives.
 */
#include "iwarp.h"

#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../rdmacm_core/soft/native/calls.h"

#define REGION_SIZE 40000
#define GUARD_SIZE 70000 /* more than the largest frame */
#define FILL 0xa5
#define SECRET 0x5e

enum setting { WITH_CRC = 1, INITIATOR = 2, WITH_SRQ = 4, READY_MODE = 0x18, NO_READS = 0x20 };
enum step { FRAME, POST_RECV, POST_SEND, CLOSE_REGION, STEP_KINDS };
enum flag {
    RAW_STREAM = 1,
    RAW_HEADER = 2,
    RAW_KEY = 4,
    BAD_CRC = 8,
    NOT_LAST = 16,
    HOLD = 32,
    WINDOW = 64,
    INVALIDATES = 128
};
enum { OPEN, READ_ONLY, WRITE_ONLY, FOREIGN, REGIONS };

static const uint32_t accesses[REGIONS] = {7, SOFT_REMOTE_READ, 3 | SOFT_MW_BIND, 7};

static struct {
    _Alignas(8) uint8_t before[GUARD_SIZE], bytes[REGION_SIZE], after[GUARD_SIZE];
} memory[REGIONS];

static struct run {
    const uint8_t *input, *end;
    struct iwarp *conn;
    void *pds[2], *cq, *srq, *qp;
    uint32_t keys[REGIONS], window;
    bool closed[REGIONS];
    int sockets[2];
} run;

static uint32_t next(int bytes)
{
    uint32_t value = 0;

    while (bytes--)
        value = value << 8 | (run.input < run.end ? *run.input++ : 0);
    return value;
}

/* Near enough to a region that both sides of each edge come up. */
static uint64_t next_address(unsigned region)
{
    return (uintptr_t)memory[region].bytes + next(2) - 64;
}

static void drive(void)
{
    static uint8_t sink[1 << 16];
    struct {
        struct soft_wc completions[64];
        uint8_t count;
    } batch;

    for (int turn = 0; turn < 4; turn++) {
        while (soft_cq_poll(run.cq, &batch, 64, false) > 0)
            for (int i = 0; i < batch.count; i++)
                assert(batch.completions[i].status ||
                       batch.completions[i].byte_len <= 2 * REGION_SIZE);
        /* Only memory that the peer may not read holds this byte, 32 times in a row. */
        static const uint8_t secret[32] = {[0 ... 31] = SECRET};
        ssize_t size = recv(run.sockets[1], sink, sizeof sink, MSG_DONTWAIT);
        assert(size <= 0 || !memmem(sink, size, secret, sizeof secret));
    }
}

static void build_header(uint8_t *frame, unsigned flags, uint32_t *size)
{
    static const uint8_t opcodes[8] = {0, 1, 2, 3, 0, 1, 2, 7};
    enum rdmap_opcode opcode = opcodes[next(1) % 8];
    bool tagged = opcode == RDMAP_WRITE || opcode == RDMAP_READ_RESPONSE;
    unsigned region = next(1) % REGIONS;
    uint32_t key = flags & RAW_KEY ? next(4) : flags & WINDOW ? run.window : run.keys[region];
    uint64_t address = flags & RAW_KEY ? (uint64_t)next(4) << 32 | next(4) : next_address(region);

    frame[2] = DDP_VERSION | (tagged ? DDP_TAGGED : 0) | (flags & NOT_LAST ? 0 : DDP_LAST);
    frame[3] = RDMAP_VERSION | opcode;
    if (tagged) {
        bool mended = opcode == RDMAP_READ_RESPONSE && !(flags & RAW_KEY);

        put32(frame + 4, mended ? SINK_STAG : key);
        put64(frame + 8, mended ? run.conn->response_offset : address);
        return;
    }
    bool read = opcode == RDMAP_READ_REQUEST;
    if (opcode == RDMAP_SEND && flags & INVALIDATES) {
        frame[3] = RDMAP_VERSION | RDMAP_SEND_INVALIDATE;
        put32(frame + 4, key);
    }
    put32(frame + 8, read ? QUEUE_READ_REQUEST : QUEUE_SEND);
    put32(frame + 12, (read ? run.conn->read_msn : run.conn->send_msn) + !!(flags & HOLD));
    put32(frame + 16, read ? 0 : run.conn->send_offset);
    if (read) {
        put32(frame + 32, *size);
        put32(frame + 36, key);
        put64(frame + 40, address);
        *size = READ_REQUEST_SIZE;
    }
}

static void send_frame(void)
{
    static uint8_t frame[LARGEST_FPDU + READ_REQUEST_SIZE];
    unsigned flags = next(1);
    uint32_t size = next(2) % (65536 - UNTAGGED_HEADER), cut = next(2);

    memset(frame, 0x11, UNTAGGED_HEADER + READ_REQUEST_SIZE + size);
    build_header(frame, flags, &size);
    if (flags & RAW_HEADER)
        frame[2 + next(1) % 18] = next(1);
    put16(frame, header_size(frame) - 2 + size);
    size = fpdu_size(frame);
    uint32_t crc = htole32(~crc32c(~0u, frame, size - 4) ^ !!(flags & BAD_CRC));
    memcpy(frame + size - 4, &crc, 4);
    if (flags & RAW_STREAM)
        for (size = 0; size < cut % 64; size++)
            if ((frame[size] = next(1)) == SECRET)
                frame[size] = 0; /* or the peer could read back a secret of its own making */
    cut = smaller(cut, size);
    send(run.sockets[1], frame, cut, MSG_DONTWAIT | MSG_NOSIGNAL);
    drive();
    send(run.sockets[1], frame + cut, size - cut, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (!(flags & HOLD))
        drive();
}

static void post_local(enum soft_opcode opcode)
{
    struct soft_wr wr = {.opcode = opcode,
                         .rkey = run.window,
                         .imm_data = run.keys[WRITE_ONLY],
                         .remote_address = (uintptr_t)memory[WRITE_ONLY].bytes,
                         .compare_add = REGION_SIZE,
                         .swap = SOFT_REMOTE_WRITE};

    soft_qp_post_send(run.qp, (const char *)&wr, 1);
}

static void post(bool sends)
{
    static const uint32_t opcodes[] = {SOFT_READ, SOFT_SEND, SOFT_WRITE};
    _Alignas(8) char bytes[sizeof(struct soft_wr) + 2 * sizeof(struct soft_sge)] = {0};
    struct soft_wr *wr = (struct soft_wr *)bytes;

    wr->opcode = opcodes[next(1) % 3];
    wr->flags = next(1);
    if (sends && wr->flags & 0x80) {
        post_local(wr->flags & 0x40 ? SOFT_BIND_MW : SOFT_LOCAL_INV);
        return;
    }
    wr->flags &= SOFT_FENCE | SOFT_SIGNALED | SOFT_SOLICITED;
    wr->num_sge = next(1) % 3;
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        unsigned region = next(1) % REGIONS;

        wr->sge[i] =
            (struct soft_sge){next_address(region), next(2) % REGION_SIZE, run.keys[region]};
        wr->length += wr->sge[i].length;
    }
    if (sends)
        soft_qp_post_send(run.qp, bytes, 1);
    else if (run.srq)
        soft_srq_post(run.srq, bytes, 1);
    else
        soft_qp_post_recv(run.qp, bytes, 1);
}

/* A memory access would be caught at once, but the kernel's own copies only by looking. */
static void check_untouched(const uint8_t *bytes, size_t size, uint8_t fill)
{
    ASAN_UNPOISON_MEMORY_REGION(bytes, size);
    assert(bytes[0] == fill && !memcmp(bytes, bytes + 1, size - 1));
}

static void close_region(unsigned region)
{
    if (run.closed[region])
        return;
    soft_pd_revoke(run.pds[region == FOREIGN], run.keys[region]);
    run.closed[region] = true;
    if (region == READ_ONLY || region == FOREIGN)
        check_untouched(memory[region].bytes, REGION_SIZE, region == FOREIGN ? SECRET : FILL);
    memset(memory[region].bytes, SECRET, REGION_SIZE);
    ASAN_POISON_MEMORY_REGION(memory[region].bytes, REGION_SIZE);
}

static int watch_nothing(struct soft_engine *engine, int fd)
{
    (void)engine, (void)fd;
    return 0;
}

static void set_up(unsigned settings)
{
    static struct soft_api api;
    struct iwarp_terms terms = {settings & INITIATOR, settings & WITH_CRC,
                                settings & NO_READS ? 0 : 2, settings & NO_READS ? 0 : 2,
                                (settings & READY_MODE) >> 3};

    if (!api.version) {
        api = *(const struct soft_api *)soft_api_table();
        api.engine_watch = watch_nothing; /* no progress thread, so that runs repeat */
        iwarp_init(&api);
        memset(memory, SECRET, sizeof memory);
    }
    for (int i = 0; i < 2; i++)
        run.pds[i] = soft_pd_create();
    for (int i = 0; i < REGIONS; i++) {
        memset(memory[i].bytes, i == FOREIGN ? SECRET : FILL, REGION_SIZE);
        ASAN_POISON_MEMORY_REGION(memory[i].before, GUARD_SIZE);
        ASAN_POISON_MEMORY_REGION(memory[i].after, GUARD_SIZE);
        run.keys[i] = soft_pd_register(run.pds[i == FOREIGN], (uintptr_t)memory[i].bytes,
                                       REGION_SIZE, accesses[i]);
    }
    run.cq = soft_cq_create();
    run.srq = settings & WITH_SRQ ? soft_srq_create(4, 2) : NULL;
    run.conn = iwarp_create();
    run.qp = soft_qp_create(run.conn, run.pds[0], run.cq, run.cq, run.srq, (uint32_t[]){4, 4, 2, 2},
                            1, 1);
    assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, run.sockets));
    setsockopt(run.sockets[0], SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int));
    assert(!iwarp_start(run.qp, run.sockets[0], &terms, NULL));
    run.window = soft_pd_alloc_window(run.pds[0]);
    post_local(SOFT_BIND_MW);
}

static void tear_down(void)
{
    close(run.sockets[1]);
    drive();
    soft_qp_put(run.qp);
    iwarp_put(run.conn);
    close(run.sockets[0]);
    for (int i = 0; i < REGIONS; i++) {
        close_region(i);
        check_untouched(memory[i].bytes, REGION_SIZE, SECRET);
        check_untouched(memory[i].before, GUARD_SIZE, SECRET);
        check_untouched(memory[i].after, GUARD_SIZE, SECRET);
    }
    soft_pd_revoke(run.pds[0], run.window);
    soft_srq_put(run.srq);
    soft_cq_put(run.cq);
    for (int i = 0; i < 2; i++)
        soft_pd_put(run.pds[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run = (struct run){.input = data, .end = data + size};
    set_up(next(1));
    while (run.input < run.end && !run.conn->ending) {
        enum step step = next(1) % STEP_KINDS;

        if (step == FRAME)
            send_frame();
        else if (step == CLOSE_REGION)
            close_region(next(1) % REGIONS);
        else
            post(step == POST_SEND);
    }
    tear_down();
    return 0;
}
