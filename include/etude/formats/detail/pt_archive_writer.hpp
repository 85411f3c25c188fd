// Writes the archive of a `.pt` file.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/core/state.hpp"
#include "etude/formats/detail/dtypes.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

/// Writes `{"state_dict": {...}}` a tensor at a time. LibTorch's Pickler would need them all in memory at once.
class PtWriter {
 public:
  explicit PtWriter(const File& file);

  /// Adds the tensor that `read()` gives. Names with the same `identity` are one tied tensor, which is stored once.
  template <class Read>
  void add(const std::string& name, const std::string& identity, const Read& read) {
    if (!written_.contains(identity)) {
      const at::Tensor given = read();
      const DtypeNames& type = dtype_names(&DtypeNames::python, name, given);
      const at::Tensor tensor = in_file_order(given);
      const std::string key = std::to_string(written_.size());
      archive_.writeRecord("data/" + key, tensor.const_data_ptr(), tensor.nbytes());
      written_[identity] = rebuilding(tensor, type, key);
    }
    entries_ += text(name) + written_.at(identity) + "s";
  }

  /// Adds an empty record, which `torch.load` passes over.
  void mark(const std::string& record) { archive_.writeRecord(record, "", 0); }

  void finish();

 private:
  // Pickle's opcodes, as named in formats/pickle.hpp.
  static std::string text(const std::string& value) { return "X" + little_endian<std::uint32_t>(value.size()) + value; }
  static std::string integer(std::int64_t value) { return "\x8a\x08" + little_endian(value); }
  static std::string global(std::string_view module, std::string_view name);
  static std::string tuple(at::IntArrayRef values);
  static std::string rebuilding(const at::Tensor& tensor, const DtypeNames& type, const std::string& key);

  std::exception_ptr failure_;
  caffe2::serialize::PyTorchStreamWriter archive_;
  std::map<std::string, std::string> written_;
  std::string entries_;
};

}  // namespace etude::detail
