/* The shared mapping: its memory, its objects, their descriptors, and each process's adapter. */
#include "standin.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

struct world *world;
int this_process = -1;

static void init_shared_mutex(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t attr;
    pthread_mutexattr_init(&attr);
    pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &attr);
}

static void become_a_stranger(void)
{
    this_process = -1;
    forget_schedule();
}

__attribute__((constructor)) static void create_world(void)
{
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
    world = mmap(NULL, 1 << 30, PROT_READ | PROT_WRITE, flags, -1, 0);
    init_shared_mutex(&world->lock);
    world->unused = (char *)world + (sizeof *world + PAGE) / PAGE * PAGE;
    pthread_atfork(NULL, NULL, become_a_stranger);
}

int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Memory. A block has 2^n bytes, and starts with n. */

void *allocate(size_t size)
{
    size_t order = 6;
    while ((size_t)1 << order < size + 16)
        order++;
    char *memory = (char *)world->spare[order];
    if (memory) {
        world->spare[order] = world->spare[order]->next;
    } else {
        memory = world->unused + 16;
        world->unused += (size_t)1 << order;
        memory[-1] = order;
    }
    return memset(memory, 0, size);
}

void release(void *memory)
{
    if (!memory)
        return;
    int order = ((char *)memory)[-1];
    struct node *node = memset(memory, 0xDD, ((size_t)1 << order) - 16);
    node->next = world->spare[order];
    world->spare[order] = node;
}

void push(struct fifo *fifo, void *item)
{
    struct node *node = item;
    node->next = NULL;
    *(fifo->first ? &fifo->last->next : &fifo->first) = node;
    fifo->last = node;
    fifo->length++;
}

void *pop(struct fifo *fifo)
{
    struct node *node = fifo->first;
    if (node) {
        fifo->first = node->next;
        fifo->length--;
    }
    return node;
}

void release_all(struct fifo *fifo)
{
    while (fifo->first)
        release(pop(fifo));
}

/* Objects. A number has 23 bits, and is not given again for a long time. */

void *new_object(enum kind kind, size_t size)
{
    uint32_t number;
    do
        number = ++world->next_number % (1 << 23);
    while (number < 16 || world->kinds[number % SLOTS]);
    struct header *header = allocate(sizeof *header + size);
    *header = (struct header){.number = number, .process = this_process, .kind = kind};
    world->objects[number % SLOTS] = header + 1;
    world->kinds[number % SLOTS] = kind;
    return header + 1;
}

struct header *header_of(const void *object)
{
    return (struct header *)object - 1;
}

void *find_object(enum kind kind, uint32_t number)
{
    void *object = world->objects[number % SLOTS];
    bool found = world->kinds[number % SLOTS] == kind && header_of(object)->number == number;
    return found ? object : NULL;
}

void *next_object(enum kind kind, void *after)
{
    size_t start = after ? header_of(after)->number % SLOTS + 1 : 0;
    uint8_t *found = memchr(world->kinds + start, kind, SLOTS - start);
    return found ? world->objects[found - world->kinds] : NULL;
}

void forget_object(void *object)
{
    world->kinds[header_of(object)->number % SLOTS] = FREE;
}

int destroy_object(void *object)
{
    if (header_of(object)->users) {
        violation("an object was destroyed while others were built on it");
        return EBUSY;
    }
    forget_object(object);
    release(header_of(object));
    return 0;
}

/* Mailboxes. Only its owner has the descriptor, so others ask the owner's adapter to ring it. */

static void ring(struct mailbox *mailbox)
{
    if (mailbox->process == this_process && mailbox->queue.first && !mailbox->rung)
        mailbox->rung = !eventfd_write(mailbox->fd, 1);
}

void open_mailbox(struct mailbox *mailbox)
{
    mailbox->fd = eventfd(0, EFD_CLOEXEC);
    mailbox->process = this_process;
}

void deliver_mail(struct mailbox *mailbox, void *node)
{
    push(&mailbox->queue, node);
    ring(mailbox);
    if (mailbox->process != this_process) {
        world->processes[mailbox->process].has_mail = true;
        kick(mailbox->process);
    }
}

