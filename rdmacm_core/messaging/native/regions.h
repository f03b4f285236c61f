/* Registered memory of the user's, and its keys on each device that a rail may use.
 *
 * Any number of Messengers read a region with no lock. So keys are only ever added, by one thread
 * at a time, and the newest for a device counts.
 */
#ifndef RDMACM_MESSAGING_REGIONS_H
#define RDMACM_MESSAGING_REGIONS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* With the values of libibverbs. */
enum access { ACCESS_LOCAL_WRITE = 1, ACCESS_REMOTE_WRITE = 2, ACCESS_REMOTE_READ = 4 };

/* Bytes as a peer's request names them. */
struct target {
    uint64_t address;
    uint32_t rkey, length;
};

struct key {
    struct key *next;
    uint64_t address;
    uint32_t device, access, lkey, rkey;
    /* If it has a length, WRITEs may land late, and have landed only once this has been read. */
    struct target witness;
};

struct region {
    atomic_int references;
    uint64_t place, length; /* two regions that share bytes overlap here, whatever their keys */
    bool on_host;           /* then place is a pointer */
    atomic_bool closed;
    struct key *_Atomic keys;
};

/* These two give NULL or false if there is no memory. */
struct region *region_create(uint64_t place, uint64_t length, bool on_host);
bool region_add_key(struct region *region, struct key key);
struct region *region_get(struct region *region);
void region_put(struct region *region);
/* NULL unless the region is open, and registered on that device with all of that access. */
const struct key *region_key(const struct region *region, uint32_t device, uint32_t access);

#endif
