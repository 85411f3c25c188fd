// Writes the archive of a `.pt` file.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include <cstddef>
#include <cstdint>
#include <exception>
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
  explicit PtWriter(const File& file)
      : archive_([this, &file](const void* bytes, std::size_t size) {
          // The archive cannot take an exception or a short write without aborting in its destructor.
          try {
            if (!failure_) {
              file.write({static_cast<const char*>(bytes), size});
            }
          } catch (const Error&) {
            failure_ = std::current_exception();
          }
          return size;
        }) {}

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

  void finish() {
    const std::string program = "\x80\x02}" + text("state_dict") + "}" + entries_ + "s.";
    archive_.writeRecord("data.pkl", program.data(), program.size());
    archive_.writeEndOfFile();
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

 private:
  // Pickle's opcodes, as named in pickle.hpp.
  static std::string text(const std::string& value) { return "X" + little_endian<std::uint32_t>(value.size()) + value; }
  static std::string integer(std::int64_t value) { return "\x8a\x08" + little_endian(value); }
  static std::string global(std::string_view module, std::string_view name) {
    return concat("c", module, "\n", name, "\n");
  }

  static std::string tuple(at::IntArrayRef values) {
    std::string program = "(";
    for (const std::int64_t value : values) {
      program += integer(value);
    }
    return program + "t";
  }

  /// The newer types have no storage class, and name their dtype apart.
  static std::string rebuilding(const at::Tensor& tensor, const DtypeNames& type, const std::string& key) {
    const bool typed = !type.storage.empty();
    const std::string storage =
        "(" + text("storage") + (typed ? global("torch", type.storage) : global("torch.storage", "UntypedStorage")) +
        text(key) + text("cpu") + integer(tensor.numel() * (typed ? 1 : tensor.element_size())) + "tQ";
    return global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3") + "(" + storage + integer(0) +
           tuple(tensor.sizes()) + tuple(tensor.strides()) + "\x89" + global("collections", "OrderedDict") + ")R" +
           (typed ? "" : global("torch", type.python)) + "tR";
  }

  std::exception_ptr failure_;
  caffe2::serialize::PyTorchStreamWriter archive_;
  std::map<std::string, std::string> written_;
  std::string entries_;
};

}  // namespace etude::detail
