// The little that joining needs to know about addresses.
#pragma once

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <memory>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "etude/core/detail/stopwatch.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// A pod's name resolves only once the pod runs, so this goes on trying, as c10d does. `variable` has given the name.
inline Addresses resolve_host(const std::string& host, int port, const char* variable, double timeout,
                              decltype(&::getaddrinfo) look_up = ::getaddrinfo) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const Stopwatch watch;
  while (const int code = look_up(host.c_str(), std::to_string(port).c_str(), &wanted, &found)) {
    if (watch.seconds() >= timeout) {
      throw InputError(concat("cannot find the host '", host, "'", timeout > 0 ? concat(" within ", timeout, " s") : "",
                              ": ", ::gai_strerror(code), "; check ", variable));
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(watch.seconds(), 0.01, 2.0)));
  }
  return {found, ::freeaddrinfo};
}

/// A socket's own address and port.
inline std::pair<std::string, int> name_of_socket(int socket) {
  sockaddr_storage own{};
  auto* general = reinterpret_cast<sockaddr*>(&own);
  socklen_t length = sizeof own;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getsockname(socket, general, &length) != 0 ||
      ::getnameinfo(general, length, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), std::stoi(port.data())};
}

/// A socket that listens on this address alone, and its port. With port 0 the kernel chooses. c10d's own socket would
/// listen on every interface.
inline std::pair<int, int> listen_on(const std::string& address, int port) {
  const Addresses own = resolve_host(address, port, "ETUDE_LISTEN_ADDR", 0);
  const int socket = ::socket(own->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket, own->ai_addr, own->ai_addrlen) != 0 || ::listen(socket, SOMAXCONN) != 0) {
    const int code = errno;
    ::close(socket);
    throw Error(concat("cannot listen on ", address, ":", port, ": ", std::generic_category().message(code),
                       code == EADDRNOTAVAIL ? "; set ETUDE_LISTEN_ADDR to an address of this machine"
                                             : "; choose another MASTER_PORT"));
  }
  return {socket, name_of_socket(socket).second};
}

/// The address of this machine on the route to `host`, which the other ranks can then reach too. Nothing is sent.
inline std::string own_address_towards(const std::string& host, double timeout) {
  const Addresses addresses = resolve_host(host, 9, "MASTER_ADDR", timeout);
  for (const addrinfo* one = addresses.get(); one != nullptr; one = one->ai_next) {
    const int socket = ::socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const std::string own = ::connect(socket, one->ai_addr, one->ai_addrlen) == 0 ? name_of_socket(socket).first : "";
    ::close(socket);
    if (!own.empty()) {
      return own;
    }
  }
  throw InputError("there is no route to the host '" + host + "': check MASTER_ADDR");
}

}  // namespace etude::detail
