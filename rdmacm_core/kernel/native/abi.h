/* The part of the libibverbs and librdmacm ABI that we use, so that building needs no RDMA headers.
 *
 * Both the compiler and cffi read this file. tests/kernel/test_abi.py checks every name in it
 * against the real headers. A field that starts with `_` stands for members that we do not use, and
 * a struct that ends in `_more` is longer in truth, so only the libraries may allocate it.
 */

enum {
    IBV_SEND_FENCE = 1,
    IBV_SEND_SIGNALED = 2,
    IBV_SEND_SOLICITED = 4,
    IBV_SEND_INLINE = 8,
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_SEND = 2,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_WR_LOCAL_INV = 7,
    IBV_WR_BIND_MW = 8,
    IBV_WR_SEND_WITH_INV = 9,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_RECV = 128,
    IBV_WC_GRH = 1,
    IBV_WC_WITH_IMM = 2,
    IBV_WC_WITH_INV = 8,
    IBV_QP_STATE = 1,
    IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,
    IBV_SRQ_LIMIT = 2,
    IBV_MW_TYPE_2 = 2,
    IBV_DEVICE_MEM_WINDOW_TYPE_2A = 0x800000,
    IBV_DEVICE_MEM_WINDOW_TYPE_2B = 0x1000000,
    IBV_FORK_ENABLED = 1,
    IBV_ATOMIC_NONE = 0,
    RDMA_OPTION_ID = 0,
    RDMA_OPTION_IB = 1,
    RDMA_OPTION_ID_TOS = 0,
    RDMA_OPTION_ID_REUSEADDR = 1,
    RDMA_OPTION_ID_AFONLY = 2,
    RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    RDMA_OPTION_IB_PATH = 1,
    IBV_PATH_FLAG_GMP = 1,
    IBV_PATH_FLAG_PRIMARY = 2,
    IBV_PATH_FLAG_BIDIRECTIONAL = 40,
    RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1,
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 2,
    RDMA_MC_JOIN_FLAG_FULLMEMBER = 0,
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1
};

struct ibv_pd;
struct ibv_ah;
struct ibv_grh;
struct ibv_cq;
struct ibv_qp;
struct ibv_srq;
struct sockaddr;

union ibv_gid {
    uint8_t raw[16];
    uint64_t _alignment;
};

struct ibv_device {
    void *_ops[2];
    int node_type, transport_type;
    char name[64];
    char _more;
};

struct ibv_device_attr {
    uint64_t _identity[12];
    uint32_t vendor_id, vendor_part_id, hw_ver;
    int max_qp, max_qp_wr;
    unsigned device_cap_flags;
    int max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd;
    int max_qp_rd_atom, _end_to_end[2], max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap;
    int _windows_and_raw[5], max_mcast_grp, _attachments[2], max_ah, _fmr[2];
    int max_srq, max_srq_wr, max_srq_sge;
    uint8_t _rest[4];
};

struct ibv_port_attr {
    int state, max_mtu, active_mtu, gid_tbl_len;
    uint32_t port_cap_flags, max_msg_sz;
    uint32_t _more[16]; /* Ours to allocate, with room for the fields that newer libraries add. */
};

struct ibv_sge {
    uint64_t addr;
    uint32_t length, lkey;
};

struct ibv_mw {
    void *_owners[2];
    uint32_t rkey;
    char _more;
};

struct ibv_send_wr {
    uint64_t wr_id;
    struct ibv_send_wr *next;
    struct ibv_sge *sg_list;
    int num_sge, opcode;
    unsigned send_flags;
    uint32_t imm_data;
    union {
        struct {
            uint64_t remote_addr;
            uint32_t rkey;
        } rdma;
        struct {
            uint64_t remote_addr, compare_add, swap;
            uint32_t rkey;
        } atomic;
        struct {
            struct ibv_ah *ah;
            uint32_t remote_qpn, remote_qkey;
        } ud;
    } wr;
    uint64_t _xrc;
    struct {
        struct ibv_mw *mw;
        uint32_t rkey;
        struct {
            struct ibv_mr *mr;
            uint64_t addr, length;
            unsigned mw_access_flags;
        } bind_info;
    } bind_mw;
};

struct ibv_recv_wr {
    uint64_t wr_id;
    struct ibv_recv_wr *next;
    struct ibv_sge *sg_list;
    int num_sge;
};

struct ibv_wc {
    uint64_t wr_id;
    int status, opcode;
    uint32_t vendor_err, byte_len, imm_data, qp_num, src_qp;
    unsigned wc_flags;
    uint16_t pkey_index, slid;
    uint8_t sl, dlid_path_bits;
};

