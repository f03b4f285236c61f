/* Appends packets to a pcapng file. It is opened and locked for each packet: slow, but several
 * processes can share it, it is whole after a crash, and no descriptor stays open. */
#include "core.h"

#include <endian.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define LINKTYPE_RAW 101
#define LINKTYPE_ERF 197 /* the wrapping in which Wireshark reads InfiniBand */
#define ERF_INFINIBAND 21
#define MOST_PIECES 64

static _Atomic(const char *) path;

/* The caller keeps every path alive, since an engine may still be using the previous one. */
void soft_trace_to(const char *new_path)
{
    path = new_path;
}

bool trace_enabled(void)
{
    return atomic_load_explicit(&path, memory_order_relaxed) != NULL;
}

static bool write_file_header(int fd)
{
    struct interface {
        uint32_t type, length;
        uint16_t link, reserved;
        uint32_t snap_length, length_again;
    };
    const struct {
        uint32_t type, length, byte_order;
        uint16_t major, minor;
        uint32_t section_length[2], length_again;
        struct interface interfaces[2]; /* in the order of enum soft_link */
    } header = {0x0A0D0D0A, 28,
                0x1A2B3C4D, 1,
                0,          {UINT32_MAX, UINT32_MAX},
                28,         {{1, 20, LINKTYPE_RAW, 0, 0, 20}, {1, 20, LINKTYPE_ERF, 0, 0, 20}}};

    return write(fd, &header, sizeof header) == sizeof header;
}

static bool write_packet(int fd, enum soft_link link, const struct iovec *pieces, int count)
{
    struct iovec block[MOST_PIECES + 4];
    struct timespec now;
    uint32_t size = 0;

    clock_gettime(CLOCK_REALTIME, &now);
    for (int i = 0; i < count; i++)
        size += pieces[i].iov_len;
    struct {
        uint64_t time;
        uint8_t type, flags;
        uint16_t record_length, lost, wire_length;
    } erf = {htole64((uint64_t)now.tv_sec << 32 | ((uint64_t)now.tv_nsec << 32) / 1000000000),
             ERF_INFINIBAND,
             4,
             htobe16(size + 16),
             0,
             htobe16(size)};
    size_t erf_size = link == SOFT_LINK_INFINIBAND ? sizeof erf : 0;
    size += erf_size;
    uint64_t microseconds = now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000;
    uint32_t zero = 0, padding = -size & 3, length = 32 + size + padding;
    uint32_t head[] = {6, length, link, microseconds >> 32, microseconds, size, size};

    block[0] = (struct iovec){head, sizeof head};
    block[1] = (struct iovec){&erf, erf_size};
    memcpy(block + 2, pieces, count * sizeof *pieces);
    block[count + 2] = (struct iovec){&zero, padding};
    block[count + 3] = (struct iovec){&length, sizeof length};
    return writev(fd, block, count + 4) == length;
}

void trace_write(enum soft_link link, const struct iovec *pieces, int count)
{
    const char *name = path;

    if (!name || count > MOST_PIECES)
        return;
    /* Payload and keys are in there, so the file is for its owner alone. */
    int fd = open(name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return;
    flock(fd, LOCK_EX);
    if (lseek(fd, 0, SEEK_END) > 0 || write_file_header(fd))
        write_packet(fd, link, pieces, count);
    flock(fd, LOCK_UN);
    close(fd);
}

void soft_trace_packet(int link, const char *packet, size_t length)
{
    trace_write(link, &(struct iovec){(void *)packet, length}, 1);
}
