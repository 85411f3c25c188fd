// The definitions for etude/formats/pt_writer.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/dtypes.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/pt_writer.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE PtWriter::PtWriter(const File& file)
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

ETUDE_INLINE void PtWriter::finish() {
  const std::string program = "\x80\x02}" + text("state_dict") + "}" + entries_ + "s.";
  archive_.writeRecord("data.pkl", program.data(), program.size());
  archive_.writeEndOfFile();
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

ETUDE_INLINE std::string PtWriter::global(std::string_view module, std::string_view name) {
  return concat("c", module, "\n", name, "\n");
}

ETUDE_INLINE std::string PtWriter::tuple(at::IntArrayRef values) {
  std::string program = "(";
  for (const std::int64_t value : values) {
    program += integer(value);
  }
  return program + "t";
}

/// The newer types have no storage class, and name their dtype apart.
ETUDE_INLINE std::string PtWriter::rebuilding(const at::Tensor& tensor, const DtypeNames& type,
                                              const std::string& key) {
  const bool typed = !type.storage.empty();
  const std::string storage =
      "(" + text("storage") + (typed ? global("torch", type.storage) : global("torch.storage", "UntypedStorage")) +
      text(key) + text("cpu") + integer(tensor.numel() * (typed ? 1 : tensor.element_size())) + "tQ";
  return global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3") + "(" + storage + integer(0) +
         tuple(tensor.sizes()) + tuple(tensor.strides()) + "\x89" + global("collections", "OrderedDict") + ")R" +
         (typed ? "" : global("torch", type.python)) + "tR";
}

}  // namespace detail

ETUDE_INLINE void save_pt(const std::filesystem::path& path, const NamedTensors& tensors) {
  detail::replace_file(path, [&](const detail::File& file) {
    detail::PtWriter writer(file);
    for (const auto& entry : tensors) {
      writer.add(entry.first, detail::concat(entry.second.unsafeGetTensorImpl()), [&] { return entry.second; });
    }
    writer.finish();
  });
}

}  // namespace etude
