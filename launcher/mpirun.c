/* Starts mpirun, with everything that it writes to disk kept in the job's folder. */
#include "mpirun.h"

#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Where Open MPI 4 and 5 put their session and shared-memory files. With all of them in one folder,
 * the job can be killed outright and still leave nothing behind. */
static const char *const FOLDER_VARIABLES[] = {
    "OMPI_MCA_orte_tmpdir_base",         "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory", "OMPI_MCA_osc_rdma_backing_directory",
    "PRTE_MCA_prte_tmpdir_base",
};

static const char *make_folder(void) {
    static char folder[80]; /* leaves room for a file's name in a socket address */
    const char *parents[] = {"/dev/shm", getenv("TMPDIR"), "/tmp"};
    for (size_t i = 0; i < sizeof parents / sizeof *parents; i++) {
        if (parents[i] &&
            snprintf(folder, sizeof folder, "%s/dtlua.XXXXXX", parents[i]) < (int)sizeof folder &&
            mkdtemp(folder)) {
            return folder;
        }
    }
    dt_die("make a folder in /dev/shm, $TMPDIR or /tmp");
}

const char *dt_make_job_folder(char **command) {
    const char *folder = make_folder();
    struct sockaddr_un address = dt_address(folder, DT_COMMAND_NAME);
    FILE *file = fopen(address.sun_path, "we");
    for (char **word = command; file && *word; word++) {
        fwrite(*word, 1, strlen(*word) + 1, file);
    }
    if (!file || ferror(file) || fclose(file) != 0) {
        int error = errno;
        dt_remove_folder(folder);
        errno = error;
        dt_die("write the job's command to its folder");
    }
    return folder;
}

pid_t dt_start_janitor(const char *folder) {
    /* Nothing is written to the pipe. mpirun inherits its open end. */
    int ends[2];
    pid_t process = pipe(ends) == 0 ? fork() : -1;
    if (process < 0) {
        dt_remove_folder(folder);
        dt_die("start a process");
    }
    if (process == 0) {
        setsid();
        for (int stream = 0; stream < DT_STANDARD_STREAMS; stream++) {
            close(stream);
        }
        close(ends[1]);
        char byte;
        while (read(ends[0], &byte, 1) < 0 && errno == EINTR) {
        }
        dt_remove_folder(folder);
        _exit(0);
    }
    close(ends[0]);
    return process;
}

static _Noreturn void become_mpirun(char **mpirun, const char *folder, int log) {
    /* In a session of its own it does not see Ctrl-C, which is the supervisor's to handle. */
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGPIPE, SIG_DFL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    for (size_t i = 0; i < sizeof FOLDER_VARIABLES / sizeof *FOLDER_VARIABLES; i++) {
        setenv(FOLDER_VARIABLES[i], folder, 0);
    }

    static char self[PATH_MAX];
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) {
        dt_die("read /proc/self/exe");
    }
    const char *keeper[] = {self, DT_KEEPER_FLAG, folder, NULL};
    dt_buffer words = {0};
    for (char **word = mpirun; *word; word++) {
        dt_append(&words, (const char *)word, sizeof *word);
    }
    dt_append(&words, (const char *)keeper, sizeof keeper);
    char **command = (char **)words.data;
    execvp(command[0], command);
    dt_die("start mpirun, which is a part of Open MPI");
}

pid_t dt_start_mpirun(char **mpirun, const char *folder, int log) {
    pid_t process = fork();
    if (process == 0) {
        become_mpirun(mpirun, folder, log);
    }
    return process;
}
