/* What Python calls. cffi reads this file as it is. Functions that take an adapter or a QP lock
 * the engine themselves. A QP is the core's `struct soft_qp`. */
#ifndef RDMACM_IB_EXPORTS_H
#define RDMACM_IB_EXPORTS_H

#include "values.h"

struct ib_adapter;
struct ib_engine_api;
struct ib_link;

enum ib_qp_type { IB_RC = 2, IB_UC, IB_UD }; /* as ibv_qp_type */
enum ib_event { IB_EVENT_COMM_EST, IB_EVENT_PATH_MIG };

struct ib_mad {
    uint8_t data[IB_MAD_SIZE];
    struct ib_path sender;
    uint16_t pkey, pkey_index;
    bool returned;
};

/* As ibv_qp_attr. The paths are each a packed ib_path. */
struct ib_qp_attr {
    uint32_t mask, state, access, pkey_index, port, qkey;
    uint32_t path_mtu, dest_qp, rq_psn, sq_psn, max_rd_atomic;
    uint32_t max_dest_rd_atomic, min_rnr_timer, timeout, retry_count;
    uint32_t rnr_retry, alt_pkey_index, alt_port, alt_timeout;
    uint32_t migration;
    char path[28], alt_path[28];
};

struct ib_qp_status {
    struct ib_path path;
    uint32_t migration;
    uint64_t retransmits;
    const char *failure;
};

const struct ib_engine_api *ib_engine_api(void);

struct ib_adapter *ib_adapter_new(const void *core, int port_count);
/* Takes the link even if it fails, which stop then undoes. The bell is an eventfd for MADs. */
int ib_adapter_start(struct ib_adapter *adapter, struct ib_link *link, int bell);
void ib_adapter_stop(struct ib_adapter *adapter);
void ib_adapter_put(struct ib_adapter *adapter);
void ib_port_set(struct ib_adapter *adapter, int number, const char *gid, uint16_t lid,
                 uint32_t mtu, const uint16_t *pkeys, int pkey_count);
void ib_port_activate(struct ib_adapter *adapter, int number, bool active);
void ib_counters_read(struct ib_adapter *adapter, uint64_t *values);
void ib_impair(struct ib_adapter *adapter, double loss, double duplication, double reordering,
               uint64_t seed);

void ib_mad_send(struct ib_adapter *adapter, const char *path, uint16_t pkey_index,
                 const char *data);
/* Drive the engine once, and say whether MADs wait. */
bool ib_mad_poll(struct ib_adapter *adapter, bool about_to_sleep);
/* Take the oldest MAD. Returns how many there were. */
uint32_t ib_mad_take(struct ib_adapter *adapter, struct ib_mad *mad);

bool ib_qp_exists(struct ib_adapter *adapter, uint32_t number);
bool ib_qp_attach(void *core_qp, enum ib_qp_type type);
/* Returns NULL, or what is wrong. */
const char *ib_qp_modify(void *core_qp, uint32_t from_state, const struct ib_qp_attr *attr);
void ib_qp_query(void *core_qp, struct ib_qp_status *status);
void ib_qp_set_patience(void *core_qp, uint64_t nanoseconds);
int ib_qp_join(void *core_qp, const char *gid);
void ib_qp_leave(void *core_qp, const char *gid);

/* Takes the bound sockets, one for each port, unless it returns NULL. */
struct ib_link *ib_local_link_new(const char *folder, const int *sockets, int count);

/* The codec and the CRCs, here so that tests can hold them against bytes from elsewhere. */
/* Returns IB_RECEIVED, or what is wrong. A whole BTH is decoded in either case. */
enum ib_counter ib_packet_parse(struct ib_packet *packet, const uint8_t *bytes, size_t length);
/* Write the headers, at most IB_MAX_HEADER bytes, and return their length. */
size_t ib_packet_emit(const struct ib_packet *packet, uint8_t *header);
enum ib_crc { IB_ICRC, IB_VCRC };
/* These continue a finished CRC, and start from 0, as zlib's does. */
uint32_t ib_crc(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length);
uint32_t ib_crc_portable(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length);

#endif
