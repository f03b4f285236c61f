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

static struct table_entry *find(struct adapter *adapter, uint32_t number)
{
    struct table_entry *key = &adapter->keys[number % MOST_KEYS];

    return number && key->number == number ? key : NULL;
}

static struct table_entry *open_key(struct adapter *adapter, void *bytes, uint64_t address,
                                    size_t length)
{
    CHECK(++adapter->keys_open < MOST_KEYS);
    while (adapter->keys[++adapter->keys_made % MOST_KEYS].number)
        ;
    struct table_entry *key = &adapter->keys[adapter->keys_made % MOST_KEYS];
    *key = (struct table_entry){.bytes = bytes,
                                .address = address,
                                .length = length,
                                .number = adapter->keys_made,
                                .excused = key->excused};
    return key;
}

static char *resolve(struct adapter *adapter, uint32_t number, uint64_t address, uint64_t length)
{
    static char nothing;
    struct table_entry *key = find(adapter, number);

    if (!length)
        return &nothing;
    if (!key || address < key->address || address - key->address + length > key->length)
        return NULL;
    if (!key->bytes)
        key->bytes = key->own = calloc(1, key->length);
    return key->bytes + (address - key->address);
}

struct memory adapter_register(struct adapter *adapter, void *bytes, size_t length, bool relaxed)
{
    struct table_entry *key = open_key(adapter, bytes, 0x1000, length);

    key->relaxed = relaxed;
    return (struct memory){bytes, length, key->address, key->number, key->number};
}

