// c10d's key-value store, through which ranks find each other.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

#include "etude/parallel/detail/comm/sockets.hpp"

namespace etude::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

inline std::chrono::milliseconds as_duration(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

inline StorePtr under(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

inline void put(const StorePtr& store, const std::string& key, const std::string& text) {
  store->set(key, std::vector<std::uint8_t>(text.begin(), text.end()));
}

/// Does not wait for the key to be set.
inline std::optional<std::string> peek(const StorePtr& store, const std::string& key) {
  if (!store->check({key})) {
    return std::nullopt;
  }
  const std::vector<std::uint8_t> bytes = store->get(key);
  return std::string(bytes.begin(), bytes.end());
}

inline constexpr const char* kListenAdvice =
    ". If MASTER_ADDR means loopback on rank 0, as in some Kubernetes jobs, set ETUDE_LISTEN_ADDR there to the address "
    "by which the other ranks know it";

/// A server listens on its address alone if that is loopback, or with `only_there`. Port 0 asks for a free one.
inline c10::intrusive_ptr<c10d::TCPStore> open_store(const std::string& address, int port, bool serve, double timeout,
                                                     bool only_there = false) {
  c10d::TCPStoreOptions options;
  options.isServer = serve;
  options.waitWorkers = false;
  options.timeout = as_duration(timeout);
  options.useLibUV = false;  // not every build has libuv
  if (serve && (only_there || address == "127.0.0.1" || address == "localhost")) {
    std::tie(options.masterListenFd, port) = listen_on(address == "localhost" ? "127.0.0.1" : address, port);
  }
  options.port = static_cast<std::uint16_t>(port);
  try {
    return c10::make_intrusive<c10d::TCPStore>(address, options);
  } catch (const c10::Error& error) {
    throw Error(concat("cannot ", serve ? "serve" : "reach", " the ranks' store at ", address, ":", port, " (",
                       message_of(error), "): check that rank 0 has started, and MASTER_ADDR and MASTER_PORT",
                       serve ? ". Jobs that share a machine need a port each" : kListenAdvice));
  }
}

}  // namespace etude::detail
