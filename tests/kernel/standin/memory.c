/* Domains, regions and windows, and the adapter's way into a process's memory. */
#include "standin.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#undef ibv_reg_mr

enum { REMOTE_CHANGES = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
/* Linux's ib_access_writable. */
enum { PINS_FOR_WRITING = REMOTE_CHANGES | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND };

int pin(int64_t bytes)
{
    struct process *process = &world->processes[this_process];
    struct standin_counters *counters = &world->counters;
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    if (world->settings.memlock_limit && process->pinned + bytes > world->settings.memlock_limit)
        return errno = ENOMEM;
    process->pinned += bytes;
    counters->pinned_bytes += bytes;
    counters->peak_pinned_bytes = MAX(counters->peak_pinned_bytes, counters->pinned_bytes);
    return 0;
}

void unpin(int64_t bytes)
{
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    world->processes[this_process].pinned -= bytes;
    world->counters.pinned_bytes -= bytes;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    ENTER(NULL);
    struct ibv_pd *pd = new_object(PD, sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    ENTER(errno);
    return destroy_object(pd);
}

/* UCX's model. No figure is published for deregistering, which is charged half. */
static int64_t registration_cost(size_t length)
{
    return 16000 + length * 6 / 100;
}

static size_t from_page_start(const struct region *region)
{
    return (uintptr_t)region->host % PAGE + region->ibv.length;
}

static void advise(const struct region *region, int advice)
{
    madvise(region->host - (uintptr_t)region->host % PAGE, from_page_start(region), advice);
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    if (world->settings.copies_on_fork)
        return IBV_FORK_UNNEEDED;
    return getenv("RDMAV_FORK_SAFE") ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

static struct region *add_region(struct ibv_pd *pd, char *host, size_t length, uint64_t iova,
                                 unsigned access)
{
    if (!length || (access & REMOTE_CHANGES && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return errno = EINVAL, NULL;
    struct region *region = new_object(MR, sizeof *region);
    uint32_t key = header_of(region)->number << 8;
    *region = (struct region){.ibv = {pd->context, pd, (void *)iova, length, 0, key, key},
                              .iova = iova,
                              .host = host,
                              .access = access};
    header_of(pd)->users++;
    world->counters.registrations++;
    world->counters.registered_bytes += length;
    record("ibv_reg_mr", (uint64_t[]){key, iova, length, access}, 32);
    return region;
}

/* From 6.5 on, Linux refuses that for a shared mapping of a file whose pages get written back.
 * Here every file counts as one, on whatever file system, but for devices and shared memory. */
static bool may_pin_for_writing(uintptr_t start, size_t length)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PAGE + 128], rights[5];
    uintptr_t from = 0, to;
    bool may = true;
    while (may && from < start + length && fgets(line, sizeof line, maps)) {
        const char *path = strchr(line, '/');
        sscanf(line, "%lx-%lx %4s", &from, &to, rights);
        bool is_file = path && strncmp(path, "/dev/", 5) && strncmp(path, "/memfd:", 7);
        if (from < start + length && start < to)
            may = rights[1] == 'w' && !(rights[3] == 's' && is_file);
    }
    fclose(maps);
    return may;
}

/* Device memory is a file, and is not counted as pinned. */
static struct ibv_mr *add_device_region(struct ibv_pd *pd, int fd, uint64_t offset, size_t length,
                                        uint64_t iova, unsigned access)
{
    size_t skip = offset % PAGE;
    char *pages = mmap(NULL, skip + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset - skip);
    if (pages == MAP_FAILED)
        return NULL;
    struct region *region = add_region(pd, pages + skip, length, iova, access);
    if (region)
        region->on_device = true;
    else
        munmap(pages, skip + length);
    return (struct ibv_mr *)region;
}

/* As nvidia-peermem: the file behind an address of gpu.c, or -1. */
static int ask_for_peer_memory(uintptr_t address, size_t length, uint64_t *offset)
{
    void *gpu = dlopen("libstandin-gpu.so", RTLD_NOW | RTLD_NOLOAD);
    int (*ask)(uint64_t, size_t, uint64_t *) = gpu ? dlsym(gpu, "gpu_peer_memory") : NULL;
    return ask ? ask(address, length, offset) : -1;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    char byte, *host = address;
    bool refused = access & PINS_FOR_WRITING && !may_pin_for_writing((uintptr_t)host, length);
    charge(registration_cost(length));
    ENTER(NULL);
    if (access & IBV_ACCESS_OPTIONAL_RANGE && world->settings.old_system)
        return errno = EINVAL, NULL;
    if (length && (refused || !copy_from(this_process, host, &byte, 1) ||
                   !copy_from(this_process, host + length - 1, &byte, 1))) {
        uint64_t offset;
        int fd = ask_for_peer_memory((uintptr_t)host, length, &offset);
        if (fd < 0)
            return errno = EFAULT, NULL;
        return add_device_region(pd, fd, offset, length, (uintptr_t)host, access);
    }
    size_t pages = (uintptr_t)host % PAGE + length;
    if (pin(pages))
        return NULL;
    struct region *region = add_region(pd, host, length, (uintptr_t)host, access);
    if (!region)
        unpin(pages);
    else if ((region->hidden_from_children = ibv_is_fork_initialized() == IBV_FORK_ENABLED))
        advise(region, MADV_DONTFORK);
    return (struct ibv_mr *)region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    if (iova != (uintptr_t)address)
        return errno = EOPNOTSUPP, NULL;
    if (world->settings.old_system)
        access &= ~IBV_ACCESS_OPTIONAL_RANGE;
    return ibv_reg_mr(pd, address, length, access);
}

/* Any file that can be mapped stands for a dma-buf, which begins at the descriptor's position. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    struct stat file;
    charge(registration_cost(length));
    ENTER(NULL);
    if (!profile_of(pd->context)->dmabuf)
        return errno = EOPNOTSUPP, NULL;
    if (fstat(fd, &file))
        return NULL;
    offset += lseek(fd, 0, SEEK_CUR);
    if (iova % PAGE != offset % PAGE || !S_ISREG(file.st_mode) ||
        offset + length > (uint64_t)file.st_size)
        return errno = EINVAL, NULL;
    return add_device_region(pd, fd, offset, length, iova, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    charge(registration_cost(mr->length) / 2);
    ENTER(errno);
    struct region region = *(struct region *)mr;
    if (header_of(mr)->users) /* A window is bound to it. */
        return EBUSY;
    land_all_writes(mr->pd);
    destroy_object(mr);
    header_of(region.ibv.pd)->users--;
    world->counters.deregistrations++;
    if (region.on_device)
        munmap(region.host - (uintptr_t)region.host % PAGE, from_page_start(&region));
    else
        unpin(from_page_start(&region));
    if (region.hidden_from_children) {
        advise(&region, MADV_DOFORK);
        FOR_EACH (struct region, other, MR)
            if (other->hidden_from_children && header_of(other)->process == this_process)
                advise(other, MADV_DONTFORK);
    }
    return 0;
}

static bool holds(uint64_t start, uint64_t size, uint64_t address, uint64_t length)
{
    return address >= start && length <= size && address - start <= size - length;
}

void disclose_key(uint32_t key)
{
    struct region *region = find_object(MR, key >> 8);
    if (region)
        region->disclosed = true;
}

size_t standin_open_to_read_sources(uintptr_t start, size_t length)
{
    LOCKED;
    size_t open = 0;
    FOR_EACH (struct region, region, MR) {
        uint64_t from = MAX(start, region->iova);
        uint64_t to = MIN(start + length, region->iova + region->ibv.length);
        if (region->disclosed && region->access & IBV_ACCESS_REMOTE_WRITE && from < to &&
            header_of(region)->process == this_process)
            open += to - from;
    }
    return open;
}

static struct spot spot_in(const struct region *region, uint64_t address)
{
    return (struct spot){region->host + (address - region->iova),
                         region->access & IBV_ACCESS_RELAXED_ORDERING, region->on_device};
}

struct spot local_range(struct queue_pair *qp, uint32_t key, uint64_t address, uint64_t length,
                        unsigned access)
{
    struct region *region = find_object(MR, key >> 8);
    if (!region || region->ibv.lkey != key || region->ibv.pd != qp->ibv.pd ||
        (region->access & access) != access ||
        !holds(region->iova, region->ibv.length, address, length))
        return (struct spot){0};
    return spot_in(region, address);
}

static struct window *bound_window(struct queue_pair *qp, uint32_t key)
{
    struct window *window = find_object(MW, key >> 8);
    return window && window->region && window->key == key && window->ibv.pd == qp->ibv.pd ? window
                                                                                          : NULL;
}

struct spot remote_range(struct queue_pair *qp, uint32_t key, uint64_t address, uint64_t length,
                         unsigned access)
{
    struct window *window = bound_window(qp, key);
    if (!window)
        return local_range(qp, key, address, length, access);
    if (window->qp_num != qp->ibv.qp_num || (window->access & access) != access ||
        !holds(window->start, window->length, address, length))
        return (struct spot){0};
    return spot_in(window->region, address);
}

bool copy_from(int process, const char *theirs, void *ours, size_t length)
{
    struct iovec local = {ours, length}, remote = {(void *)theirs, length};
    pid_t pid = world->processes[process].pid;
    return process_vm_readv(pid, &local, 1, &remote, 1, 0) == (ssize_t)length;
}

bool copy_to(int process, char *theirs, const void *ours, size_t length)
{
    struct iovec local = {(void *)ours, length}, remote = {theirs, length};
    pid_t pid = world->processes[process].pid;
    return process_vm_writev(pid, &local, 1, &remote, 1, 0) == (ssize_t)length;
}

struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
    ENTER(NULL);
    if (type != IBV_MW_TYPE_2)
        return errno = EOPNOTSUPP, NULL;
    struct window *window = new_object(MW, sizeof *window);
    window->ibv = (struct ibv_mw){pd->context, pd, header_of(window)->number << 8, 0, type};
    header_of(pd)->users++;
    return &window->ibv;
}

static void unbind(struct window *window)
{
    if (window->region)
        header_of(window->region)->users--;
    window->region = NULL;
}

int dealloc_window(struct ibv_mw *mw)
{
    ENTER(errno);
    unbind((struct window *)mw);
    header_of(mw->pd)->users--;
    return destroy_object(mw);
}

/* `post_send` has replaced the request's two pointers by the objects' keys. */
bool bind_window(struct queue_pair *qp, const struct ibv_send_wr *wr)
{
    const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
    struct window *window = find_object(MW, (uintptr_t)wr->bind_mw.mw >> 8);
    uint32_t lkey = (uintptr_t)info->mr;
    unsigned needed = info->mw_access_flags & REMOTE_CHANGES ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (!window || window->region || window->ibv.pd != qp->ibv.pd ||
        wr->bind_mw.rkey >> 8 != header_of(window)->number ||
        !local_range(qp, lkey, info->addr, info->length, IBV_ACCESS_MW_BIND | needed).host)
        return false;
    *window = (struct window){window->ibv,   find_object(MR, lkey >> 8), info->addr,
                              info->length,  info->mw_access_flags,      wr->bind_mw.rkey,
                              qp->ibv.qp_num};
    header_of(window->region)->users++;
    return true;
}

bool invalidate_window(struct queue_pair *qp, uint32_t key)
{
    struct window *window = bound_window(qp, key);
    if (window)
        unbind(window);
    return window;
}
