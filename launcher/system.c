/* Small services of the operating system, for both the supervisor and the keepers. */
#include "system.h"

#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

void dt_die(const char *action) {
    fprintf(stderr, "dtlua: cannot %s: %s\n", action, strerror(errno));
    exit(1);
}

void *dt_allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) {
        dt_die("allocate memory");
    }
    return memory;
}

void dt_append(dt_buffer *buffer, const char *data, size_t size) {
    if (size == 0) {
        return;
    }
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        buffer->capacity = 2 * (buffer->size + size);
        buffer->data = realloc(buffer->data, buffer->capacity);
        if (!buffer->data) {
            dt_die("allocate memory");
        }
    }
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

void dt_append_format(dt_buffer *buffer, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0) {
        dt_die("allocate memory");
    }
    dt_append(buffer, text, (size_t)size);
    free(text);
}

double dt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

struct sockaddr_un dt_address(const char *folder, const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", folder, name);
    return address;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

void dt_remove_folder(const char *folder) {
    enum {
        OPEN_FOLDERS = 8
    };
    nftw(folder, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

enum {
    STREAM_BYTES = DT_STANDARD_STREAMS * sizeof(int)
};

/* A packet of one byte with room for three descriptors. */
typedef struct stream_packet {
    struct msghdr message;
    struct iovec body;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(STREAM_BYTES)];
} stream_packet;

static void prepare(stream_packet *packet) {
    memset(packet, 0, sizeof *packet);
    packet->body = (struct iovec){&packet->byte, 1};
    packet->message.msg_iov = &packet->body;
    packet->message.msg_iovlen = 1;
    packet->message.msg_control = packet->control;
    packet->message.msg_controllen = sizeof packet->control;
}

bool dt_send_streams(int connection, const int streams[DT_STANDARD_STREAMS]) {
    stream_packet packet;
    prepare(&packet);
    struct cmsghdr *header = CMSG_FIRSTHDR(&packet.message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(STREAM_BYTES);
    memcpy(CMSG_DATA(header), streams, STREAM_BYTES);
    return sendmsg(connection, &packet.message, MSG_NOSIGNAL) == 1;
}

bool dt_receive_streams(int connection, int streams[DT_STANDARD_STREAMS]) {
    stream_packet packet;
    prepare(&packet);
    if (recvmsg(connection, &packet.message, MSG_CMSG_CLOEXEC) != 1) {
        return false;
    }
    struct cmsghdr *header = CMSG_FIRSTHDR(&packet.message);
    if (!header || header->cmsg_len != CMSG_LEN(STREAM_BYTES)) {
        return false;
    }
    memcpy(streams, CMSG_DATA(header), STREAM_BYTES);
    return true;
}
