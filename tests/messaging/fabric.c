/* See fabric.h. */
#include "fabric.h"

#include <errno.h>
#include <string.h>

enum { FIRST_SEND = 1 << 24 };

static void push(struct packets *packets, struct packet *packet)
{
    *(packets->first ? &packets->last->next : &packets->first) = packet;
    packets->last = packet;
    packet->next = NULL;
}

static struct packet *pop(struct packets *packets)
{
    struct packet *first = packets->first;

    packets->first = first ? first->next : NULL;
    return first;
}

static struct key *find(struct port *port, uint32_t number)
{
    struct key *key = &port->keys[number % MOST_KEYS];

    return number && key->number == number ? key : NULL;
}

static struct key *open_key(struct port *port, void *bytes, uint64_t address, size_t length)
{
    CHECK(++port->keys_open < MOST_KEYS);
    while (port->keys[++port->keys_made % MOST_KEYS].number)
        ;
    struct key *key = &port->keys[port->keys_made % MOST_KEYS];
    *key = (struct key){bytes, NULL, address, length, 0, port->keys_made};
    return key;
}

static char *resolve(struct port *port, uint32_t number, uint64_t address, uint64_t length)
{
    static char nothing;
    struct key *key = find(port, number);

    if (!length)
        return &nothing;
    if (!key || address < key->address || address - key->address + length > key->length)
        return NULL;
    if (!key->bytes)
        key->bytes = key->own = calloc(1, key->length);
    return key->bytes + (address - key->address);
}

struct memory port_register(struct port *port, void *bytes, size_t length)
{
    struct key *key = open_key(port, bytes, 0x1000, length);

    return (struct memory){bytes, length, key->address, key->number, key->number, true};
}

void port_deregister(struct port *port, uint32_t number)
{
    struct key *key = find(port, number);

    CHECK(key);
    free(key->own);
    key->number = 0;
    port->keys_open--;
}

static void complete(struct port *port, uint64_t id, uint32_t status, uint32_t length)
{
    CHECK(port->completion_tail - port->completion_head < 2 * QUEUE_SIZE);
    port->completions[port->completion_tail++ % (2 * QUEUE_SIZE)] =
        (struct verbs_completion){id, status, length};
}

static void complete_send(struct port *port, const struct verbs_request *request)
{
    if (request->signaled && !port->failed)
        complete(port, request->id, VERBS_SUCCESS, 0);
}

void port_fail(struct port *port)
{
    if (!port->failed)
        complete(port, 0, VERBS_FLUSHED, 0);
    port->failed = true;
    for (struct packet *packet; (packet = pop(&port->unsent));)
        free(packet);
}

static int post_send(void *handle, const struct verbs_request *requests, int count)
{
    struct port *port = handle;

    if (port->failed)
        return port->habits.refuses_posts ? -EINVAL : 0;
    CHECK(count <= VERBS_BATCH);
    for (const struct verbs_request *request = requests; count--; request++) {
        struct packet *packet = malloc(sizeof *packet + request->length);

        CHECK(request->id - port->last_polled_send <= port->habits.send_depth);
        *packet = (struct packet){.request = *request};
        if (request->inline_data) {
            CHECK(request->length <= port->habits.max_inline);
            memcpy(packet->bytes, request->inline_data, request->length);
        }
        push(&port->unsent, packet);
    }
    return 0;
}

static int post_recv(void *handle, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                     uint64_t id)
{
    struct port *port = handle;

    if (port->failed)
        return port->habits.refuses_posts ? -EINVAL : 0;
    for (; count--; address += size) {
        CHECK(port->receive_tail - port->receive_head < QUEUE_SIZE);
        port->receives[port->receive_tail++ % QUEUE_SIZE] =
            (struct verbs_request){.id = id++, .address = address, .length = size, .lkey = lkey};
    }
    return 0;
}

static int poll_port(void *handle, struct verbs_completion *completions, int most)
{
    struct port *port = handle;
    int count = 0;

    for (; count < most && port->completion_head != port->completion_tail; count++) {
        completions[count] = port->completions[port->completion_head++ % (2 * QUEUE_SIZE)];
        if (completions[count].id > port->last_polled_send)
            port->last_polled_send = completions[count].id;
    }
    return count;
}

static int64_t open_source(void *port, const void *memory, size_t length)
{
    return open_key(port, (void *)memory, (uintptr_t)memory, length)->number;
}

