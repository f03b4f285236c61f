/* One Messenger on scripted ports, with a host that does as it is asked only when told to. */
#ifndef SIDE_H
#define SIDE_H

#include "fabric.h"

enum { DEVICES = 2 };

struct side {
    struct host host;
    struct messenger *m;
    struct adapter adapters[DEVICES];
    struct layout layouts[DEVICES]; /* with no memory */
    struct memory witnesses[DEVICES];
    LIST_HEAD(, end) ends;
    void (*on_news)(struct side *side, struct operation *operation);
};

/* A side's end of one rail. */
struct end {
    LIST_ENTRY(end) link;
    struct side *side;
    struct rail *rail; /* NULL once it is shut */
    struct port port;
    struct layout layout;
    struct memory pools[2];
    uint64_t pools_wanted[2]; /* the least size, plus one */
    bool may_deny;
};

/* Memory of the user's. */
struct block {
    struct side *side;
    char *bytes;
    size_t length;
    struct region *region;
    uint32_t keys[DEVICES];
};

extern _Thread_local uint64_t virtual_time;

void side_init(struct side *side, bool raw, uint64_t max_message_size);
void side_add_device(struct side *side, int device, struct habits habits, struct layout layout);
void side_rest(struct side *side);
void side_free(struct side *side);

void end_open(struct end *end, struct side *side, int device, struct end *peer);
/* Provide the pools that were asked for, or with deny refuse the staging. False if none were. */
bool end_provide(struct end *end, size_t size, bool deny);
/* Lose the rail, close its queue pair and let go of its memory. */
void end_shut(struct end *end);

/* On the devices whose bits are set. Where a device is relaxed, so is what the peer may write. */
void block_register(struct block *block, uint32_t access, unsigned devices);
void block_deregister(struct block *block, bool excused);

#endif
