// Changes the working folder for a while.
#pragma once

#include "support/testing.hpp"

namespace testing {

class WorkingFolder {
 public:
  explicit WorkingFolder(const fs::path& path) { fs::current_path(path); }
  WorkingFolder(const WorkingFolder&) = delete;
  WorkingFolder& operator=(const WorkingFolder&) = delete;
  ~WorkingFolder() {
    std::error_code code;
    fs::current_path(before_, code);
  }

 private:
  fs::path before_ = fs::current_path();
};

}  // namespace testing
