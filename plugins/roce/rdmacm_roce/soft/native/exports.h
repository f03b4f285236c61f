/* What Python calls. cffi reads this file too, so it holds declarations only. */

/* A `struct ib_link` on a UDP socket that is bound to this GID's address at port 4791. It takes
 * the socket, unless it returns NULL for lack of memory or an engine of another version. */
void *roce_link_new(const void *engine_api, int socket, const char *gid, uint32_t scope,
                    uint32_t buffer_size, bool segments);
/* From now on, hand the kernel one packet at a time. */
void roce_link_stop_segmenting(void *link);
/* Take a socket that is bound to a multicast group, unless the result is an errno. */
int roce_link_join(void *link, int socket, const char *gid);
void roce_link_leave(void *link, const char *gid);

/* The ICRC, here so that tests can hold it against bytes from Linux. `headers` are IP and UDP,
 * and `packet` runs from the BTH to the padding. */
uint32_t roce_icrc(const void *engine_api, const uint8_t *headers, const uint8_t *packet,
                   size_t length);
/* Whether some IPv4 id makes this ICRC right. It replaces the id in `headers`. */
bool roce_icrc_check(const void *engine_api, uint8_t *headers, const uint8_t *packet, size_t length,
                     uint32_t icrc);