static int64_t open_window(void *port, size_t length)
{
    return open_key(port, NULL, 0, length)->number;
}

static int move(void *port, uint32_t number, void *memory, size_t length, bool written_only)
{
    struct key *key = find(port, number);

    CHECK(key && length <= key->length);
    if (!memory && key->written)
        return -EBUSY;
    size_t kept = written_only ? smaller(key->written, length) : length;
    if (kept)
        memmove(memory, resolve(port, number, key->address, kept), kept);
    free(key->own);
    *key = (struct key){memory, NULL, key->address, length, key->written, number};
    return 0;
}

static void revoke_key(void *port, uint32_t number)
{
    port_deregister(port, number);
}

struct verbs_handles port_handles(struct port *port)
{
    static const struct verbs pinned = {
        .post_send = post_send, .post_recv = post_recv, .poll = poll_port};
    static const struct verbs movable = {.post_send = post_send,
                                         .post_recv = post_recv,
                                         .poll = poll_port,
                                         .open_source = open_source,
                                         .open_window = open_window,
                                         .move = move,
                                         .revoke = revoke_key};

    return (struct verbs_handles){port->habits.movable ? &movable : &pinned, port, port, port};
}

void port_init(struct port *port, struct port *peer, struct habits habits)
{
    memset(port, 0, sizeof *port);
    port->peer = peer;
    port->habits = habits;
    port->last_polled_send = FIRST_SEND;
}

bool port_send(struct port *port)
{
    struct packet *packet = pop(&port->unsent);

    if (!packet)
        return false;
    const struct verbs_request *request = &packet->request;
    if (request->opcode != VERBS_READ && !request->inline_data) {
        const char *source = resolve(port, request->lkey, request->address, request->length);

        CHECK(source);
        memcpy(packet->bytes, source, request->length);
    }
    if (request->opcode != VERBS_READ && !port->habits.acknowledged)
        complete_send(port, request); /* ahead of any READ that is unanswered, as on siw */
    push(&port->wire, packet);
    return true;
}

bool port_inject(struct port *port, const void *bytes, size_t length)
{
    if (port->receive_head == port->receive_tail)
        return false;
    const struct verbs_request *slot = &port->receives[port->receive_head++ % QUEUE_SIZE];
    CHECK(length <= slot->length);
    memcpy(resolve(port, slot->lkey, slot->address, length), bytes, length);
    complete(port, slot->id, VERBS_SUCCESS, length);
    return true;
}

/* False if the packet's key or range is bad. */
static bool serve(struct port *to, struct packet *packet)
{
    const struct verbs_request *request = &packet->request;

    if (request->opcode == VERBS_SEND) {
        CHECK(port_inject(to, packet->bytes, request->length));
        return true;
    }
    char *memory = resolve(to, request->rkey, request->remote_address, request->length);
    if (memory && request->opcode == VERBS_READ) {
        memcpy(packet->bytes, memory, request->length);
    } else if (memory) {
        struct key *key = find(to, request->rkey);
        uint64_t end = request->remote_address - key->address + request->length;

        memcpy(memory, packet->bytes, request->length);
        key->written = end > key->written ? end : key->written;
    }
    return memory != NULL;
}

static void place_response(struct port *port, const struct packet *packet)
{
    const struct verbs_request *request = &packet->request;

    if (request->opcode == VERBS_READ) {
        char *sink = resolve(port, request->lkey, request->address, request->length);

        CHECK(sink);
        memcpy(sink, packet->bytes, request->length);
    }
    complete_send(port, request);
}

bool port_deliver(struct port *port)
{
    struct port *to = port->peer;
    struct packet *packet = port->wire.first;

    if (!packet || (to->habits.waits_for_receive && !to->failed && !packet->response &&
                    packet->request.opcode == VERBS_SEND && to->receive_head == to->receive_tail))
        return false;
    pop(&port->wire);
    if (!to->failed && packet->response) {
        place_response(to, packet);
    } else if (!to->failed) {
        CHECK(serve(to, packet)); /* between two of our own, no key is ever bad */
        if (packet->request.opcode == VERBS_READ || port->habits.acknowledged) {
            packet->response = true;
            push(&to->wire, packet);
            return true;
        }
    }
    free(packet);
    return true;
}

void port_free(struct port *port)
{
    port_fail(port);
    for (struct packet *packet; (packet = pop(&port->wire));)
        free(packet);
    CHECK(!port->keys_open);
}
