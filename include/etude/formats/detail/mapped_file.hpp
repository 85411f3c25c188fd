// Maps a file into memory.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <memory>

#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// Maps the file's bytes from `offset` on, so that a machine's ranks share the pages. With PROT_WRITE, a write changes
/// only this process's copy of that page.
inline std::shared_ptr<char> map_file(const InputFile& file, std::uint64_t offset, int protection) {
  const std::uint64_t from = offset - (offset % ::sysconf(_SC_PAGESIZE));
  const std::size_t bytes = file.size() - from;
  void* start = ::mmap(nullptr, bytes, protection, MAP_PRIVATE, file.descriptor(), static_cast<off_t>(from));
  if (start == MAP_FAILED) {
    throw Error(concat("cannot map ", file.path().string(), " into memory: ", std::generic_category().message(errno),
                       "; set index_dir to a folder on another file system"));
  }
  return {static_cast<char*>(start) + (offset - from), [=](char* /*first*/) { ::munmap(start, bytes); }};
}

}  // namespace etude::detail
