/* What tests see of the stand-in, beside the two libraries' own functions. cffi reads this too. */

/* Sums over the test's process and those that it forks. */
struct standin_counters {
    int64_t registrations, deregistrations, registered_bytes;
    int64_t pinned_bytes, peak_pinned_bytes; /* Whole pages of regions and queues. */
    int64_t queue_pairs;                     /* How many were created. */
    int64_t posts;                           /* Calls of ibv_post_send, each one a doorbell. */
    int64_t sends, writes, reads, receives;  /* Work requests. */
    int64_t receiver_not_ready;              /* SENDs that found no receive. */
    /* Each byte counts where the adapter fetches it and where it places it: as direct if that is
     * inside a watched buffer, and otherwise as staged, since the CPU must copy it on. */
    int64_t direct_bytes, staged_bytes;
    int64_t device_flushes; /* Calls of cuFlushGPUDirectRDMAWrites. */
    int64_t cost_ns;        /* What all that would take, by the published figures. */
    int64_t violations;     /* Calls that would hang or crash a real library. */
};

struct standin_settings {
    int64_t memlock_limit; /* The bytes that each process may pin; 0 for no limit. */
    bool charges;          /* Registering and creating a QP take their published time. */
    bool paused;           /* The adapters take requests and carry out none. */
    bool keeps_up;         /* They carry out what they can before ibv_post_send returns. */
    bool records;          /* Arguments go to the journal. */
    bool delays_writes;    /* Relaxed and device memory gets them late and out of order: bus.c. */
    bool peer_answers, neighbours_answer;
    bool firmware_lacks_ece;
    bool old_system;     /* Linux 5.0 with rdma-core 28: no relaxed ordering or ACK_TIMEOUT. */
    bool one_interrupt;  /* The other completion vectors are counted, and cannot be had. */
    int slow_neighbours; /* So many steps to RTR time out. */
    bool copies_on_fork; /* Otherwise RDMAV_FORK_SAFE takes registered pages from a child. */
    uint8_t default_tos; /* The port's `default_roce_tos`. */
};

struct standin_record {
    struct standin_record *next;
    char name[32];
    size_t size;
    char data[];
};

struct standin_counters *standin_counters(void);
struct standin_settings *standin_settings(void);
struct standin_record *standin_journal(void);

/* Forgets the devices, scripts, journal and counts. */
void standin_reset(void);
void standin_add_device(const char *name, const char *profile);
/* `host` has 16 bytes: an IPv6 address, an IPv4 address mapped to one, or a GID. */
void standin_add_address(const char *host, const char *device, int port);
/* Makes the function fail with an errno, or wait until it is scripted again. */
void standin_script(const char *function, int error, bool held);
int standin_waiting_in(const char *function);
void standin_watch(uintptr_t start, size_t length);
/* An iWARP READ tells the peer the key of its destination. This says how many bytes of a range
 * peers could write to now with all the keys that they have been told, once for each key. */
size_t standin_open_to_read_sources(uintptr_t start, size_t length);
/* Lands the writes that wait for this process's device memory. */
void standin_flush_device_memory(void);
/* Makes the adapters look at the settings again. */
void standin_kick(void);

/* An event for each id on the device. */
void standin_raise_cm_event(const char *device, int type);
/* An asynchronous event of a port or of the whole device. */
void standin_raise_port_event(const char *device, int type);
/* The adapter fails a QP by itself, as it does after a fault of the link. */
void standin_break_qp(uint32_t qp_num);
/* Writes the kinds of this process's objects, one on each line. */
void standin_list_objects(char *text, size_t size);
int standin_command_fd(const char *device);
