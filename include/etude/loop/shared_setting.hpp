// A setting of the whole process that several runs may need at once.
#pragma once

#include <mutex>
#include <optional>

namespace etude::detail {

/// `Setting` changes the process in its constructor, and changes it back in its destructor. Runs end in any order, so
/// the first holder makes the Setting, and the last destroys it.
template <class Setting>
class SharedSetting {
 public:
  SharedSetting() {
    const std::scoped_lock lock(mutex);
    if (holders == 0) {
      setting.emplace();
    }
    ++holders;
  }
  SharedSetting(const SharedSetting&) = delete;
  SharedSetting& operator=(const SharedSetting&) = delete;

  ~SharedSetting() {
    const std::scoped_lock lock(mutex);
    if (--holders == 0) {
      setting.reset();
    }
  }

 private:
  static inline std::mutex mutex;
  static inline int holders = 0;
  static inline std::optional<Setting> setting;
};

}  // namespace etude::detail
