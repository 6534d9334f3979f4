/* The parent of one rank: gives it its streams, says how it ended, and kills it with the job. */
#include "protocol.h"
#include "system.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* The command comes in a file because mpirun would act on words such as ":" and "--mca". */
static char **read_command(const char *folder) {
    struct sockaddr_un address = dt_address(folder, DT_COMMAND_NAME);
    FILE *file = fopen(address.sun_path, "re");
    dt_buffer words = {0};
    char *word = NULL;
    do {
        size_t capacity = 0;
        word = NULL;
        if (!file || getdelim(&word, &capacity, '\0', file) < 0) {
            free(word);
            word = NULL;
        }
        dt_append(&words, (const char *)&word, sizeof word);
    } while (word);
    if (words.size == sizeof word) {
        dt_die("read the rank's command");
    }
    fclose(file);
    return (char **)words.data;
}

static _Noreturn void become_rank(const char *folder, int connection, const int *streams,
                                  const char *rank) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dprintf(connection, "rank %s %d", rank, (int)getpid());
    /* Only rank 0 takes stdin. The others keep the empty one that mpirun gave them. */
    for (int stream = strcmp(rank, "0") == 0 ? 0 : 1; stream < DT_STANDARD_STREAMS; stream++) {
        dup2(streams[stream], stream);
    }
    char number[16];
    snprintf(number, sizeof number, "%d", connection);
    setenv(DT_CONNECTION_VARIABLE, number, 1);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    char **command = read_command(folder);
    execvp(command[0], command);
    dt_die("start LuaJIT");
}

/* Returns true when the rank has ended, and false if the supervisor hangs up first. */
static bool watch(pid_t child, int connection, int signals, int *status) {
    for (;;) {
        struct pollfd events[] = {{connection, POLLIN, 0}, {signals, POLLIN, 0}};
        poll(events, 2, -1);
        if (events[0].revents) {
            return false;
        }
        struct signalfd_siginfo received;
        if (events[1].revents && read(signals, &received, sizeof received) > 0 &&
            received.ssi_signo != SIGCHLD) {
            kill(child, (int)received.ssi_signo);
        }
        if (waitpid(child, status, WNOHANG) == child) {
            return true;
        }
    }
}

int dt_keep(const char *folder) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) {
        fputs("dtlua: the mpirun on PATH is not Open MPI's\n", stderr);
        return 1;
    }
    struct sockaddr_un address = dt_address(folder, DT_SOCKET_NAME);
    int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    int streams[DT_STANDARD_STREAMS];
    if (connect(connection, (struct sockaddr *)&address, sizeof address) != 0 ||
        !dt_receive_streams(connection, streams)) {
        dt_die("reach the process that started the job");
    }

    sigset_t watched;
    sigemptyset(&watched);
    const int numbers[] = {SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGPIPE, SIGUSR1, SIGUSR2};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        sigaddset(&watched, numbers[i]);
    }
    sigprocmask(SIG_BLOCK, &watched, NULL);
    int signals = signalfd(-1, &watched, SFD_CLOEXEC);
    pid_t child = signals < 0 ? -1 : fork();
    if (child < 0) {
        dt_die("start a rank");
    }
    if (child == 0) {
        become_rank(folder, connection, streams, rank);
    }
    setpgid(child, child);

    int status = 0;
    if (watch(child, connection, signals, &status)) {
        dprintf(connection, "ended %d", status);
        if (status == 0) {
            return 0;
        }
        /* mpirun would end the job in its own way, so it must not learn of the failure. */
        poll(&(struct pollfd){connection, POLLIN, 0}, 1, -1);
    }
    kill(-child, SIGKILL);
    waitpid(child, NULL, 0);
    /* If the supervisor was killed, the rank may have made files since the janitor's visit. */
    dt_remove_folder(folder);
    return 1;
}
