/* The process that the user sees: it runs the job, shows its output, and decides how it ends. */
#include "mpirun.h"
#include "outcome.h"
#include "output.h"
#include "protocol.h"
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* After a failure, the other ranks have this long to print what precedes it, or to fail alike. */
static const double GRACE_SECONDS = 0.6;
/* How long the ranks of a failed job get to write its trace. */
static const double TRACE_SECONDS = 60;
/* How long to wait for killed processes to go. */
static const double REAP_SECONDS = 0.5;

enum {
    NONE = -1
};

typedef struct keeper {
    int connection; /* NONE once closed */
    int rank;       /* NONE until it has said */
    pid_t group;    /* the rank's process, which leads the group of those that it starts */
} keeper;

static struct {
    int ranks;
    const char *folder;
    pid_t janitor; /* 0 once it has ended */
    int listener;
    pid_t mpirun; /* 0 once it has ended */
    int mpirun_status;
    int mpirun_log;
    keeper *keepers; /* in the order in which they connected */
    int connected;
    dt_outcome *outcomes; /* by rank */
    int first_failure;
    double deadline;
    dt_output outputs[2]; /* stdout and stderr, or one for both if they are the same file */
    int output_count;
} job;

/* ---- Signals ---- */

static int wake_pipe[2];
static volatile sig_atomic_t stop_signal;
static volatile sig_atomic_t suspend_requested;

static void on_signal(int number) {
    int saved = errno;
    if (number == SIGTSTP) {
        suspend_requested = 1;
    } else if (number == SIGALRM) {
        dt_output_abandoned = 1;
        alarm(1);
    } else if (number != SIGCHLD && !stop_signal) {
        /* The alarm keeps a reader that has stalled from holding up the end of the job. */
        stop_signal = number;
        alarm(1);
    }
    ssize_t ignored = write(wake_pipe[1], "", 1);
    (void)ignored;
    errno = saved;
}

static void catch_signals(void) {
    if (pipe2(wake_pipe, O_CLOEXEC | O_NONBLOCK) != 0) {
        dt_die("make a pipe");
    }
    const int numbers[] = {SIGCHLD, SIGALRM, SIGINT,  SIGTERM, SIGHUP,
                           SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction before;
        sigaction(numbers[i], NULL, &before);
        /* What the caller ignores, as nohup does SIGHUP, stays ignored. */
        if (before.sa_handler != SIG_IGN || numbers[i] == SIGCHLD || numbers[i] == SIGALRM) {
            sigaction(numbers[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
        }
    }
    signal(SIGPIPE, SIG_IGN);
}

static void signal_ranks(int number) {
    for (int i = 0; i < job.connected; i++) {
        if (job.keepers[i].rank != NONE && job.keepers[i].connection != NONE) {
            kill(-job.keepers[i].group, number);
        }
    }
}

/* Ctrl-Z stops the ranks too, until the shell continues this process. */
static void suspend(void) {
    suspend_requested = 0;
    signal_ranks(SIGSTOP);
    raise(SIGSTOP);
    signal_ranks(SIGCONT);
}

/* ---- Hearing from the ranks ---- */

static int keeper_of_group(pid_t group) {
    for (int i = 0; i < job.connected; i++) {
        if (job.keepers[i].rank != NONE && job.keepers[i].group == group) {
            return i;
        }
    }
    return NONE;
}

static void read_packets(keeper *from) {
    static char packet[DT_MAX_PACKET + 1];
    while (from->connection != NONE) {
        ssize_t size = recv(from->connection, packet, DT_MAX_PACKET, MSG_DONTWAIT);
        if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
            return;
        }
        if (size > 0) {
            packet[size] = '\0';
        } else {
            close(from->connection);
            from->connection = NONE;
        }
        if (from->rank == NONE) {
            if (size > 0 && strncmp(packet, "rank ", strlen("rank ")) == 0) {
                char *rest = NULL;
                long rank = strtol(packet + strlen("rank "), &rest, 10);
                from->group = (pid_t)strtol(rest, NULL, 10);
                from->rank = rank >= 0 && rank < job.ranks && from->group > 1 ? (int)rank : NONE;
            }
            continue;
        }
        dt_outcome *outcome = &job.outcomes[from->rank];
        if (size > 0) {
            dt_outcome_record(outcome, packet, (size_t)size);
        } else {
            dt_outcome_disconnect(outcome);
        }
        if (job.first_failure == NONE && dt_outcome_failed(outcome)) {
            job.first_failure = from->rank;
            job.deadline = dt_now() + GRACE_SECONDS;
        }
    }
}

/* A process counts as the rank that started it. One that has gone before it can be traced counts as
 * an extra writer. */
static int writer_of(pid_t process) {
    int found = keeper_of_group(process);
    if (found != NONE) {
        return found;
    }
    /* A rank names itself before it writes anything, but that may not have been read yet. */
    for (int i = 0; i < job.connected; i++) {
        if (job.keepers[i].rank == NONE) {
            read_packets(&job.keepers[i]);
        }
    }
    found = keeper_of_group(process);
    found = found != NONE ? found : keeper_of_group(getpgid(process));
    return found != NONE ? found : job.ranks;
}

static void accept_keepers(void) {
    while (job.connected < job.ranks) {
        int connection = accept4(job.listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0) {
            if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
                dt_die("accept a connection from a rank");
            }
            return;
        }
        const int streams[] = {STDIN_FILENO, job.outputs[0].entrance,
                               job.outputs[job.output_count - 1].entrance};
        dt_send_streams(connection, streams);
        job.keepers[job.connected++] = (keeper){.connection = connection, .rank = NONE};
    }
}

