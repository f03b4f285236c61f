/* Plain values that the engine, its links and Python share. cffi reads this file as it is. */
#ifndef RDMACM_IB_VALUES_H
#define RDMACM_IB_VALUES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define IB_MAX_PORTS 4
#define IB_MAX_PKEYS 128
#define IB_MAX_MTU 4096
#define IB_MAD_SIZE 256
#define IB_GRH_SIZE 40
#define IB_BTH_SIZE 12
#define IB_ICRC_SIZE 4
#define IB_MAX_HEADER 40

/* Python shows each under its name. docs/operating/roce.md explains the reasons. */
enum ib_counter {
    IB_SENT,
    IB_RECEIVED,
    IB_RETRANSMITTED,
    IB_DROPPED_BAD_CRC,
    IB_DROPPED_MALFORMED,
    IB_DROPPED_BAD_OPCODE,
    IB_DROPPED_PORT_DOWN,
    IB_DROPPED_NO_QP,
    IB_DROPPED_QP_STATE,
    IB_DROPPED_WRONG_ADDRESS,
    IB_DROPPED_BAD_PKEY,
    IB_DROPPED_BAD_QKEY,
    IB_DROPPED_NO_RECEIVE,
    IB_DROPPED_NO_GROUP,
    IB_DROPPED_OUT_OF_SEQUENCE,
    IB_DROPPED_DUPLICATE,
    IB_DROPPED_REFUSED,
    IB_DROPPED_MAD_OVERFLOW,
    IB_DROPPED_CONGESTED,
    IB_DROPPED_UNREACHABLE,
    IB_DROPPED_IMPAIRED,
    IB_CNP_SENT,
    IB_CNP_RECEIVED,
    IB_COUNTERS
};

/* The way to a peer. paths.py packs it, also into address handles. */
struct ib_path {
    uint8_t gid[16];
    uint32_t flow_label;
    uint16_t lid;
    uint8_t port, sl, traffic_class, hop_limit, is_global, unused;
};

/* The transport headers, decoded. The opcode says which of them a packet has. */
struct ib_packet {
    uint8_t opcode; /* BTH */
    bool solicited, migrated, ack_request;
    uint16_t pkey;
    uint32_t dest_qp, psn;
    uint32_t qkey, source_qp; /* DETH */
    uint64_t address;         /* RETH and AtomicETH */
    uint32_t rkey, dma_length;
    uint64_t swap_add, compare;
    uint8_t syndrome; /* AETH */
    uint32_t msn;
    uint64_t original;       /* AtomicAckETH */
    uint32_t immediate;      /* ImmDt, or the key of an IETH */
    uint32_t round, horizon; /* with source_qp, our own header for selective repeat */
    const uint8_t *payload;
    uint32_t length; /* without the padding */
};

#endif
