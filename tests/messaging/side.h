/* One Messenger on a scripted port, with a host that does as it is asked only when told to. */
#ifndef SIDE_H
#define SIDE_H

#include "fabric.h"

struct side {
    struct host host;
    struct port port;
    struct layout layout;
    struct messenger *m;
    struct memory pools[2];
    uint64_t pools_wanted[2]; /* the least size, plus one */
    void (*on_news)(struct side *side, struct operation *operation);
};

/* The layout's memory is filled in here. */
void side_init(struct side *side, struct side *peer, struct habits habits, struct layout layout);
void side_meet(struct side *side, const struct layout *peer, bool writes, bool reads);
/* Provide the pools that were asked for, or with deny refuse the staging. False if none were. */
bool side_provide(struct side *side, size_t size, bool deny);
void side_rest(struct side *side);
void side_free(struct side *side);

#endif
