/* The process that the user sees when a job spans hosts. mpirun carries the ranks' streams. This
 * passes on its stderr, and ends it once the job is over: it would wait for a host that is gone. */
#include "mpirun.h"
#include "protocol.h"
#include "system.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* What mpirun gets to end the ranks of all hosts. */
static const double GRACE_SECONDS = 3;

static struct {
    pid_t mpirun;
    dt_buffer farewell; /* what a rank's last line starts with */
    dt_buffer held;     /* text that may be the start of that line */
    int status;         /* from that line, or 0 */
    int stop_signal;
    double deadline;
} job;

static void pass_on(size_t size) {
    fwrite(job.held.data, 1, size, stderr);
    memmove(job.held.data, job.held.data + size, job.held.size - size);
    job.held.size -= size;
}

/* After the farewell, mpirun only repeats that the job has failed. */
static void take_text(const char *text, size_t size) {
    if (job.status || job.stop_signal) {
        return;
    }
    dt_append(&job.held, text, size);
    const dt_buffer *farewell = &job.farewell;
    size_t start = 0;
    for (; start < job.held.size; start++) {
        size_t left = job.held.size - start;
        if (!memcmp(job.held.data + start, farewell->data,
                    left < farewell->size ? left : farewell->size)) {
            break;
        }
    }
    pass_on(start);
    if (memchr(job.held.data, '\n', job.held.size)) {
        job.status = (int)strtol(job.held.data + farewell->size, NULL, 10);
        job.deadline = dt_now() + GRACE_SECONDS;
    }
}

/* Returns false when there is nothing to read now. */
static bool read_errors(int *errors) {
    char text[4096];
    ssize_t size = read(*errors, text, sizeof text);
    if (size > 0) {
        take_text(text, (size_t)size);
    } else if (size == 0) {
        close(*errors);
        *errors = -1;
    }
    return size > 0;
}

/* A signal from the terminal has reached mpirun too, and a second would cut its cleaning short. */
static void take_signal(int signals) {
    struct signalfd_siginfo received;
    if (read(signals, &received, sizeof received) <= 0 || received.ssi_signo == SIGCHLD) {
        return;
    }
    if (!job.stop_signal && received.ssi_code != SI_KERNEL) {
        kill(job.mpirun, SIGTERM);
    }
    job.stop_signal = (int)received.ssi_signo;
    job.deadline = fmin(job.deadline, dt_now() + GRACE_SECONDS);
}

/* What the caller ignores, as nohup does SIGHUP, stays ignored. */
static int catch_signals(sigset_t *before) {
    sigset_t watched;
    sigemptyset(&watched);
    signal(SIGCHLD, SIG_DFL);
    const int numbers[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
            sigaddset(&watched, numbers[i]);
        }
    }
    sigprocmask(SIG_BLOCK, &watched, before);
    return signalfd(-1, &watched, SFD_CLOEXEC);
}

/* Returns the pipe that carries its stderr. */
static int start_mpirun(char **mpirun, const char *folder, const sigset_t *mask) {
    int ends[2];
    job.mpirun = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (job.mpirun < 0) {
        dt_die("start mpirun");
    }
    if (job.mpirun == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, mask, NULL);
        dup2(ends[1], STDERR_FILENO);
        setenv(DT_FOLDER_VARIABLE, folder, 1);
        setenv("OMPI_MCA_orte_local_tmpdir_base", folder, 0);
        execvp(mpirun[0], mpirun);
        dt_die("start mpirun, which is a part of Open MPI");
    }
    close(ends[1]);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    return ends[0];
}

/* Returns mpirun's wait status. */
static int relay(int errors, int signals) {
    int status = 0;
    while (waitpid(job.mpirun, &status, WNOHANG) == 0) {
        double left = job.deadline - dt_now();
        if (left <= 0) {
            kill(job.mpirun, SIGKILL);
        }
        struct pollfd events[] = {{signals, POLLIN, 0}, {errors, POLLIN, 0}};
        poll(events, 2, isinf(left) || left <= 0 ? -1 : (int)ceil(1000 * left));
        if (events[0].revents) {
            take_signal(signals);
        }
        if (events[1].revents) {
            read_errors(&errors);
        }
    }
    while (read_errors(&errors)) {
    }
    return status;
}

int dt_relay(char **mpirun) {
    sigset_t mask;
    int signals = catch_signals(&mask);
    if (signals < 0) {
        dt_die("watch for signals");
    }
    const char *folder = dt_make_job_folder((char *[]){NULL});
    pid_t janitor = dt_start_janitor(folder);
    job.deadline = INFINITY;
    dt_append_format(&job.farewell, DT_FAREWELL "%s ", folder);

    int status = relay(start_mpirun(mpirun, folder, &mask), signals);
    kill(janitor, SIGKILL);
    waitpid(janitor, NULL, 0);
    dt_remove_folder(folder);
    if (job.stop_signal) {
        signal(job.stop_signal, SIG_DFL);
        sigprocmask(SIG_SETMASK, &mask, NULL);
        raise(job.stop_signal);
        return 128 + job.stop_signal;
    }
    return job.status ? job.status : status != 0;
}