/* Collects the children that have ended. Returns whether any is left. */
static bool reap(void) {
    for (;;) {
        int status = 0;
        pid_t process = waitpid(-1, &status, WNOHANG);
        if (process <= 0) {
            return process == 0;
        }
        if (process == job.mpirun) {
            job.mpirun = 0;
            job.mpirun_status = status;
        } else if (process == job.janitor) {
            job.janitor = 0;
        }
    }
}

/* ---- The life of the job ---- */

static bool same_file(int first, int second) {
    struct stat one;
    struct stat other;
    return fstat(first, &one) == 0 && fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
           one.st_ino == other.st_ino;
}

static void start(int ranks, char **mpirun, char **command) {
    job.ranks = ranks;
    job.keepers = dt_allocate((size_t)ranks, sizeof *job.keepers);
    job.outcomes = dt_allocate((size_t)ranks, sizeof *job.outcomes);
    job.first_failure = NONE;
    job.deadline = INFINITY;
    catch_signals();
    job.folder = dt_make_job_folder(command);
    job.janitor = dt_start_janitor(job.folder);
    job.output_count = same_file(STDOUT_FILENO, STDERR_FILENO) ? 1 : 2;
    for (int i = 0; i < job.output_count; i++) {
        dt_output_open(&job.outputs[i], STDOUT_FILENO + i, ranks + 1);
    }
    /* Keepers that outlive mpirun become children of this process, which can then wait for them. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    struct sockaddr_un address = dt_address(job.folder, DT_SOCKET_NAME);
    job.listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (bind(job.listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        listen(job.listener, ranks) != 0) {
        dt_die("listen for the ranks");
    }
    job.mpirun_log = memfd_create("mpirun", MFD_CLOEXEC);
    job.mpirun = job.mpirun_log < 0 ? -1 : dt_start_mpirun(mpirun, job.folder, job.mpirun_log);
    if (job.mpirun < 0) {
        dt_die("start mpirun");
    }
}

static int write_error(void) {
    return job.outputs[0].error ? job.outputs[0].error : job.outputs[1].error;
}

static bool is_over(void) {
    if (stop_signal || write_error() || job.mpirun == 0 || dt_now() >= job.deadline) {
        return true;
    }
    bool any_running = false;
    for (int rank = 0; rank < job.ranks; rank++) {
        any_running |= job.outcomes[rank].fate == DT_RUNNING;
    }
    return job.first_failure != NONE && !any_running;
}

static void wait_for_event(struct pollfd *events, double until) {
    nfds_t count = 0;
    events[count++] = (struct pollfd){wake_pipe[0], POLLIN, 0};
    events[count++] = (struct pollfd){job.connected < job.ranks ? job.listener : NONE, POLLIN, 0};
    for (int i = 0; i < job.output_count; i++) {
        events[count++] = (struct pollfd){job.outputs[i].source, POLLIN, 0};
    }
    for (int i = 0; i < job.connected; i++) {
        events[count++] = (struct pollfd){job.keepers[i].connection, POLLIN, 0};
    }
    poll(events, count, isinf(until) ? -1 : (int)ceil(1000 * fmax(0, until - dt_now())));
    char wakes[64];
    while (events[0].revents && read(wake_pipe[0], wakes, sizeof wakes) > 0) {
    }
}

static void run(void) {
    struct pollfd *events = dt_allocate((size_t)job.ranks + 4, sizeof *events);
    for (;;) {
        /* Reaping comes first, so that all that was said before mpirun ended is heard. */
        reap();
        accept_keepers();
        for (int i = 0; i < job.connected; i++) {
            read_packets(&job.keepers[i]);
        }
        double until = INFINITY;
        for (int i = 0; i < job.output_count; i++) {
            until = fmin(until, dt_output_pump(&job.outputs[i], writer_of));
        }
        if (is_over()) {
            break;
        }
        if (suspend_requested) {
            suspend();
        }
        wait_for_event(events, fmin(until, job.deadline));
    }
    free(events);
}

