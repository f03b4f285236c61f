/* See spans.h. */
#include "spans.h"

#include "buffers.h"

static bool lies_within(const int64_t *numbers, const struct pair *pair)
{
    uint64_t length = numbers[2];

    return (numbers[0] | numbers[1] | numbers[2]) >= 0 && numbers[0] + length <= pair->length &&
           numbers[1] + length <= pair->remote_length;
}

size_t spans_check(struct spans *spans)
{
    struct pair shortest = {.length = UINT64_MAX, .remote_length = UINT64_MAX};
    uint64_t whole = 0, in_rows = 0;

    for (size_t i = 0; i < spans->pair_count; i++) {
        shortest.length = smaller(shortest.length, spans->pairs[i].length);
        shortest.remote_length = smaller(shortest.remote_length, spans->pairs[i].remote_length);
        whole += spans->pairs[i].length;
    }
    for (size_t i = 0; i < spans->row_count; i++) {
        const int64_t *row = spans->rows + i * spans->columns;

        if (spans->columns == 3 ? !lies_within(row, &shortest)
                                : (uint64_t)row[0] >= spans->pair_count ||
                                      !lies_within(row + 1, &spans->pairs[row[0]]))
            return i;
        in_rows += row[spans->columns - 1];
    }
    spans->bytes =
        !spans->columns ? whole : in_rows * (spans->columns == 3 ? spans->pair_count : 1);
    spans->bytes_left = spans->bytes;
    return spans->row_count;
}

static struct span span_at(const struct spans *spans, size_t index)
{
    if (!spans->columns)
        return (struct span){&spans->pairs[index], 0, 0, spans->pairs[index].length};
    if (spans->columns == 4) {
        const int64_t *row = spans->rows + 4 * index;

        return (struct span){&spans->pairs[row[0]], row[1], row[2], row[3]};
    }
    const int64_t *row = spans->rows + 3 * (index % spans->row_count);
    return (struct span){&spans->pairs[index / spans->row_count], row[0], row[1], row[2]};
}

struct span spans_peek(struct spans *spans)
{
    struct span span;

    while (!(span = span_at(spans, spans->next)).length)
        spans->next++;
    span.offset += spans->next_offset;
    span.remote_offset += spans->next_offset;
    span.length -= spans->next_offset;
    return span;
}

void spans_take(struct spans *spans, struct span peeked, uint64_t length)
{
    spans->bytes_left -= length;
    spans->next += length == peeked.length;
    spans->next_offset = length == peeked.length ? 0 : spans->next_offset + length;
}
