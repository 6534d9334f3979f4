/* Merges what the ranks write to one stream, so that no line holds text from two of them. */
#include "output.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* An unfinished line is shown after SHOW_SECONDS. If it then holds others up for PATIENCE_SECONDS,
 * or holds up MAX_HELD_BYTES, it is broken with a newline. */
static const double SHOW_SECONDS = 0.02;
static const double PATIENCE_SECONDS = 5;

enum {
    MAX_HELD_BYTES = 64 << 20,
    READ_BYTES = 1 << 16,
    READS_PER_PUMP = 256,
    NOBODY = -1
};

volatile sig_atomic_t dt_output_abandoned;

void dt_output_open(dt_output *output, int target, int writers) {
    int ends[2];
    int on = 1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 ||
        setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0) {
        dt_die("make a socket for the ranks' output");
    }
    *output = (dt_output){.source = ends[0],
                          .entrance = ends[1],
                          .target = target,
                          .writers = writers,
                          .open = NOBODY,
                          .unfinished = dt_allocate((size_t)writers, sizeof(dt_unfinished))};
}

static void emit(dt_output *output, const char *data, size_t size) {
    while (size > 0 && !output->error) {
        ssize_t written = write(output->target, data, size);
        if (written >= 0) {
            data += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){output->target, POLLOUT, 0}, 1, -1);
        } else if (errno != EINTR) {
            output->error = errno;
        }
        if (size > 0 && dt_output_abandoned) {
            output->error = EINTR;
        }
    }
}

static void release_held(dt_output *output) {
    emit(output, output->held.data, output->held.size);
    output->held.size = 0;
}

static void break_line(dt_output *output) {
    if (output->open != NOBODY) {
        emit(output, "\n", 1);
        output->open = NOBODY;
    }
    release_held(output);
}

static void open_line(dt_output *output, int writer) {
    break_line(output);
    dt_buffer *text = &output->unfinished[writer].text;
    emit(output, text->data, text->size);
    text->size = 0;
    output->open = writer;
}

static void add(dt_output *output, int writer, const char *data, size_t size) {
    const char *end = data + size;
    if (writer == output->open) {
        const char *newline = memchr(data, '\n', size);
        if (!newline) {
            emit(output, data, size);
            return;
        }
        emit(output, data, (size_t)(newline + 1 - data));
        data = newline + 1;
        output->open = NOBODY;
    }
    dt_unfinished *line = &output->unfinished[writer];
    const char *last = memrchr(data, '\n', (size_t)(end - data));
    if (last) {
        if (output->held.size == 0) {
            output->held_since = dt_now();
        }
        dt_append(&output->held, line->text.data, line->text.size);
        dt_append(&output->held, data, (size_t)(last + 1 - data));
        line->text.size = 0;
        data = last + 1;
    }
    if (line->text.size == 0) {
        line->since = dt_now();
    }
    dt_append(&line->text, data, (size_t)(end - data));
    if (output->open == NOBODY) {
        release_held(output);
    }
}

/* Takes the next run of bytes from one process. Returns false if there is none. */
static bool receive(dt_output *output, dt_writer_of *writer_of) {
    static char data[READ_BYTES];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
    struct iovec body = {data, sizeof data};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t size = recvmsg(output->source, &message, MSG_DONTWAIT);
    if (size <= 0) {
        return false;
    }
    struct ucred sender = {0};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_CREDENTIALS) {
        memcpy(&sender, CMSG_DATA(header), sizeof sender);
    }
    add(output, writer_of(sender.pid), data, (size_t)size);
    return true;
}

static int oldest_unfinished(const dt_output *output) {
    int oldest = NOBODY;
    for (int writer = 0; writer < output->writers; writer++) {
        const dt_unfinished *line = &output->unfinished[writer];
        if (line->text.size > 0 &&
            (oldest == NOBODY || line->since < output->unfinished[oldest].since)) {
            oldest = writer;
        }
    }
    return oldest;
}

double dt_output_pump(dt_output *output, dt_writer_of *writer_of) {
    bool drained = false;
    for (int i = 0; i < READS_PER_PUMP && !drained; i++) {
        drained = !receive(output, writer_of);
    }
    double now = dt_now();
    if (output->held.size > 0) {
        /* Until the socket is drained, the end of the open line may be waiting in it. */
        double due = output->held_since + PATIENCE_SECONDS;
        if ((now < due || !drained) && output->held.size < MAX_HELD_BYTES) {
            return due;
        }
        break_line(output);
    }
    int writer = oldest_unfinished(output);
    if (writer == NOBODY || output->open != NOBODY) {
        return INFINITY;
    }
    double due = output->unfinished[writer].since + SHOW_SECONDS;
    if (now < due) {
        return due;
    }
    open_line(output, writer);
    return INFINITY;
}

void dt_output_finish(dt_output *output, dt_writer_of *writer_of) {
    shutdown(output->source, SHUT_RD);
    while (receive(output, writer_of)) {
    }
    if (output->held.size > 0) {
        break_line(output);
    }
    for (int writer; (writer = oldest_unfinished(output)) != NOBODY;) {
        open_line(output, writer);
    }
}

void dt_output_say(dt_output *output, const dt_buffer *text) {
    if (text->size > 0) {
        break_line(output);
        emit(output, text->data, text->size);
    }
}
