/* Queue pairs and shared receive queues: posting, retiring and flushing. A post is all or none. */
#include "core.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct soft_srq {
    struct handle handle;
    pthread_mutex_t lock;
    struct soft_queue queue;
    uint32_t limit; /* 0 unless armed */
    uint64_t serial;
    bool closed;
};

/* Python holds the soft_qp, which is what engines are given. */
struct qp_handle {
    struct handle handle;
    struct soft_qp qp;
};

static struct qp_handle *handle_of(void *qp)
{
    return qp ? (struct qp_handle *)((char *)qp - offsetof(struct qp_handle, qp)) : NULL;
}

size_t soft_request_size(void)
{
    return offsetof(struct soft_wr, sge);
}

static size_t size_with(uint32_t num_sge)
{
    return offsetof(struct soft_wr, sge) + num_sge * sizeof(struct soft_sge);
}

static bool queue_init(struct soft_queue *queue, uint32_t capacity, uint32_t max_sge)
{
    queue->capacity = capacity ? capacity : 1;
    queue->max_sge = max_sge ? max_sge : 1;
    queue->stride = size_with(queue->max_sge);
    return max_sge <= SOFT_MAX_SGE &&
           (queue->entries = malloc((size_t)queue->capacity * queue->stride));
}

static bool has_room(const struct soft_queue *queue, uint32_t count)
{
    return count <= queue->capacity - (queue->tail - queue->head);
}

static struct soft_wr *append(struct soft_queue *queue, uint64_t wr_id, uint32_t length)
{
    struct soft_wr *wr = soft_queue_at(queue, queue->tail++);

    *wr = (struct soft_wr){.wr_id = wr_id, .length = length};
    return wr;
}

static int append_packed(struct soft_queue *queue, const char *requests, uint32_t count)
{
    uint64_t tail = queue->tail;

    if (!has_room(queue, count))
        return -ENOMEM;
    for (; count; count--) {
        uint32_t num_sge;

        memcpy(&num_sge, requests + offsetof(struct soft_wr, num_sge), sizeof num_sge);
        if (num_sge > queue->max_sge)
            return -E2BIG;
        memcpy(soft_queue_at(queue, tail++), requests, size_with(num_sge));
        requests += size_with(num_sge);
    }
    queue->tail = tail;
    return 0;
}

void *soft_srq_create(uint32_t capacity, uint32_t max_sge)
{
    struct soft_srq *srq = calloc(1, sizeof *srq);

    if (!srq || !queue_init(&srq->queue, capacity, max_sge)) {
        free(srq);
        return NULL;
    }
    handle_init(&srq->handle);
    pthread_mutex_init(&srq->lock, NULL);
    return srq;
}

void soft_srq_close(void *handle)
{
    struct soft_srq *srq = handle;

    if (handle_usable(srq)) {
        pthread_mutex_lock(&srq->lock);
        srq->closed = true;
        srq->queue.head = srq->queue.tail;
        pthread_mutex_unlock(&srq->lock);
    }
}

void soft_srq_put(void *handle)
{
    struct soft_srq *srq = handle;

    if (handle_put(srq)) {
        pthread_mutex_destroy(&srq->lock);
        free(srq->queue.entries);
        free(srq);
    }
}

int soft_srq_post(void *handle, const char *requests, uint32_t count)
{
    struct soft_srq *srq = handle;

    if (!handle_usable(srq))
        return -EBADF;
    pthread_mutex_lock(&srq->lock);
    int error = srq->closed ? -EBADF : append_packed(&srq->queue, requests, count);
    pthread_mutex_unlock(&srq->lock);
    return error;
}

int soft_srq_arm_limit(void *handle, uint32_t limit, uint64_t serial)
{
    struct soft_srq *srq = handle;

    if (!handle_usable(srq))
        return -EBADF;
    pthread_mutex_lock(&srq->lock);
    srq->limit = limit;
    srq->serial = serial;
    int error = srq->closed ? -EBADF : 0;
    pthread_mutex_unlock(&srq->lock);
    return error;
}

static struct soft_wr *take_shared(struct soft_srq *srq, struct soft_wr *copy)
{
    struct soft_queue *queue = &srq->queue;

    memcpy(copy, soft_queue_at(queue, queue->head++), queue->stride);
    if (queue->tail - queue->head < srq->limit) {
        srq->limit = 0;
        events_raise_async(srq->serial, SOFT_SRQ_LIMIT_REACHED);
    }
    return copy;
}

