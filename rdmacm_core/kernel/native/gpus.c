/* Makes what an adapter has written to a GPU visible before a completion says that it is there.
 *
 * A completion goes to host memory, which is another PCIe target, so it can overtake the data. On
 * Ampere and earlier, NCCL follows it with a READ over a queue pair that is connected to itself.
 * iWARP has no such thing, so we use the call that NVIDIA's driver has for the purpose.
 */
#include "kernel.h"

#include <errno.h>

enum { CURRENT_CONTEXT = 0, TO_OWNER = 100 }; /* From cuda.h. */

static struct kernel_gpu *find(struct kernel_gpus *gpus, const void *context)
{
    struct kernel_gpu *gpu = gpus->each;
    while (gpu < gpus->each + gpus->count && gpu->context != context)
        gpu++;
    return gpu;
}

int kernel_gpus_add(struct kernel_gpus *gpus, const struct kernel_gpu *added)
{
    int result = guard_enter(&gpus->guard);
    if (result)
        return result;
    struct kernel_gpu *gpu = find(gpus, added->context);
    if (gpu == gpus->each + KERNEL_MAX_GPUS) {
        result = -ENOSPC;
    } else if (gpu == gpus->each + gpus->count) {
        *gpu = *added;
        gpu->regions = 1;
        __atomic_add_fetch(&gpus->count, 1, __ATOMIC_RELEASE);
    } else {
        gpu->regions++;
    }
    guard_leave(&gpus->guard);
    return result;
}

static void flush(const struct kernel_gpu *gpu)
{
    void *popped;

    if (!gpu->push(gpu->context)) {
        gpu->flush(CURRENT_CONTEXT, TO_OWNER);
        gpu->pop(&popped);
    }
}

void kernel_gpus_remove(struct kernel_gpus *gpus, void *context)
{
    if (guard_enter(&gpus->guard))
        return;
    struct kernel_gpu *gpu = find(gpus, context);
    if (!--gpu->regions) {
        flush(gpu); /* For the completions that are yet to be polled. */
        *gpu = gpus->each[gpus->count - 1];
        __atomic_sub_fetch(&gpus->count, 1, __ATOMIC_RELEASE);
    }
    guard_leave(&gpus->guard);
}

void gpus_flush(struct kernel_gpus *gpus)
{
    if (!__atomic_load_n(&gpus->count, __ATOMIC_ACQUIRE) || guard_enter(&gpus->guard))
        return;
    for (unsigned index = 0; index < gpus->count; index++)
        flush(&gpus->each[index]);
    guard_leave(&gpus->guard);
}
