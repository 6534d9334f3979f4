/* Sending and receiving notes, over an MPI communicator of their own. */
#include "comm/watchdog/notes.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/world_mpi.h"

typedef struct outgoing_note {
    struct outgoing_note *next;
    MPI_Request request;
    dt_note *note;
} outgoing_note;

static MPI_Comm channel = MPI_COMM_NULL;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for the outbox */
static outgoing_note *outbox;

/* Open MPI connects two ranks at their first message, and aborts if it cannot. That message must
 * not be the note which says that a host has been cut off. */
static dt_status connect_to_coordinator(void) {
    if (dt_world.rank > 0) {
        return dt_mpi(MPI_Ssend(NULL, 0, MPI_BYTE, 0, 0, channel));
    }
    for (int rank = 1; rank < dt_world.size; rank++) {
        DT_TRY(dt_mpi(MPI_Recv(NULL, 0, MPI_BYTE, rank, 0, channel, MPI_STATUS_IGNORE)));
    }
    return DT_OK;
}

dt_status dt_notes_open(bool *opened) {
    DT_TRY(dt_comm_open_thread_channel(&channel));
    *opened = channel != MPI_COMM_NULL;
    return *opened ? connect_to_coordinator() : DT_OK;
}

dt_status dt_notes_gather_hosts(char *hosts) {
    char host[DT_MAX_HOST] = "";
    gethostname(host, sizeof host - 1);
    return dt_mpi(
        MPI_Allgather(host, sizeof host, MPI_CHAR, hosts, sizeof host, MPI_CHAR, channel));
}

void dt_note_send(int rank, const dt_note *head, const void *body, size_t bytes) {
    outgoing_note *sent = malloc(sizeof *sent + sizeof *head + bytes);
    if (!sent) {
        return;
    }
    sent->note = memcpy(sent + 1, head, sizeof *head);
    if (bytes > 0) {
        memcpy(sent->note->body, body, bytes);
    }
    if (MPI_Isend(sent->note, (int)(sizeof *head + bytes), MPI_BYTE, rank, 0, channel,
                  &sent->request) != MPI_SUCCESS) {
        free(sent);
        return;
    }
    pthread_mutex_lock(&lock);
    sent->next = outbox;
    outbox = sent;
    pthread_mutex_unlock(&lock);
}

void dt_notes_free_sent(void) {
    pthread_mutex_lock(&lock);
    for (outgoing_note **link = &outbox; *link;) {
        outgoing_note *sent = *link;
        int done = 0;
        MPI_Test(&sent->request, &done, MPI_STATUS_IGNORE);
        if (done) {
            *link = sent->next;
            free(sent);
        } else {
            link = &sent->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

dt_note *dt_note_receive(int *rank) {
    int found = 0;
    int bytes;
    MPI_Status status;
    /* A probe that finds nothing moves MPI along, and only the next one sees the result. */
    for (int attempt = 0; attempt < 2 && !found; attempt++) {
        MPI_Iprobe(MPI_ANY_SOURCE, 0, channel, &found, &status);
    }
    if (!found || MPI_Get_count(&status, MPI_BYTE, &bytes) != MPI_SUCCESS) {
        return NULL;
    }
    dt_note *note = malloc((size_t)bytes);
    bool received = note && MPI_Recv(note, bytes, MPI_BYTE, status.MPI_SOURCE, 0, channel,
                                     MPI_STATUS_IGNORE) == MPI_SUCCESS;
    if (!received) {
        free(note);
        return NULL;
    }
    *rank = status.MPI_SOURCE;
    return note;
}