void qp_complete_send(struct soft_qp *qp, enum soft_status status)
{
    /* ibv_wc_opcode by soft_opcode */
    static const uint8_t opcodes[] = {1, 1, 0, 0, 2, 3, 4, 6, 5, 0};
    struct soft_wr *wr = soft_queue_at(&qp->sq, qp->sq.head++);

    if ((status || wr->flags & SOFT_SIGNALED) && !qp->closed)
        cq_push(qp->send_cq, &(struct soft_wc){.wr_id = wr->wr_id,
                                               .status = status,
                                               .opcode = opcodes[wr->opcode],
                                               .byte_len = wr->length,
                                               .qp_num = qp->qp_num});
    free(wr->inline_data);
    wr->inline_data = NULL;
}

struct soft_wr *qp_claim_recv(struct soft_qp *qp)
{
    struct soft_queue *queue = qp->srq ? &qp->srq->queue : &qp->rq;

    if (qp->claimed || qp->state == SOFT_RESET)
        return qp->claimed;
    if (!qp->srq)
        return qp->claimed = queue->head < queue->tail ? soft_queue_at(queue, queue->head) : NULL;
    pthread_mutex_lock(&qp->srq->lock);
    if (queue->head < queue->tail && qp->state != SOFT_ERR)
        qp->claimed = take_shared(qp->srq, qp->srq_copy);
    pthread_mutex_unlock(&qp->srq->lock);
    return qp->claimed;
}

void qp_complete_recv(struct soft_qp *qp, struct soft_wc *wc)
{
    wc->wr_id = qp->claimed->wr_id;
    wc->qp_num = qp->qp_num;
    qp->claimed = NULL;
    qp->rq.head += !qp->srq;
    if (!qp->closed)
        cq_push(qp->recv_cq, wc);
}

void qp_fail(struct soft_qp *qp)
{
    bool leaves_srq = qp->srq && qp->state != SOFT_ERR && !qp->closed;

    qp->state = SOFT_ERR;
    while (qp->sq.head < qp->sq.tail)
        qp_complete_send(qp, SOFT_WR_FLUSH_ERR);
    while (qp_claim_recv(qp))
        qp_complete_recv(qp,
                         &(struct soft_wc){.status = SOFT_WR_FLUSH_ERR, .opcode = SOFT_WC_RECV});
    if (leaves_srq)
        events_raise_for_qp(qp, SOFT_QP_LAST_WQE_REACHED);
}

static void free_queues(struct qp_handle *handle)
{
    free(handle->qp.sq.entries);
    free(handle->qp.rq.entries);
    free(handle->qp.srq_copy);
    free(handle);
}

/* sizes: sends, receives, and the scatter entries of each. */
void *soft_qp_create(void *engine, void *pd, void *send_cq, void *recv_cq, void *srq,
                     const uint32_t *sizes, uint32_t qp_num, uint64_t serial)
{
    if (!handle_usable(pd) || !handle_usable(send_cq) || !handle_usable(recv_cq) ||
        (srq && !handle_usable(srq)))
        return NULL;
    struct qp_handle *handle = calloc(1, sizeof *handle);
    if (!handle)
        return NULL;
    struct soft_qp *qp = &handle->qp;
    if (!queue_init(&qp->sq, sizes[0], sizes[2]) ||
        !(srq ? (qp->srq_copy = malloc(size_with(SOFT_MAX_SGE))) != NULL
              : queue_init(&qp->rq, sizes[1], sizes[3]))) {
        free_queues(handle);
        return NULL;
    }
    handle_init(&handle->handle);
    engine_get(qp->engine = engine);
    qp->pd = handle_get(pd);
    qp->send_cq = handle_get(send_cq);
    qp->recv_cq = handle_get(recv_cq);
    qp->srq = srq ? handle_get(srq) : NULL;
    qp->qp_num = qp_num;
    qp->serial = serial;
    engine_enter(engine);
    cq_adopt(send_cq, engine);
    cq_adopt(recv_cq, engine);
    engine_leave(engine);
    return qp;
}

/* Take the engine's lock, unless the QP cannot be used. */
static bool enter(struct soft_qp *qp)
{
    if (!handle_usable(handle_of(qp)))
        return false;
    engine_enter(qp->engine);
    if (!qp->closed)
        return true;
    engine_leave(qp->engine);
    return false;
}

static int leave(struct soft_qp *qp, int result)
{
    engine_leave(qp->engine);
    return result;
}

static void stop(struct soft_qp *qp)
{
    if (qp->state != SOFT_ERR)
        qp->engine->ops->stop(qp->engine, qp);
    qp_fail(qp);
}

void soft_qp_close(void *handle)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return;
    qp->closed = true;
    stop(qp);
    qp->engine->ops->detach(qp->engine, qp);
    cq_disown(qp->send_cq, qp->engine);
    cq_disown(qp->recv_cq, qp->engine);
    leave(qp, 0);
}

