/* A message's bytes as they lie in a caller's buffers, reached by their offset in the message. */
#ifndef RDMACM_MESSAGING_BUFFERS_H
#define RDMACM_MESSAGING_BUFFERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A range of memory. If it is registered, the adapter knows it by this address and these keys. */
struct memory {
    char *bytes;
    size_t length;
    uint64_t address;
    uint32_t lkey, rkey;
    bool registered;
};

struct buffers {
    struct memory *parts;
    size_t count, size;
    size_t current, current_offset; /* where the last look-up ended, since the next is near it */
};

static inline uint64_t smaller(uint64_t one, uint64_t other)
{
    return one < other ? one : other;
}

/* From offset to the end of the part that holds it, or limit bytes if that is less. */
struct memory buffers_piece(struct buffers *buffers, size_t offset, size_t limit);
/* How many bytes from offset on, up to limit, lie in unregistered parts shorter than small. */
size_t buffers_run(struct buffers *buffers, size_t offset, size_t limit, size_t small);
bool buffers_registered(const struct buffers *buffers);
void buffers_gather(struct buffers *from, size_t offset, void *to, size_t length);
void buffers_scatter(struct buffers *to, size_t offset, const void *from, size_t length);
void buffers_copy(struct buffers *to, struct buffers *from, size_t length);

#endif
