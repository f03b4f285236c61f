/* What a connection or a domain has exported, by the ids in its tokens, and who has asked for each.
 *
 * All the Messengers of a domain answer their peers from one table, so it has a lock of its own,
 * which is taken last.
 */
#ifndef RDMACM_MESSAGING_EXPORTS_H
#define RDMACM_MESSAGING_EXPORTS_H

#include <sys/queue.h>

#include "regions.h"

/* A token's address holds the top 16 bits of its export's id and an offset; its rkey, the rest. */
#define TOKEN_OFFSET_BITS 48

struct exports;

/* What a peer is told of an export, for one rail. */
struct answer {
    bool live, reachable;
    uint32_t access;
    uint64_t place, length, address;
    uint32_t rkey;
    struct target witness;
};

/* One Messenger's use of a table. The table's lock guards it. */
struct asker {
    struct exports *exports; /* or NULL */
    uint64_t name;
    LIST_HEAD(, question) questions;
};

/* These two give NULL or false if there is no memory. An id is added only once. */
struct exports *exports_create(void);
bool exports_add(struct exports *exports, uint64_t id, struct region *region, uint32_t access);
void exports_put(struct exports *exports);
/* Answer for it no more. Each call gives the name of one more who has asked, and at last 0. */
uint64_t exports_withdraw(struct exports *exports, uint64_t id);

void asker_join(struct asker *asker, struct exports *exports, uint64_t name);
void asker_leave(struct asker *asker);
struct answer asker_look_up(struct asker *asker, uint64_t id, uint32_t device);

/* For tsearch, over structs that begin with an id. */
int compare_ids(const void *one, const void *other);

#endif
