/* The calls that Python makes. cffi reads this file too, so it holds declarations only. */

/* Why a side ended the connection. The peer is told, so the numbers are part of the protocol. */
enum shm_fault {
    FAULT_NONE,
    FAULT_LOCAL,
    FAULT_KEY, /* these three are in the order of enum soft_fault */
    FAULT_BOUNDS,
    FAULT_ACCESS,
    FAULT_NO_RECEIVE,
    FAULT_TOO_LONG,
    FAULT_TOO_MANY_READS,
    FAULT_CORRUPT,
};

struct shm_ending {
    bool by_peer;
    uint32_t fault; /* an enum shm_fault, or from the peer any number */
};

/* What on_event is told. */
enum shm_event { EVENT_ENDED, EVENT_PAGES_IN_USE };

bool shm_init(const void *api);
void *shm_create(void);
void shm_put(void *engine);
/* Make this side's ring. Returns a descriptor for the peer, which the caller closes, or -errno. */
int shm_open_ring(void *qp);
/* Returns 0 or an errno. Both descriptors stay the caller's, who closes the socket only once the QP
 * is in error. ird and ord bound the READs that the peer and we may have outstanding. */
int shm_start(void *qp, int socket, int peers_ring, uint32_t ird, uint32_t ord);
/* After EVENT_PAGES_IN_USE, call this now and then until it returns true. It gives the ring's pages
 * back if nothing has been sent since the call before. */
bool shm_trim(void *qp);
struct shm_ending shm_ending(void *qp);