void soft_qp_put(void *handle)
{
    struct soft_qp *qp = handle;

    if (!handle_put(handle_of(qp)))
        return;
    soft_qp_close(qp);
    engine_put(qp->engine);
    soft_pd_put(qp->pd);
    soft_cq_put(qp->send_cq);
    soft_cq_put(qp->recv_cq);
    soft_srq_put(qp->srq);
    free_queues(handle_of(qp));
}

int soft_qp_state(void *handle)
{
    struct soft_qp *qp = handle;

    return enter(qp) ? leave(qp, qp->state) : -EBADF;
}

int soft_qp_set_state(void *handle, uint32_t state)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    if (state == SOFT_ERR)
        stop(qp);
    else if (qp->state == SOFT_ERR)
        return leave(qp, -EINVAL);
    qp->state = state;
    return leave(qp, 0);
}

static int check_send(const struct soft_qp *qp, uint32_t count)
{
    if (qp->state != SOFT_RTS && qp->state != SOFT_ERR)
        return -EINVAL;
    return has_room(&qp->sq, count) ? 0 : -ENOMEM;
}

static int check_recv(const struct soft_qp *qp, uint32_t count)
{
    if (qp->state == SOFT_RESET || qp->srq)
        return -EINVAL;
    return has_room(&qp->rq, count) ? 0 : -ENOMEM;
}

static int finish_post(struct soft_qp *qp, int error, bool sends)
{
    if (!error && qp->state == SOFT_ERR)
        qp_fail(qp);
    else if (!error && sends && !qp->corked)
        qp->engine->ops->transmit(qp->engine, qp);
    return leave(qp, error);
}

int soft_qp_give_to_messenger(void *handle, uintptr_t handles[4])
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    qp->corked = true;
    handles[0] = (uintptr_t)soft_verbs_table();
    handles[1] = (uintptr_t)qp;
    handles[2] = (uintptr_t)qp->send_cq;
    handles[3] = (uintptr_t)qp->pd;
    return leave(qp, 0);
}

int soft_qp_post_send(void *handle, const char *requests, uint32_t count)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    int error = check_send(qp, count);
    return finish_post(qp, error ? error : append_packed(&qp->sq, requests, count), true);
}

int soft_qp_post_recv(void *handle, const char *requests, uint32_t count)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    int error = check_recv(qp, count);
    return finish_post(qp, error ? error : append_packed(&qp->rq, requests, count), false);
}

int soft_qp_send_inline(void *handle, const char *data, uint32_t length, uint64_t wr_id,
                        int signaled)
{
    struct soft_qp *qp = handle;
    void *copy = NULL;

    if (!enter(qp))
        return -EBADF;
    int error = check_send(qp, 1);
    if (!error && length && !(copy = malloc(length)))
        error = -ENOMEM;
    if (!error) {
        struct soft_wr *wr = append(&qp->sq, wr_id, length);

        wr->opcode = SOFT_SEND;
        wr->flags = signaled ? SOFT_SIGNALED : 0;
        wr->inline_data = copy ? memcpy(copy, data, length) : NULL;
    }
    return finish_post(qp, error, true);
}

int soft_qp_post_slots(void *handle, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                       uint64_t wr_id)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    int error = check_recv(qp, count);
    for (uint64_t i = 0; !error && i < count; i++) {
        struct soft_wr *wr = append(&qp->rq, wr_id + i, size);

        wr->num_sge = 1;
        wr->sge[0] = (struct soft_sge){address + i * size, size, lkey};
    }
    return finish_post(qp, error, false);
}

int soft_qp_post_spans(void *handle, uint32_t opcode, uint64_t local, uint32_t lkey,
                       uint64_t remote, uint32_t rkey, const void *spans, uint32_t count,
                       uint64_t wr_id)
{
    struct soft_qp *qp = handle;

    if (!enter(qp))
        return -EBADF;
    int error = check_send(qp, count);
    for (size_t i = 0; !error && i < count; i++) {
        struct {
            uint64_t local_offset, remote_offset, length;
        } span;

        memcpy(&span, (const char *)spans + i * sizeof span, sizeof span);
        struct soft_wr *wr = append(&qp->sq, wr_id, span.length);
        wr->opcode = opcode;
        wr->flags = i + 1 == count ? SOFT_SIGNALED : 0;
        wr->remote_address = remote + span.remote_offset;
        wr->rkey = rkey;
        wr->num_sge = 1;
        wr->sge[0] = (struct soft_sge){local + span.local_offset, span.length, lkey};
    }
    return finish_post(qp, error, true);
}
