/* The calls that Python makes. cffi reads this file too, so it holds declarations only. */

/* A TCP connection as a trace shows it. Index 0 is this side, and 1 the peer. */
struct iwarp_flow {
    uint8_t address[2][16];
    uint32_t address_size;
    uint32_t sequence[2];
    uint16_t port[2];
};

enum iwarp_ready { READY_NONE, READY_WRITE, READY_READ, READY_SEND };

/* What MPA start-up agreed. */
struct iwarp_terms {
    bool initiator, crc;
    uint32_t ird, ord;
    enum iwarp_ready ready; /* the initiator's first message, in peer-to-peer mode */
};

/* Why a connection ended. The detail is an errno, or a Terminate's layer, type and code. */
enum iwarp_ending {
    ENDED_NOT,
    ENDED_LOCALLY,
    ENDED_BY_PEER,
    ENDED_IN_MESSAGE,
    ENDED_SOCKET_ERROR,
    ENDED_TERMINATE_SENT,
    ENDED_TERMINATE_RECEIVED,
};

bool iwarp_init(const void *api);
void *iwarp_create(void);
void iwarp_put(void *engine);
/* Returns 0 or an errno. The socket stays the caller's, to close once the QP is in error. */
int iwarp_start(void *qp, int fd, const struct iwarp_terms *terms, const struct iwarp_flow *flow);
/* Send a zero-length WRITE, unless the peer has been heard. Returns whether it is still unheard. */
bool iwarp_nudge(void *qp);
/* Let a responder send, although no FPDU has come. */
void iwarp_speak_first(void *qp);
/* The enum iwarp_ending in the high half, and its detail in the low. */
uint64_t iwarp_ending(void *qp);

void iwarp_trace_segment(struct iwarp_flow *flow, int side, uint8_t tcp_flags, const char *data,
                         size_t size);

/* Method 0 is portable, and each higher one up to crc32c_methods() - 1 is faster on this CPU. */
int crc32c_methods(void);
uint32_t crc32c_by(int method, const char *data, size_t size);
