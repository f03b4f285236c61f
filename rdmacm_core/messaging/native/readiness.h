/* The descriptor behind Connection.fileno, and the finished transfers that it tells of.
 * It is a level: readable exactly while there is a reason. The driver's lock guards it. */
#ifndef RDMACM_MESSAGING_READINESS_H
#define RDMACM_MESSAGING_READINESS_H

#include "messenger.h"

struct readiness {
    int descriptor; /* -1 until it is asked for */
    bool readable;
    bool send_refused; /* so room for a send is a reason too */
    struct operations finished;
};

void readiness_init(struct readiness *readiness);
/* Returns the descriptor, or a negative errno. */
int readiness_open(struct readiness *readiness);
void readiness_close(struct readiness *readiness);
/* Call this before letting go of the lock. */
void readiness_update(struct readiness *readiness, const struct messenger *m);
/* A listed transfer joins the finished ones when it is done. */
void readiness_list(struct readiness *readiness, struct operation *transfer);
void readiness_unlist(struct readiness *readiness, struct operation *transfer);
void readiness_note_news(struct readiness *readiness, struct operation *operation);

#endif
