/* Walks a message that lies in several buffers. Every range given lies within them. */
#include "buffers.h"

#include <string.h>

static const struct part *seek(struct buffers *buffers, size_t offset)
{
    while (offset < buffers->current_offset)
        buffers->current_offset -= buffers->parts[--buffers->current].length;
    while (offset - buffers->current_offset >= buffers->parts[buffers->current].length)
        buffers->current_offset += buffers->parts[buffers->current++].length;
    return &buffers->parts[buffers->current];
}

struct part buffers_piece(struct buffers *buffers, size_t offset, size_t limit)
{
    struct part piece = *seek(buffers, offset);
    size_t skipped = offset - buffers->current_offset;

    piece.bytes += skipped;
    piece.length = smaller(piece.length - skipped, limit);
    return piece;
}

size_t buffers_run(struct buffers *buffers, size_t offset, size_t limit, struct run_limits limits)
{
    size_t run = 0, longest = smaller(limit, limits.longest);

    while (run < longest) {
        const struct part *part = seek(buffers, offset + run);

        if (part->length >= limits.small || part->region)
            break;
        run += buffers_piece(buffers, offset + run, longest - run).length;
    }
    return run ? run : buffers_piece(buffers, offset, limit).length;
}

bool buffers_registered(const struct buffers *buffers)
{
    for (size_t i = 0; i < buffers->count; i++)
        if (buffers->parts[i].length && !buffers->parts[i].region)
            return false;
    return true;
}

void buffers_gather(struct buffers *from, size_t offset, void *to, size_t length)
{
    for (size_t done = 0; done < length;) {
        struct part piece = buffers_piece(from, offset + done, length - done);

        memcpy((char *)to + done, piece.bytes, piece.length);
        done += piece.length;
    }
}

void buffers_scatter(struct buffers *to, size_t offset, const void *from, size_t length)
{
    for (size_t done = 0; done < length;) {
        struct part piece = buffers_piece(to, offset + done, length - done);

        memcpy(piece.bytes, (const char *)from + done, piece.length);
        done += piece.length;
    }
}

void buffers_copy(struct buffers *to, struct buffers *from, size_t offset, size_t length)
{
    for (size_t end = offset + length; offset < end;) {
        struct part piece = buffers_piece(from, offset, end - offset);

        buffers_scatter(to, offset, piece.bytes, piece.length);
        offset += piece.length;
    }
}