/* The data path is not exported: verbs.h reaches the provider through this table, and so do we. */
struct ibv_context {
    struct ibv_device *device;
    struct {
        void *_before_windows[7];
        struct ibv_mw *(*alloc_mw)(struct ibv_pd *, int);
        void *_bind_type_1;
        int (*dealloc_mw)(struct ibv_mw *);
        void *_before_polling;
        int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
        int (*req_notify_cq)(struct ibv_cq *, int);
        void *_before_srq[7];
        int (*post_srq_recv)(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
        void *_before_posting[4];
        int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
        int (*post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
        void *_after_posting[5];
    } ops;
    int cmd_fd, async_fd, num_comp_vectors;
    char _more;
};

struct ibv_comp_channel {
    struct ibv_context *context;
    int fd, refcnt;
};

struct ibv_mr {
    struct ibv_context *context;
    struct ibv_pd *pd;
    void *addr;
    size_t length;
    uint32_t handle, lkey, rkey;
};

struct ibv_qp {
    void *_owners[6];
    uint32_t handle, qp_num;
    char _more;
};

struct ibv_global_route {
    union ibv_gid dgid;
    uint32_t flow_label;
    uint8_t sgid_index, hop_limit, traffic_class;
};

struct ibv_ah_attr {
    struct ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct ibv_srq_attr {
    uint32_t max_wr, max_sge, srq_limit;
};

struct ibv_srq_init_attr {
    void *srq_context;
    struct ibv_srq_attr attr;
};

struct ibv_async_event {
    union {
        struct ibv_qp *qp; /* Or the CQ or SRQ. */
        int port_num;
    } element;
    int event_type;
};

struct ibv_ece {
    uint32_t vendor_id, options, comp_mask;
};

struct ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct ibv_qp_init_attr {
    void *qp_context;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp_cap cap;
    int qp_type, sq_sig_all;
};

struct ibv_qp_attr {
    int qp_state, cur_qp_state, path_mtu, path_mig_state;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num;
    unsigned qp_access_flags;
    struct ibv_qp_cap cap;
    struct ibv_ah_attr ah_attr, alt_ah_attr;
    uint16_t pkey_index, alt_pkey_index;
    uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer;
    uint8_t port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
    uint32_t rate_limit;
};

struct ibv_sa_path_rec {
    union ibv_gid dgid, sgid;
    uint16_t dlid, slid;
    int raw_traffic;
    uint32_t flow_label;
    uint8_t hop_limit, traffic_class;
    int reversible;
    uint8_t numb_path;
    uint16_t pkey;
    uint8_t sl, mtu_selector, mtu, rate_selector, rate, packet_life_time_selector;
    uint8_t packet_life_time, preference;
};

struct ibv_path_data {
    uint32_t flags, reserved;
    uint64_t path[8];
};

struct rdma_event_channel {
    int fd;
};

struct rdma_cm_id {
    struct ibv_context *verbs;
    struct rdma_event_channel *channel;
    void *context;
    struct ibv_qp *qp;
    struct {
        struct {
            uint8_t src_storage[128], dst_storage[128];
            union {
                struct {
                    union ibv_gid sgid, dgid;
                    uint16_t pkey;
                } ibaddr;
            } addr;
        } addr;
        struct ibv_sa_path_rec *path_rec;
        int num_paths;
    } route;
    int ps;
    uint8_t port_num;
    char _more;
};

struct rdma_conn_param {
    const void *private_data;
    uint8_t private_data_len, responder_resources, initiator_depth, flow_control;
    uint8_t retry_count, rnr_retry_count, srq;
    uint32_t qp_num;
};

struct rdma_ud_param {
    const void *private_data;
    uint8_t private_data_len;
    struct ibv_ah_attr ah_attr;
    uint32_t qp_num, qkey;
};

struct rdma_cm_event {
    struct rdma_cm_id *id, *listen_id;
    int event, status;
    union {
        struct rdma_conn_param conn;
        struct rdma_ud_param ud;
    } param;
};

struct rdma_cm_join_mc_attr_ex {
    uint32_t comp_mask, join_flags;
    struct sockaddr *addr;
};

/* library.py fills these two with dlsym, by the names of their fields. */
struct kernel_verbs_calls {
    struct ibv_device **(*ibv_get_device_list)(int *);
    void (*ibv_free_device_list)(struct ibv_device **);
    struct ibv_context *(*ibv_open_device)(struct ibv_device *);
    int (*ibv_close_device)(struct ibv_context *);
    int (*ibv_query_device)(struct ibv_context *, struct ibv_device_attr *);
    int (*ibv_query_port)(struct ibv_context *, uint8_t, void *);
    struct ibv_pd *(*ibv_alloc_pd)(struct ibv_context *);
    int (*ibv_dealloc_pd)(struct ibv_pd *);
    struct ibv_mr *(*ibv_reg_mr)(struct ibv_pd *, void *, size_t, int);
    int (*ibv_dereg_mr)(struct ibv_mr *);
    struct ibv_comp_channel *(*ibv_create_comp_channel)(struct ibv_context *);
    int (*ibv_destroy_comp_channel)(struct ibv_comp_channel *);
    struct ibv_cq *(*ibv_create_cq)(struct ibv_context *, int, void *, struct ibv_comp_channel *,
                                    int);
    int (*ibv_destroy_cq)(struct ibv_cq *);
    int (*ibv_get_cq_event)(struct ibv_comp_channel *, struct ibv_cq **, void **);
    void (*ibv_ack_cq_events)(struct ibv_cq *, unsigned);
    struct ibv_srq *(*ibv_create_srq)(struct ibv_pd *, struct ibv_srq_init_attr *);
    int (*ibv_modify_srq)(struct ibv_srq *, struct ibv_srq_attr *, int);
    int (*ibv_destroy_srq)(struct ibv_srq *);
    struct ibv_qp *(*ibv_create_qp)(struct ibv_pd *, struct ibv_qp_init_attr *);
    int (*ibv_modify_qp)(struct ibv_qp *, struct ibv_qp_attr *, int);
    int (*ibv_query_qp)(struct ibv_qp *, struct ibv_qp_attr *, int, struct ibv_qp_init_attr *);
    int (*ibv_destroy_qp)(struct ibv_qp *);
    struct ibv_ah *(*ibv_create_ah)(struct ibv_pd *, struct ibv_ah_attr *);
    int (*ibv_init_ah_from_wc)(struct ibv_context *, uint8_t, struct ibv_wc *, struct ibv_grh *,
                               struct ibv_ah_attr *);
    int (*ibv_destroy_ah)(struct ibv_ah *);
    int (*ibv_attach_mcast)(struct ibv_qp *, const union ibv_gid *, uint16_t);
    int (*ibv_detach_mcast)(struct ibv_qp *, const union ibv_gid *, uint16_t);
    int (*ibv_get_async_event)(struct ibv_context *, struct ibv_async_event *);
    void (*ibv_ack_async_event)(struct ibv_async_event *);
    /* From here on, an older library leaves them NULL. */
    struct ibv_mr *(*ibv_reg_mr_iova2)(struct ibv_pd *, void *, size_t, uint64_t, unsigned);
    struct ibv_mr *(*ibv_reg_dmabuf_mr)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int);
    int (*ibv_is_fork_initialized)(void);
    int (*ibv_query_ece)(struct ibv_qp *, struct ibv_ece *);
    int (*ibv_set_ece)(struct ibv_qp *, struct ibv_ece *);
};

struct kernel_cm_calls {
    struct rdma_event_channel *(*rdma_create_event_channel)(void);
    void (*rdma_destroy_event_channel)(struct rdma_event_channel *);
    int (*rdma_get_cm_event)(struct rdma_event_channel *, struct rdma_cm_event **);
    int (*rdma_ack_cm_event)(struct rdma_cm_event *);
    int (*rdma_create_id)(struct rdma_event_channel *, struct rdma_cm_id **, void *, int);
    int (*rdma_destroy_id)(struct rdma_cm_id *);
    int (*rdma_set_option)(struct rdma_cm_id *, int, int, void *, size_t);
    int (*rdma_bind_addr)(struct rdma_cm_id *, struct sockaddr *);
    int (*rdma_resolve_addr)(struct rdma_cm_id *, struct sockaddr *, struct sockaddr *, int);
    int (*rdma_resolve_route)(struct rdma_cm_id *, int);
    int (*rdma_listen)(struct rdma_cm_id *, int);
    int (*rdma_init_qp_attr)(struct rdma_cm_id *, struct ibv_qp_attr *, int *);
    int (*rdma_connect)(struct rdma_cm_id *, struct rdma_conn_param *);
    int (*rdma_accept)(struct rdma_cm_id *, struct rdma_conn_param *);
    int (*rdma_reject)(struct rdma_cm_id *, const void *, uint8_t);
    int (*rdma_establish)(struct rdma_cm_id *);
    int (*rdma_notify)(struct rdma_cm_id *, int);
    int (*rdma_disconnect)(struct rdma_cm_id *);
    int (*rdma_join_multicast_ex)(struct rdma_cm_id *, struct rdma_cm_join_mc_attr_ex *, void *);
    int (*rdma_leave_multicast)(struct rdma_cm_id *, struct sockaddr *);
    /* An older library leaves these NULL. */
    int (*rdma_set_local_ece)(struct rdma_cm_id *, struct ibv_ece *);
    int (*rdma_get_remote_ece)(struct rdma_cm_id *, struct ibv_ece *);
};
