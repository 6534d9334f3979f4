/* Ordered messages between the members of a communicator, over local sockets.
 *
 * A GPU serves its peers whatever its host is doing, so a thread of our own must be able to send
 * and receive. The runtime starts MPI for one thread only, and not at all on one rank. */
#ifndef DT_EMULATION_WIRE_H
#define DT_EMULATION_WIRE_H

#include <deque>
#include <string>
#include <vector>

namespace emulation {

enum Channel {
    greetings,
    openings, /* of the channels below, at their first use */
    collectives,
    sends,
    receives,
    channel_count
};

/* This rank's end of a connection. No call blocks. */
struct Peer {
    int socket = -1;
    std::deque<std::string> inbox[channel_count];
    std::string incoming, outgoing;
    size_t written = 0;
    bool opened[channel_count] = {};

    void post(Channel channel, const std::string &message);
    void flush();
    void receive();
    void close();
};

/* The members that share a name. A rank's messages to itself arrive at once. */
struct Wire {
    std::string name;
    int rank;
    std::vector<Peer> peers;
    int listener = -1;
    std::vector<int> strangers; /* accepted sockets that have yet to say their rank */

    /* Fails if that rank is taken. */
    bool open();

    /* Makes the connections that can be made now, and says whether all are made. */
    bool connect();

    void post(int peer, Channel channel, const std::string &message);
    bool has_mail() const;
    bool is_flushed() const;
    void close();
};

/* Reads and writes what the sockets allow. */
void move_messages();

/* Starts the thread that calls serve_peers whenever a socket is ready. */
void start_serving();

} // namespace emulation

#endif