void adapter_deregister(struct adapter *adapter, uint32_t number, bool excused)
{
    struct table_entry *key = find(adapter, number);

    CHECK(key);
    free(key->own);
    key->number = 0;
    key->excused = excused ? number : key->excused;
    adapter->keys_open--;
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

static void land(struct port *port, const struct packet *packet)
{
    const struct verbs_request *request = &packet->request;
    struct table_entry *key = find(port->adapter, request->rkey);

    if (!key) { /* its revocation would have waited for it */
        CHECK(port->adapter->keys[request->rkey % MOST_KEYS].excused == request->rkey);
        return;
    }
    memcpy(resolve(port->adapter, request->rkey, request->remote_address, request->length),
           packet->bytes, request->length);
    key->written = larger(key->written, request->remote_address - key->address + request->length);
}

static void land_all(struct port *port)
{
    for (struct packet *packet; (packet = port->unlanded); free(packet)) {
        port->unlanded = packet->next;
        land(port, packet);
    }
}

void port_fail(struct port *port)
{
    land_all(port);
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
        return port->adapter->habits.refuses_posts ? -EINVAL : 0;
    CHECK(count <= VERBS_BATCH);
    for (const struct verbs_request *request = requests; count--; request++) {
        struct packet *packet = malloc(sizeof *packet + request->length);

        CHECK(request->id - port->last_polled_send <= port->adapter->habits.send_depth);
        *packet = (struct packet){.request = *request};
        if (request->inline_data) {
            CHECK(request->length <= port->adapter->habits.max_inline);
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
        return port->adapter->habits.refuses_posts ? -EINVAL : 0;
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

static int64_t open_source(void *adapter, const void *memory, size_t length)
{
    return open_key(adapter, (void *)memory, (uintptr_t)memory, length)->number;
}

static int64_t open_window(void *adapter, size_t length)
{
    return open_key(adapter, NULL, 0, length)->number;
}

static int move(void *adapter, uint32_t number, void *memory, size_t length, bool written_only)
{
    struct table_entry *key = find(adapter, number);

    CHECK(key && length <= key->length);
    if (!memory && key->written)
        return -EBUSY;
    size_t kept = written_only ? smaller(key->written, length) : length;
    if (kept)
        memmove(memory, resolve(adapter, number, key->address, kept), kept);
    free(key->own);
    key->bytes = memory;
    key->own = NULL;
    key->length = length;
    return 0;
}

static void revoke_key(void *adapter, uint32_t number)
{
    adapter_deregister(adapter, number, false);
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

    return (struct verbs_handles){port->adapter->habits.movable ? &movable : &pinned, port, port,
                                  port->adapter};
}

void port_init(struct port *port, struct port *peer, struct adapter *adapter)
{
    memset(port, 0, sizeof *port);
    port->peer = peer;
    port->adapter = adapter;
    port->last_polled_send = FIRST_SEND;
}

bool port_send(struct port *port)
{
    struct packet *packet = pop(&port->unsent);

    if (!packet)
        return false;
    const struct verbs_request *request = &packet->request;
    if (request->opcode != VERBS_READ && !request->inline_data) {
        const char *source =
            resolve(port->adapter, request->lkey, request->address, request->length);

        CHECK(source);
        memcpy(packet->bytes, source, request->length);
    }
    if (request->opcode != VERBS_READ && !port->adapter->habits.acknowledged)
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
    land_all(port);
    memcpy(resolve(port->adapter, slot->lkey, slot->address, length), bytes, length);
    complete(port, slot->id, VERBS_SUCCESS, length);
    return true;
}

/* Where the request leads, or NULL if it has broken the queue pair. */
static char *reach(struct port *to, const struct verbs_request *request)
{
    char *memory = resolve(to->adapter, request->rkey, request->remote_address, request->length);

    if (!memory) {
        CHECK(to->adapter->keys[request->rkey % MOST_KEYS].excused == request->rkey);
        port_fail(to);
    }
    return memory;
}

static void fetch(struct port *from, struct packet *packet)
{
    const char *memory = reach(from, &packet->request);

    if (memory)
        memcpy(packet->bytes, memory, packet->request.length);
}

static void serve(struct port *to, struct packet *packet)
{
    const struct verbs_request *request = &packet->request;

    if (request->opcode == VERBS_SEND) {
        CHECK(port_inject(to, packet->bytes, request->length));
    } else if (request->opcode == VERBS_READ) {
        if (request->length)
            land_all(to);
        fetch(to, packet);
    } else if (reach(to, request) && find(to->adapter, request->rkey)->relaxed) {
        size_t size = sizeof *packet + request->length;
        struct packet *copy = memcpy(malloc(size), packet, size);

        copy->next = to->unlanded;
        to->unlanded = copy;
    } else if (!to->failed) {
        land(to, packet);
    }
}

static void place_response(struct port *port, const struct packet *packet)
{
    const struct verbs_request *request = &packet->request;

    if (request->opcode == VERBS_READ) {
        char *sink = resolve(port->adapter, request->lkey, request->address, request->length);

        CHECK(sink);
        memcpy(sink, packet->bytes, request->length);
    }
    complete_send(port, request);
}

bool port_deliver(struct port *port)
{
    struct port *to = port->peer;
    struct packet *packet = port->wire.first;

    if (!packet || (to->adapter->habits.waits_for_receive && !to->failed && !packet->response &&
                    packet->request.opcode == VERBS_SEND && to->receive_head == to->receive_tail))
        return false;
    pop(&port->wire);
    if (packet->response && packet->request.opcode == VERBS_READ &&
        port->adapter->habits.reads_late) {
        if (!port->failed)
            fetch(port, packet);
        if (port->failed) { /* so nothing behind it has left either */
            free(packet);
            port_clear_wire(port);
            return true;
        }
    }
    if (!to->failed && packet->response) {
        place_response(to, packet);
    } else if (!to->failed) {
        serve(to, packet);
        if (!to->failed &&
            (packet->request.opcode == VERBS_READ || port->adapter->habits.acknowledged)) {
            packet->response = true;
            push(&to->wire, packet);
            return true;
        }
    }
    free(packet);
    return true;
}

void port_clear_wire(struct port *port)
{
    for (struct packet *packet; (packet = pop(&port->wire));)
        free(packet);
}
