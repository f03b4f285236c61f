/* The link's life, and its sockets. Python opens them and sets their options. */
#include "udp_link.h"

#include <stdlib.h>

static int start(struct ib_link *link)
{
    return ib_link_watch(link, ((struct udp_link *)link)->own.fd, EPOLLIN);
}

static void free_link(struct ib_link *link)
{
    struct udp_link *udp = (struct udp_link *)link;
    ib_link_close(link, udp->own.fd);
    for (int i = 0; i < udp->group_count; i++)
        ib_link_close(link, udp->groups[i].fd);
    free(udp);
}

void *roce_link_new(const void *engine_api, int socket, const char *gid, uint32_t scope,
                    uint32_t buffer_size, bool segments)
{
    static const struct ib_link_ops ops = {start,        roce_send, roce_flush,
                                           roce_receive, free_link, NULL};
    const struct ib_engine_api *engine = engine_api;
    struct udp_link *udp;
    if (engine->version != IB_LINK_ABI_VERSION || !(udp = malloc(sizeof *udp)))
        return NULL;
    memset(udp, 0, offsetof(struct udp_link, outgoing));
    udp->link = (struct ib_link){.ops = &ops, .buffer_size = buffer_size};
    udp->engine = engine;
    udp->scope = scope;
    udp->segments = segments;
    udp->own.fd = socket;
    memcpy(udp->own.gid, gid, 16);
    return udp;
}

void roce_link_stop_segmenting(void *handle)
{
    struct udp_link *udp = handle;
    udp->link.core->enter(udp->link.engine);
    udp->segments = false;
    udp->link.core->leave(udp->link.engine);
}

int roce_link_join(void *handle, int socket, const char *gid)
{
    struct udp_link *udp = handle;
    struct ib_link *link = &udp->link;
    link->core->enter(link->engine);
    int error =
        udp->group_count == MAX_LINK_GROUPS ? ENOBUFS : ib_link_watch(link, socket, EPOLLIN);
    if (error) {
        link->core->keep_from_children(socket, false);
    } else {
        udp->groups[udp->group_count].fd = socket;
        memcpy(udp->groups[udp->group_count++].gid, gid, 16);
    }
    link->core->leave(link->engine);
    return error;
}

void roce_link_leave(void *handle, const char *gid)
{
    struct udp_link *udp = handle;
    struct ib_link *link = &udp->link;
    link->core->enter(link->engine);
    for (int i = 0; i < udp->group_count; i++)
        if (!memcmp(udp->groups[i].gid, gid, 16)) {
            ib_link_close(link, udp->groups[i].fd);
            udp->groups[i] = udp->groups[--udp->group_count];
            break;
        }
    link->core->leave(link->engine);
}
