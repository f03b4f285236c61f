/* A libcuda with one GPU. Its memory is files, at addresses that the CPU cannot touch.
 *
 * By default it is an Ampere under NVIDIA's open modules: it exports dma-bufs, nvidia-peermem is
 * not loaded, and an adapter's writes must be flushed. The `gpu_` names are for tests.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* From cuda.h. */
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201 };
enum { SYNC_MEMOPS = 6, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
enum { FLUSH_WRITES_OPTIONS = 117, WRITES_ORDERING = 118, FLUSH_FROM_HOST = 1, TO_OWNER = 100 };
enum { DMA_BUF_FD = 1 };

enum { PAGE = 4096, ALIGNMENT = 512, ORDINAL = 3, MOST_ALLOCATIONS = 64 };

static struct allocation {
    uint64_t start, size;
    int fd;
    bool copies_at_once;
} allocations[MOST_ALLOCATIONS];
static int count;
static _Thread_local int depth;

int gpu_retained_contexts, gpu_own_allocations, gpu_exported_bytes;
int gpu_export_error, gpu_has_peermem, gpu_is_managed, gpu_writes_ordering, gpu_pci_bus;

/* Takes a file of that size. */
uint64_t gpu_allocate(int fd, size_t size)
{
    void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    allocations[count++ % MOST_ALLOCATIONS] =
        (struct allocation){(uintptr_t)start, size, fd, false};
    return (uintptr_t)start;
}

static struct allocation *allocation_of(uint64_t pointer)
{
    for (struct allocation *each = allocations; each < allocations + MOST_ALLOCATIONS; each++)
        if (pointer - each->start < each->size)
            return each;
    return NULL;
}

/* As cuMemcpyHtoD, which may return long before the bytes are there, unless SYNC_MEMOPS is set. */
void gpu_copy(uint64_t pointer, const char *data, size_t length)
{
    struct allocation *allocation = allocation_of(pointer);
    if (allocation->copies_at_once)
        pwrite(allocation->fd, data, length, pointer - allocation->start);
}

int gpu_peer_memory(uint64_t pointer, size_t length, uint64_t *offset)
{
    struct allocation *allocation = allocation_of(pointer);
    if (!gpu_has_peermem || !allocation || allocation != allocation_of(pointer + length - 1))
        return -1;
    *offset = pointer - allocation->start;
    return allocation->fd;
}

/* Small allocations share pages, and hold what was there before. */
int cuMemAlloc_v2(uint64_t *pointer, size_t size)
{
    if (!depth)
        return INVALID_CONTEXT;
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    for (size_t at = 0; at < ALIGNMENT + size; at += 8)
        write(fd, "leftover", 8);
    *pointer = gpu_allocate(fd, ALIGNMENT + size) + ALIGNMENT;
    gpu_own_allocations++;
    return 0;
}

int cuMemFree_v2(uint64_t pointer)
{
    struct allocation *allocation = allocation_of(pointer);
    if (!depth)
        return INVALID_CONTEXT;
    close(allocation->fd);
    munmap((void *)allocation->start, allocation->size);
    *allocation = (struct allocation){0};
    gpu_own_allocations--;
    return 0;
}

int cuMemsetD8_v2(uint64_t pointer, char byte, size_t length)
{
    while (depth && length--)
        gpu_copy(pointer++, &byte, 1);
    return depth ? 0 : INVALID_CONTEXT;
}

int cuPointerGetAttribute(int *value, int attribute, uint64_t pointer)
{
    *value = attribute == IS_MANAGED ? gpu_is_managed : ORDINAL;
    bool known = attribute == DEVICE_ORDINAL || attribute == IS_MANAGED;
    return known && allocation_of(pointer) ? 0 : INVALID_VALUE;
}

int cuPointerSetAttribute(const int *value, int attribute, uint64_t pointer)
{
    struct allocation *allocation = allocation_of(pointer);
    if (attribute != SYNC_MEMOPS || !allocation)
        return INVALID_VALUE;
    allocation->copies_at_once = *value;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    *value = attribute == WRITES_ORDERING ? gpu_writes_ordering : FLUSH_FROM_HOST;
    bool known = attribute == WRITES_ORDERING || attribute == FLUSH_WRITES_OPTIONS;
    return known && device == ORDINAL ? 0 : INVALID_VALUE;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    if (!depth || target || scope < TO_OWNER)
        return depth ? INVALID_VALUE : INVALID_CONTEXT;
    void *verbs = dlopen("libstandin-verbs.so", RTLD_NOW | RTLD_NOLOAD);
    ((void (*)(void))dlsym(verbs, "standin_flush_device_memory"))();
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return 0;
}

int cuDeviceGetPCIBusId(char *text, int size, int device)
{
    snprintf(text, size, "0000:%02X:00.0", gpu_pci_bus);
    return device == ORDINAL ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    *context = allocations;
    return device == ORDINAL ? (gpu_retained_contexts++, 0) : INVALID_VALUE;
}

int cuDevicePrimaryCtxRelease_v2(int)
{
    gpu_retained_contexts--;
    return 0;
}

int cuCtxPushCurrent_v2(void *context)
{
    return context == allocations ? (depth++, 0) : INVALID_CONTEXT;
}

int cuCtxPopCurrent_v2(void **)
{
    depth--;
    return 0;
}

/* The verbs library takes a dma-buf to begin at its descriptor's position. */
int cuMemGetHandleForAddressRange(int *fd, uint64_t pointer, size_t size, int type, uint64_t flags)
{
    struct allocation *allocation = allocation_of(pointer);
    if (gpu_export_error || !depth)
        return depth ? gpu_export_error : INVALID_CONTEXT;
    if (!allocation || pointer % PAGE || size % PAGE ||
        allocation != allocation_of(pointer + size - 1) || type != DMA_BUF_FD || flags)
        return INVALID_VALUE;
    char path[32];
    sprintf(path, "/proc/self/fd/%d", allocation->fd);
    if ((*fd = open(path, O_RDWR)) < 0)
        return INVALID_VALUE;
    lseek(*fd, pointer - allocation->start, SEEK_SET);
    gpu_exported_bytes = size;
    return 0;
}

int cuGetErrorName(int, const char **name)
{
    *name = "CUDA_ERROR_OF_THE_STAND_IN";
    return 0;
}
