/* The calls that Python makes. cffi reads this file too, so it holds declarations only.
 *
 * close is safe twice and against concurrent calls; put gives up the caller's reference. A call
 * that returns int gives a negative errno on failure: -EBADF if the object is closed, NULL or
 * inherited through fork.
 */
const void *soft_api_table(void);
/* For a Messenger: a struct progress_calls. */
const void *soft_progress_table(void);

void *soft_pd_create(void);
void soft_pd_close(void *pd);
void soft_pd_put(void *pd);
/* Returns the key, or a negative errno. A key holds the domain until it is revoked, once. */
int64_t soft_pd_register(void *pd, uint64_t address, uint64_t length, uint32_t access);
/* Likewise, for a window that is bound to nothing. */
int64_t soft_pd_alloc_window(void *pd);
int soft_pd_move(void *pd, uint32_t key, uint64_t memory, uint64_t length, int written_only);
void soft_pd_revoke(void *pd, uint32_t key);

void *soft_cq_create(void);
void soft_cq_close(void *cq);
void soft_cq_put(void *cq);
/* Both fill a struct soft_batch and return its count. sleep gives -EINTR after soft_cq_wake. */
int soft_cq_poll(void *cq, void *batch, int most, int spin);
int soft_cq_sleep(void *cq, void *batch, int most, double seconds);
/* Return a batch to the head of the queue, for a caller that was interrupted. */
void soft_cq_give_back(void *cq, void *batch);
void soft_cq_wake(void *cq);
int soft_cq_descriptor(void *cq);
int soft_cq_arm(void *cq);
int soft_cq_arm_solicited(void *cq);

void *soft_srq_create(uint32_t capacity, uint32_t max_sge);
void soft_srq_close(void *srq);
void soft_srq_put(void *srq);
int soft_srq_post(void *srq, const char *requests, uint32_t count);
/* The event goes to the listener with this serial. */
int soft_srq_arm_limit(void *srq, uint32_t limit, uint64_t serial);

void *soft_qp_create(void *engine, void *pd, void *send_cq, void *recv_cq, void *srq,
                     const uint32_t *sizes, uint32_t qp_num, uint64_t serial);
void soft_qp_close(void *qp);
void soft_qp_put(void *qp);
int soft_qp_state(void *qp);
int soft_qp_set_state(void *qp, uint32_t state);
/* From now on a post does not itself start the engine. It fills in the addresses of a struct verbs,
 * and of the qp, cq and pd that its calls take. */
int soft_qp_give_to_messenger(void *qp, uintptr_t handles[4]);
int soft_qp_post_send(void *qp, const char *requests, uint32_t count);
int soft_qp_post_recv(void *qp, const char *requests, uint32_t count);
int soft_qp_send_inline(void *qp, const char *data, uint32_t length, uint64_t wr_id, int signaled);
int soft_qp_post_slots(void *qp, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                       uint64_t wr_id);
int soft_qp_post_spans(void *qp, uint32_t opcode, uint64_t local, uint32_t lkey, uint64_t remote,
                       uint32_t rkey, const void *spans, uint32_t count, uint64_t wr_id);
size_t soft_request_size(void);

/* Events ring this eventfd (-1: none). take fills in serial, code, detail, and whether the code
 * is a soft_async_event and not the engine's own. */
void soft_events_ring(int fd);
int soft_events_take(uint64_t *event);

void soft_trace_to(const char *path);
void soft_trace_packet(int link, const char *packet, size_t length);
