// How an exported model is loaded and copied.
#pragma once

#include <ATen/Device.h>

#include <optional>
#include <string>
#include <vector>

namespace etude {

/// The options of `load_exported`.
struct ExportedOptions {
  /// Operators of your own that the file may call, as "library::name". The program must have registered them.
  std::vector<std::string> custom_operators{};
  /// Lets a size of 1 into a file from plain `torch.export.save` whose range starts at 2. The export has assumed that
  /// no size is 1, so the result is wrong if the model branches on that.
  bool allow_size_one = false;
};

namespace detail {

struct CopyOptions {
  bool shares = false;
  std::optional<at::Device> device{};
};

}  // namespace detail

}  // namespace etude
