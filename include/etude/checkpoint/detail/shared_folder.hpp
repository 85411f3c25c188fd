// How the ranks share a run's folder: rank 0 works in the folder, and all must see it.
#pragma once

#include <dirent.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include "etude/checkpoint/detail/history.hpp"
#include "etude/core/detail/stopwatch.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// Collective. Returns once `ready(patience)` holds on all ranks.
inline void wait_for_all(const Communicator& communicator,
                         const std::function<bool(std::chrono::milliseconds)>& ready) {
  while (!communicator.all_reduce_and(ready(std::chrono::milliseconds(100)), Topic::checkpoint)) {
  }
}

/// Collective. Rank 0's work may take longer than ranks wait for each other, so the ranks keep exchanging meanwhile.
template <class Work>
void run_on_rank_zero(const Communicator& communicator, const Work& work) {
  std::future<void> done = communicator.rank() == 0 ? std::async(std::launch::async, work) : std::future<void>();
  wait_for_all(communicator,
               [&](auto patience) { return !done.valid() || done.wait_for(patience) == std::future_status::ready; });
  if (done.valid()) {
    done.get();
  }
}

/// NFS remembers that a name was not there, until it sees that the folder above has changed. Opening the folder above
/// makes NFS look again.
inline void refresh_folders_down_to(const std::filesystem::path& folder) {
  std::filesystem::path above;
  for (const std::filesystem::path& part : folder) {
    if (DIR* listing = ::opendir((above /= part).c_str())) {
      ::closedir(listing);
    }
  }
}

/// Collective. Rank 0 writes a random word into the folder, and the others have to read it there.
inline void require_shared_folder(const std::filesystem::path& given, const Communicator& communicator) {
  if (communicator.size() == 1) {
    return;
  }
  const std::filesystem::path folder = std::filesystem::absolute(given);
  std::string word = random_id();
  if (communicator.rank() == 0) {
    save_text(folder / ".shared", word);
  }
  word = communicator.broadcast_object(word, Topic::checkpoint);
  // NFS's cache lasts 60 s by default. A rank that was given another path is much more likely to be mistaken.
  const std::size_t path_hash = std::hash<std::string>()(folder);
  const bool same_path = communicator.broadcast_object(path_hash, Topic::checkpoint) == path_hash;
  const double patience = std::min(same_path ? 70.0 : 5.0, backend_of(communicator.world())->timeout() / 2);
  std::string seen;
  for (const Stopwatch watch; !std::getline(std::ifstream(folder / ".shared"), seen) || seen != word;) {
    if (watch.seconds() > patience) {
      throw InputError(concat("rank ", communicator.rank(), " does not see the ", given.string(), " that rank 0 ",
                              "sees: give all ranks one folder, on a file system that their machines share"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    refresh_folders_down_to(folder);
  }
}

}  // namespace etude::detail
