/* A libcuda with one GPU. Its memory is a file, at addresses that the CPU cannot touch. */
#define _GNU_SOURCE
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, DEVICE_ORDINAL = 9, DMA_BUF_FD = 1, PAGE = 4096 };
enum { ORDINAL = 3, MOST_ALLOCATIONS = 64 };

static struct allocation {
    uint64_t start, size;
    int fd;
} allocations[MOST_ALLOCATIONS];
static int count;
static _Thread_local int depth;

int gpu_retained_contexts, gpu_export_error;

/* Takes a file of that size. */
uint64_t gpu_allocate(int fd, size_t size)
{
    void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    allocations[count++ % MOST_ALLOCATIONS] = (struct allocation){(uintptr_t)start, size, fd};
    return (uintptr_t)start;
}

static struct allocation *allocation_of(uint64_t pointer)
{
    for (struct allocation *each = allocations; each < allocations + MOST_ALLOCATIONS; each++)
        if (pointer - each->start < each->size)
            return each;
    return NULL;
}

int cuPointerGetAttribute(int *value, int attribute, uint64_t pointer)
{
    *value = ORDINAL;
    return attribute == DEVICE_ORDINAL && allocation_of(pointer) ? 0 : INVALID_VALUE;
}

int cuPointerSetAttribute(const void *, int, uint64_t)
{
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return 0;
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

/* A file cannot begin in the middle of another, so only an allocation's first page can. */
int cuMemGetHandleForAddressRange(int *fd, uint64_t pointer, size_t size, int type, uint64_t flags)
{
    struct allocation *allocation = allocation_of(pointer);
    if (gpu_export_error || !depth)
        return depth ? gpu_export_error : INVALID_CONTEXT;
    if (!allocation || pointer != allocation->start || size % PAGE || size > allocation->size ||
        type != DMA_BUF_FD || flags)
        return INVALID_VALUE;
    *fd = dup(allocation->fd);
    return 0;
}

int cuGetErrorName(int, const char **name)
{
    *name = "CUDA_ERROR_OF_THE_STAND_IN";
    return 0;
}
