/* What the processes of a job say to each other.
 *
 *     supervisor -> mpirun -> one keeper per rank -> the rank
 *
 * They meet in a folder that only the user can enter. A keeper reads the rank's command from a file
 * there, connects to the supervisor's packet socket, and is sent one packet that carries the rank's
 * stdin, stdout and stderr. The rank inherits the connection. From then on each packet goes to the
 * supervisor, and is a word, a space and a text:
 *
 *     rank RANK PID              keeper: the rank has started, and leads process group PID
 *     done                       rank: the script has ended well
 *     error MESSAGE\0CALLERS     rank: the script has raised an error
 *     exit STATUS MESSAGE        rank: the script has given os.exit a status other than 0
 *     ended WAIT_STATUS          keeper: the rank's process is gone
 *
 * A rank that has reported a failure waits, so that MPI has nothing to complain about. When the
 * supervisor hangs up or dies, each keeper kills its rank. The rank's side of this is in
 * lua/dtlua/cli/report.lua.
 *
 * A job that spans hosts has no keepers:
 *
 *     relay -> mpirun -> the ranks
 *
 * The first rank to fail writes its message to stderr, and then a line that the relay takes out:
 * DT_FAREWELL, the job's folder as DT_FOLDER_VARIABLE gives it, a space and the exit status. */
#ifndef DT_LAUNCHER_PROTOCOL_H
#define DT_LAUNCHER_PROTOCOL_H

#define DT_SOCKET_NAME "socket"
#define DT_COMMAND_NAME "command" /* the words of the command, each ended by a NUL */
#define DT_CONNECTION_VARIABLE "DTLUA_SUPERVISOR_FD"
#define DT_KEEPER_FLAG "--keep"
#define DT_RELAY_FLAG "--relay"
#define DT_FOLDER_VARIABLE "DTLUA_JOB_FOLDER"
#define DT_FAREWELL "\036"

enum {
    DT_STANDARD_STREAMS = 3,
    DT_MAX_PACKET = 65536
};

/* The three roles of the program. Each returns its exit status. */
int dt_supervise(int ranks, char **mpirun, char **command);
int dt_keep(const char *folder);
int dt_relay(char **mpirun);

#endif
