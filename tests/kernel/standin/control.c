/* The test's side: scripts, the journal, counts and costs, and events on demand. */
#include "standin.h"

#include <stdio.h>

struct script {
    struct node node;
    char function[40];
    int error, waiting;
    bool held;
};

struct watch {
    struct node node;
    uintptr_t start, end;
};

struct standin_counters *standin_counters(void)
{
    return &world->counters;
}

struct standin_settings *standin_settings(void)
{
    return &world->settings;
}

struct standin_record *standin_journal(void)
{
    return (struct standin_record *)world->journal.first;
}

void standin_reset(void)
{
    LOCKED;
    bury_the_dead();
    world->devices = NULL;
    world->addresses = NULL;
    world->scripts = (struct fifo){0};
    release_all(&world->journal);
    release_all(&world->watched);
    release_all(&world->late_writes);
    world->counters = (struct standin_counters){.pinned_bytes = world->counters.pinned_bytes};
    world->settings = (struct standin_settings){
        .peer_answers = true, .neighbours_answer = true, .copies_on_fork = true};
}

void standin_add_device(const char *name, const char *profile)
{
    LOCKED;
    struct device *device = allocate(sizeof *device), **end = &world->devices;
    device->profile = profile_named(profile);
    snprintf(device->ibv.name, sizeof device->ibv.name, "%s", name);
    while (*end)
        end = &(*end)->next;
    *end = device;
}

void standin_add_address(const char *host, const char *device, int port)
{
    LOCKED;
    struct address *address = allocate(sizeof *address);
    *address = (struct address){{0}, device_named(device), port, world->addresses};
    memcpy(address->host, host, 16);
    world->addresses = address;
}

static struct script *script_of(const char *function)
{
    for (struct node *node = world->scripts.first; node; node = node->next)
        if (!strcmp(((struct script *)node)->function, function))
            return (struct script *)node;
    return NULL;
}

void standin_script(const char *function, int error, bool held)
{
    LOCKED;
    struct script *script = script_of(function);
    if (!script) {
        script = allocate(sizeof *script);
        snprintf(script->function, sizeof script->function, "%s", function);
        push(&world->scripts, script);
    }
    script->error = error;
    script->held = held;
}

int standin_waiting_in(const char *function)
{
    LOCKED;
    struct script *script = script_of(function);
    return script ? script->waiting : 0;
}

int obey_script(const char *function)
{
    LOCKED;
    struct script *script = script_of(function);
    if (!script)
        return 0;
    for (script->waiting++; script->held; world_enter()) {
        world_leave(NULL);
        usleep(1000);
    }
    script->waiting--;
    return script->error;
}

void record(const char *name, const void *data, size_t size)
{
    if (!world->settings.records)
        return;
    struct standin_record *entry = allocate(sizeof *entry + size);
    snprintf(entry->name, sizeof entry->name, "%s", name);
    memcpy(entry->data, data, entry->size = size);
    push(&world->journal, entry);
}

void violation(const char *what)
{
    world->counters.violations++;
    fprintf(stderr, "stand-in: %s\n", what);
}

/* Call it without the lock. It spins, since the kernel does this work on the caller's core. */
void charge(int64_t nanoseconds)
{
    {
        LOCKED;
        world->counters.cost_ns += nanoseconds;
    }
    for (int64_t end = now() + nanoseconds; world->settings.charges && now() < end;)
        continue;
}

void standin_watch(uintptr_t start, size_t length)
{
    LOCKED;
    struct watch *watch = allocate(sizeof *watch);
    watch->start = start;
    watch->end = start + length;
    push(&world->watched, watch);
}

void count_bytes(uintptr_t start, size_t length)
{
    for (struct node *node = world->watched.first; node; node = node->next) {
        struct watch *watch = (struct watch *)node;
        if (watch->start <= start && start + length <= watch->end) {
            world->counters.direct_bytes += length;
            return;
        }
    }
    world->counters.staged_bytes += length;
    world->counters.cost_ns += length / 16; /* A copy at 16 GB/s. */
}

void standin_raise_cm_event(const char *device, int type)
{
    LOCKED;
    FOR_EACH (struct cm_id, id, ID)
        if (id->ibv.verbs && !strcmp(id->ibv.verbs->device->name, device))
            raise_cm_event(id, type, 0, NULL, 0, 0);
}

void standin_raise_port_event(const char *device, int type)
{
    LOCKED;
    FOR_EACH (struct context, context, CONTEXT)
        if (context->ibv.device == &device_named(device)->ibv)
            raise_async_event(&context->ibv, type, (void *)1);
}

void standin_break_qp(uint32_t qp_num)
{
    LOCKED;
    break_qp(find_object(QP, qp_num), IBV_EVENT_QP_FATAL);
}

void standin_list_objects(char *text, size_t size)
{
    static const char *const names[] = {[PD] = "pd",
                                        [MR] = "mr",
                                        [MW] = "mw",
                                        [COMP_CHANNEL] = "completion channel",
                                        [CQ] = "cq",
                                        [SRQ] = "srq",
                                        [QP] = "qp",
                                        [AH] = "ah",
                                        [EVENT_CHANNEL] = "event channel",
                                        [ID] = "id"};
    LOCKED;
    size_t used = *text = 0;
    for (int slot = 0; slot < SLOTS && used + 32 < size; slot++)
        if (world->kinds[slot] > CONTEXT &&
            header_of(world->objects[slot])->process == this_process)
            used += sprintf(text + used, "%s\n", names[world->kinds[slot]]);
}

int standin_command_fd(const char *device)
{
    LOCKED;
    return device_named(device)->cm_contexts[this_process]->ibv.cmd_fd;
}
