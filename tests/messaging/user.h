/* What the files of the simulation share. simulation.c says what it does. */
#ifndef USER_H
#define USER_H

#include "side.h"

enum { MOST_CALLS = 24, MOST_PARTS = 4, MOST_MESSAGES = 1024, LARGEST = 150000 };
enum { PAIRS = 2, MOST_SPANS = 30, MOST_LOGGED = 256 };

enum fate { FATE_OPEN, FATE_SENT, FATE_UNSENT, FATE_IN_DOUBT };

struct record {
    size_t size;
    uint64_t hash;
    enum fate fate;
};

struct export
{
    struct block block;
    uint64_t id; /* 0 once it has ended */
};

/* A transfer, as the model needs to know it. Its rows have four columns. */
struct movement {
    bool reads;
    int64_t rows[MOST_SPANS][4];
    size_t row_count;
    enum outcome outcome;
};

struct call {
    struct operation *operation;
    struct block blocks[MOST_PARTS];
    struct export exports[PAIRS];
    struct record *record, notice;
    struct movement own, *movement;
    bool cancelled, held, revoked;
};

/* Memory at both ends that one user's transfers share, each through two overlapping regions. */
struct arena {
    char *local, *remote, *model; /* the model starts with a copy of both */
    struct block regions[PAIRS];
    struct export exports[PAIRS];
    struct movement log[MOST_LOGGED];
    size_t logged;
};

struct user {
    struct side side;
    struct user *peer;
    uint64_t name, last_notice;
    struct call calls[MOST_CALLS];
    struct record sent[MOST_MESSAGES], received[MOST_MESSAGES];
    size_t sent_count, taken;
    struct arena arena;
    bool closing, confirmed_close;
};

/* What one seed has drawn. */
struct world {
    uint64_t state;
    bool raw, reads, writes, acknowledged, rejoins, may_end;
    struct user *users;
};

enum total {
    MESSAGES,
    LARGE,
    CANCELLED_SENDS,
    WITHDRAWN,
    TRANSFERS,
    CANCELLED_TRANSFERS,
    STALE_TRANSFERS,
    MODELLED_TRANSFERS,
    CLOSES,
    CUTS,
    SILENCES,
    JOINS,
    SHARED_WORK,
    TOTAL_COUNT
};

extern _Atomic long totals[TOTAL_COUNT];
extern _Thread_local struct world world;
/* One table serves every Messenger of every thread, as a domain's does. */
extern struct exports *domain;

#define PICK(...) ((size_t[]){__VA_ARGS__})[draw(sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t))]

/* simulation.c */
uint64_t draw(uint64_t below);
void fill(char *bytes, size_t size);
void block_allocate(struct block *block, struct side *side, size_t size);
struct call *new_call(struct user *user, enum operation_kind kind);

/* messages.c */
struct record record_of(struct buffers *buffers, size_t size);
struct record *note_send(struct user *user, struct record record);
void start_send(struct user *user);
void send_copy(struct user *user);
void start_receive(struct user *user, bool elastic);
void note_received(struct user *user, struct operation *receive);
void check_arrivals(const struct user *sender);

/* transfers.c */
void arena_open(struct user *user);
void arena_check(struct user *user);
void arena_close(struct user *user);
void start_transfer(struct user *user, bool in_arena);
void revoke_under_transfer(struct user *user);
void conclude_transfer(struct user *user, struct call *call);

/* cables.c */
void cables_open(void);
/* One step of a wire, or of a host that tends its rails. */
void cables_step(struct user *user);
void cables_upset(struct user *user);
/* Let all that can move do so, and mend what is broken. Returns whether anything did. */
bool cables_settle(void);
/* Let what the user has written land, or else close the peer's end. */
void cables_drain(struct user *user);
void cables_close(void);

#endif
