/* See regions.h. */
#include "regions.h"

#include <stdlib.h>

struct region *region_create(uint64_t place, uint64_t length, bool on_host)
{
    struct region *region = malloc(sizeof *region);

    if (region)
        *region =
            (struct region){.references = 1, .place = place, .length = length, .on_host = on_host};
    return region;
}

bool region_add_key(struct region *region, struct key key)
{
    struct key *added = malloc(sizeof *added);

    if (added) {
        *added = key;
        added->next = region->keys;
        region->keys = added;
    }
    return added != NULL;
}

struct region *region_get(struct region *region)
{
    region->references++;
    return region;
}

void region_put(struct region *region)
{
    if (!region || --region->references)
        return;
    for (struct key *key = region->keys, *next; key; key = next) {
        next = key->next;
        free(key);
    }
    free(region);
}

const struct key *region_key(const struct region *region, uint32_t device, uint32_t access)
{
    const struct key *key = region && !region->closed ? region->keys : NULL;

    while (key && (key->device != device || (key->access & access) != access))
        key = key->next;
    return key;
}