void *take_mail(struct mailbox *mailbox)
{
    eventfd_t rings;
    void *node = pop(&mailbox->queue);
    if (!mailbox->queue.first && mailbox->rung)
        mailbox->rung = eventfd_read(mailbox->fd, &rings);
    if (!node) {
        if (!(fcntl(mailbox->fd, F_GETFL) & O_NONBLOCK))
            violation("a call waited for an event on a blocking descriptor");
        errno = EAGAIN;
    }
    return node;
}

void withdraw_mail(struct mailbox *mailbox, size_t offset, const void *subject)
{
    for (uint32_t left = mailbox->queue.length; left--;) {
        char *node = pop(&mailbox->queue);
        if (*(void **)(node + offset) == subject)
            release(node);
        else
            push(&mailbox->queue, node);
    }
}

void close_mailbox(struct mailbox *mailbox)
{
    release_all(&mailbox->queue);
    close(mailbox->fd);
}

static void ring_for_others(void)
{
    world->processes[this_process].has_mail = false;
    FOR_EACH (struct context, context, CONTEXT)
        ring(&context->mailbox);
    FOR_EACH (struct comp_channel, channel, COMP_CHANNEL)
        ring(&channel->mailbox);
    FOR_EACH (struct event_channel, channel, EVENT_CHANNEL)
        ring(&channel->mailbox);
}

/* Processes. */

void kick(int process)
{
    int waiting;
    sem_getvalue(&world->processes[process].doorbell, &waiting);
    if (waiting <= 0)
        sem_post(&world->processes[process].doorbell);
}

void standin_kick(void)
{
    for (int process = 0; process < PROCESSES; process++)
        if (world->processes[process].pid)
            kick(process);
}

static void bury(int process)
{
    FOR_EACH (struct cm_id, id, ID)
        if (header_of(id)->process == process)
            abandon_id(id);
    for (int slot = 0; slot < SLOTS; slot++)
        if (world->kinds[slot] && header_of(world->objects[slot])->process == process)
            world->kinds[slot] = FREE;
    for (struct device *device = world->devices; device; device = device->next)
        device->cm_contexts[process] = NULL;
    world->counters.pinned_bytes -= world->processes[process].pinned;
    world->processes[process].pid = 0;
}

void bury_the_dead(void)
{
    for (int index = 0; index < PROCESSES; index++) {
        struct process *process = &world->processes[index];
        if (process->pid && pthread_mutex_trylock(&process->life) == EOWNERDEAD) {
            pthread_mutex_consistent(&process->life);
            pthread_mutex_unlock(&process->life);
            bury(index);
        }
    }
}

/* How long the adapter may sleep, in nanoseconds. */
static int64_t work(void)
{
    LOCKED;
    bool waiting, alone = true;
    bury_the_dead();
    if (world->processes[this_process].has_mail)
        ring_for_others();
    if (run_adapter(&waiting))
        return 0;
    for (int index = 0; index < PROCESSES; index++)
        alone &= index == this_process || !world->processes[index].pid;
    return MILLISECOND * (waiting ? 2 : alone ? INT64_C(3600000) : 20);
}

static void *be_the_adapter(void *started)
{
    struct process *process = &world->processes[this_process];
    pthread_mutex_lock(&process->life);
    sem_post(started);
    for (;;) {
        int64_t idle = work(), end = now() + idle;
        struct timespec deadline = {end / 1000000000, end % 1000000000};
        if (idle)
            sem_clockwait(&process->doorbell, CLOCK_MONOTONIC, &deadline);
        else
            sched_yield(); /* The lock is not fair. */
    }
    return NULL;
}

static void join_world(void)
{
    sigset_t all, before;
    pthread_t thread;
    sem_t started;

    bury_the_dead();
    for (this_process = 0; world->processes[this_process].pid;)
        this_process++;
    struct process *process = &world->processes[this_process];
    *process = (struct process){0};
    init_shared_mutex(&process->life);
    sem_init(&process->doorbell, true, 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* Under Yama, lets the peer's adapter in. */
    sem_init(&started, false, 0);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, be_the_adapter, &started);
    sem_wait(&started);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    process->pid = getpid();
    standin_kick();
}

int world_enter(void)
{
    if (pthread_mutex_lock(&world->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&world->lock);
    if (this_process < 0)
        join_world();
    return 0;
}

void world_leave(int *)
{
    int error = errno;
    pthread_mutex_unlock(&world->lock);
    errno = error;
}