static bool succeeded(void) {
    for (int rank = 0; rank < job.ranks; rank++) {
        if (job.outcomes[rank].fate != DT_DONE || !job.outcomes[rank].ended) {
            return false;
        }
    }
    return job.mpirun == 0 && job.mpirun_status == 0;
}

/* The ranks that could be sent the signal. */
static int signal_living(int number) {
    int count = 0;
    for (int i = 0; i < job.connected; i++) {
        const keeper *own = &job.keepers[i];
        count += own->rank != NONE && own->connection != NONE && !job.outcomes[own->rank].ended &&
                 kill(own->group, number) == 0;
    }
    return count;
}

/* Under --trace, SIGTERM ends a rank only once the file is written (runtime/comm/postmortem.h). */
static void await_trace(void) {
    const char *trace = getenv("DTLUA_TRACE");
    if (!trace || !*trace) {
        return;
    }
    signal_living(SIGCONT);
    int living = signal_living(SIGTERM);
    double deadline = dt_now() + TRACE_SECONDS;
    while (living > 0 && signal_living(0) == living && dt_now() < deadline) {
        poll(NULL, 0, 5);
    }
}

static void kill_job(void) {
    await_trace();
    if (job.mpirun > 0) {
        kill(job.mpirun, SIGKILL);
    }
    signal_ranks(SIGKILL);
    close(job.listener);
    for (int i = 0; i < job.connected; i++) {
        if (job.keepers[i].connection != NONE) {
            close(job.keepers[i].connection);
            job.keepers[i].connection = NONE;
        }
    }
    double deadline = dt_now() + REAP_SECONDS;
    while (reap() && dt_now() < deadline) {
        poll(NULL, 0, 1);
    }
}

static void append_mpirun_log(dt_buffer *text) {
    char data[4096];
    lseek(job.mpirun_log, 0, SEEK_SET);
    for (ssize_t size; (size = read(job.mpirun_log, data, sizeof data)) > 0;) {
        dt_append(text, data, (size_t)size);
    }
}

/* Says what went wrong, if anything did, and returns the exit status. mpirun is heard only when no
 * rank has a better explanation. */
static int conclude(bool success) {
    dt_buffer text = {0};
    int status = 1;
    if (job.first_failure != NONE) {
        dt_outcome_explain(job.outcomes, job.ranks, job.first_failure, &text);
        status = job.outcomes[job.first_failure].status;
    } else if (write_error()) {
        fprintf(stderr, "dtlua: cannot write the job's output: %s\n", strerror(write_error()));
    } else {
        append_mpirun_log(&text);
        if (success) {
            status = 0;
        } else if (text.size == 0) {
            dt_append_format(&text, "dtlua: mpirun ended before the job did\n");
        }
    }
    dt_output_say(&job.outputs[job.output_count - 1], &text);
    free(text.data);
    return status;
}

int dt_supervise(int ranks, char **mpirun, char **command) {
    start(ranks, mpirun, command);
    run();
    bool success = succeeded();
    if (job.janitor > 0) {
        kill(job.janitor, SIGKILL);
        waitpid(job.janitor, NULL, 0);
    }
    if (!success) {
        kill_job();
    }
    dt_remove_folder(job.folder);
    for (int i = 0; i < job.output_count; i++) {
        dt_output_finish(&job.outputs[i], writer_of);
    }
    /* A shell stops its loop or script only if the command died of the signal. */
    int fatal = stop_signal ? stop_signal : write_error() == EPIPE ? SIGPIPE : 0;
    if (fatal) {
        signal(fatal, SIG_DFL);
        raise(fatal);
        return 128 + fatal;
    }
    return conclude(success);
}
