/* Ordered messages between the members of a communicator, over local sockets. */
#include "wire.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "emulation.h"

namespace emulation {
namespace {

struct Frame {
    uint64_t channel, bytes;
};

int poller = -1;

/* In the abstract namespace, so that nothing is left behind. */
sockaddr_un address_of(const std::string &name, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", name.c_str(), rank);
    return address;
}

int new_socket() {
    int made = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made < 0) {
        fault("cannot make a socket: %s", strerror(errno));
    }
    return made;
}

void watch(Peer &peer, int change) {
    epoll_event event = {EPOLLIN | (peer.outgoing.empty() ? 0U : EPOLLOUT), {&peer}};
    epoll_ctl(poller, change, peer.socket, &event);
}

void adopt(Peer &peer, int socket) {
    peer.socket = socket;
    watch(peer, EPOLL_CTL_ADD);
}

void *serve(void *) {
    for (;;) {
        pollfd ready = {poller, POLLIN, 0};
        poll(&ready, 1, -1);
        Entry entry;
        serve_peers();
    }
}

} // namespace

void Peer::post(Channel channel, const std::string &message) {
    Frame frame = {static_cast<uint64_t>(channel), message.size()};
    if (socket >= 0) {
        outgoing.append(reinterpret_cast<const char *>(&frame), sizeof frame).append(message);
        flush();
        if (!outgoing.empty()) {
            watch(*this, EPOLL_CTL_MOD);
        }
    }
}

void Peer::flush() {
    while (written < outgoing.size()) {
        ssize_t sent = send(socket, &outgoing[written], outgoing.size() - written, MSG_NOSIGNAL);
        if (sent < 0 && errno == EAGAIN) {
            return;
        }
        written = sent < 0 ? outgoing.size() : written + sent;
    }
    outgoing.clear();
    written = 0;
}

/* A peer that has gone just falls silent, which is the worst that NCCL does. */
void Peer::receive() {
    static char buffer[1 << 16];
    ssize_t got;
    do {
        got = recv(socket, buffer, sizeof buffer, 0);
        incoming.append(buffer, std::max<ssize_t>(got, 0));
    } while (got == sizeof buffer);
    if (got == 0 || (got < 0 && errno != EAGAIN)) {
        close();
    }
    size_t at = 0;
    for (Frame frame; incoming.size() - at >= sizeof frame; at += sizeof frame + frame.bytes) {
        memcpy(&frame, &incoming[at], sizeof frame);
        if (incoming.size() - at - sizeof frame < frame.bytes) {
            break;
        }
        inbox[frame.channel].emplace_back(incoming, at + sizeof frame, frame.bytes);
    }
    incoming.erase(0, at);
}

void Peer::close() {
    if (socket >= 0) {
        epoll_ctl(poller, EPOLL_CTL_DEL, socket, nullptr);
        ::close(socket);
    }
    socket = -1;
    outgoing.clear();
    written = 0;
}

bool Wire::open() {
    start_serving();
    listener = new_socket();
    sockaddr_un address = address_of(name, rank);
    return bind(listener, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0 &&
           listen(listener, SOMAXCONN) == 0;
}

/* Each rank calls the lower ones, and says who it is. */
bool Wire::connect() {
    for (int lower = 0; lower < rank; lower++) {
        if (peers[lower].socket < 0 && peers[lower].inbox[greetings].empty()) {
            int made = new_socket();
            sockaddr_un address = address_of(name, lower);
            if (::connect(made, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0) {
                send(made, &rank, sizeof rank, MSG_NOSIGNAL);
                adopt(peers[lower], made);
            } else {
                ::close(made);
            }
        }
    }
    for (int made;
         (made = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        strangers.push_back(made);
    }
    auto is_adopted = [this](int stranger) {
        unsigned higher = 0;
        if (recv(stranger, &higher, sizeof rank, 0) != sizeof rank) {
            return false;
        }
        if (higher >= peers.size()) {
            fault("ncclCommInitRank: ranks disagree on the size of a communicator");
        }
        adopt(peers[higher], stranger);
        return true;
    };
    strangers.erase(std::remove_if(strangers.begin(), strangers.end(), is_adopted),
                    strangers.end());
    return std::all_of(peers.begin(), peers.end(), [this](const Peer &peer) {
        return &peer == &peers[rank] || peer.socket >= 0 || !peer.inbox[greetings].empty();
    });
}

void Wire::post(int peer, Channel channel, const std::string &message) {
    if (peer == rank) {
        peers[rank].inbox[channel].push_back(message);
    } else {
        peers[peer].post(channel, message);
    }
}

bool Wire::has_mail() const {
    return std::any_of(peers.begin(), peers.end(), [](const Peer &peer) {
        return peer.inbox[collectives].size() + peer.inbox[sends].size() +
               peer.inbox[receives].size();
    });
}

bool Wire::is_flushed() const {
    return std::all_of(peers.begin(), peers.end(),
                       [](const Peer &peer) { return peer.outgoing.empty(); });
}

void Wire::close() {
    for (Peer &peer : peers) {
        peer.close();
    }
    strangers.push_back(listener);
    for (int socket : strangers) {
        ::close(socket);
    }
    strangers.clear();
    listener = -1;
}

void move_messages() {
    epoll_event events[16];
    int ready = poller < 0 ? 0 : epoll_wait(poller, events, std::size(events), 0);
    for (int i = 0; i < ready; i++) {
        Peer &peer = *static_cast<Peer *>(events[i].data.ptr);
        if (events[i].events & EPOLLOUT) {
            peer.flush();
            watch(peer, EPOLL_CTL_MOD);
        }
        if (events[i].events & ~EPOLLOUT) {
            peer.receive();
        }
    }
}

void start_serving() {
    if (poller >= 0) {
        return;
    }
    poller = epoll_create1(EPOLL_CLOEXEC);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (poller < 0 || pthread_create(&thread, nullptr, serve, nullptr) != 0) {
        fault("cannot start the thread that serves other ranks");
    }
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

} // namespace emulation
