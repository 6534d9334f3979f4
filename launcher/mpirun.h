/* Starts mpirun, with everything that it writes to disk kept in the job's folder. */
#ifndef DT_LAUNCHER_MPIRUN_H
#define DT_LAUNCHER_MPIRUN_H

#include <sys/types.h>

/* Makes the job's folder, and puts the ranks' command in it. */
const char *dt_make_job_folder(char **command);

/* Starts a process that removes the folder once this process and mpirun are both gone, in case this
 * one is killed before it can do so. Call it before opening anything that must close on exit. */
pid_t dt_start_janitor(const char *folder);

/* Runs `mpirun` with a keeper as its program. What it prints goes to the descriptor `log`. */
pid_t dt_start_mpirun(char **mpirun, const char *folder, int log);

#endif
