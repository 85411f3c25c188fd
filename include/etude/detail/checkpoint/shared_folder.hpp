// Checks that all ranks see the same folder.
#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "etude/detail/checkpoint/history.hpp"
#include "etude/detail/core/stopwatch.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// Collective. Rank 0 writes a random word into the folder, and the others have to read it there.
inline void require_shared_folder(const std::filesystem::path& folder, const Communicator& communicator) {
  if (communicator.size() == 1) {
    return;
  }
  const std::filesystem::path path = folder / ".shared";
  std::string word = random_id();
  if (communicator.rank() == 0) {
    save_text(path, word);
  }
  word = communicator.broadcast_object(word, Topic::checkpoint);
  std::string seen;
  // A network file system may go on saying for a while that a file is not there.
  for (const Stopwatch watch; !std::getline(std::ifstream(path), seen) || seen != word;) {
    if (watch.seconds() > 5) {
      throw InputError(concat("rank ", communicator.rank(), " does not see the ", folder.string(), " that rank 0 ",
                              "sees: give all ranks one folder, on a file system that their machines share"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace etude::detail
