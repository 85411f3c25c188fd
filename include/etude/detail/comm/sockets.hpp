// The little that joining needs to know about addresses.
#pragma once

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "etude/core/error.hpp"

namespace etude::detail {

/// A socket that listens on loopback alone, and its port. With port 0 the kernel chooses. c10d's own would listen on
/// every interface.
inline std::pair<int, int> listen_on_loopback(int port) {
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* general = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  if (::bind(socket, general, length) != 0 || ::listen(socket, SOMAXCONN) != 0 ||
      ::getsockname(socket, general, &length) != 0) {
    const int code = errno;
    ::close(socket);
    throw Error(concat("cannot listen on 127.0.0.1:", port, ": ", std::generic_category().message(code),
                       "; choose another MASTER_PORT"));
  }
  return {socket, ntohs(address.sin_port)};
}

/// The address of this machine on the route to `host`, which the other ranks can then reach too. Nothing is sent.
inline std::string own_address_towards(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(host.c_str(), "9", &wanted, &found); code != 0) {
    throw InputError(concat("cannot find the host '", host, "': ", ::gai_strerror(code), "; check MASTER_ADDR"));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const int socket = ::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    sockaddr_storage own{};
    auto* general = reinterpret_cast<sockaddr*>(&own);
    socklen_t length = sizeof own;
    std::array<char, NI_MAXHOST> text{};
    const bool known = ::connect(socket, found->ai_addr, found->ai_addrlen) == 0 &&
                       ::getsockname(socket, general, &length) == 0 &&
                       ::getnameinfo(general, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
    ::close(socket);
    if (known) {
      return text.data();
    }
  }
  throw InputError("there is no route to the host '" + host + "': check MASTER_ADDR");
}

}  // namespace etude::detail
