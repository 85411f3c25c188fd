// Writes weights for Python's `torch.load`.
#pragma once

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include <cstddef>
#include <exception>
#include <filesystem>
#include <string>

#include "etude/core/state.hpp"
#include "etude/formats/files.hpp"

namespace etude {
namespace detail {

/// A tensor on the CPU that fills its storage, so that writing the storage writes nothing else.
inline at::Tensor compact(const at::Tensor& tensor) {
  const at::Tensor host = tensor.detach().cpu().contiguous();
  return host.storage().nbytes() == host.nbytes() ? host : host.clone();
}

inline void write_pt(const File& file, const NamedTensors& tensors) {
  c10::Dict<std::string, at::Tensor> weights;
  for (const auto& [name, tensor] : tensors) {
    weights.insert(name, compact(tensor));
  }
  c10::Dict<std::string, c10::Dict<std::string, at::Tensor>> content;
  content.insert("state_dict", weights);

  // With its containers tagged, as by torch::pickle_save, the file would be refused under weights_only.
  std::string program;
  torch::jit::Pickler pickler([&](const char* bytes, std::size_t size) { program.append(bytes, size); }, nullptr,
                              nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(content);
  pickler.stop();

  // The archive cannot take an exception or a short write without aborting in its destructor.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, std::size_t size) {
    try {
      if (!failure) {
        file.write({static_cast<const char*>(bytes), size});
      }
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return size;
  });
  archive.writeRecord("data.pkl", program.data(), program.size());
  std::size_t number = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    archive.writeRecord(concat("data/", number++), tensor.storage().data(), tensor.storage().nbytes());
  }
  archive.writeEndOfFile();
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace detail

/// Writes `{"state_dict": tensors}` as a file that `torch.load(weights_only=True)` opens. It is whole or absent.
inline void save_pt(const std::filesystem::path& path, const NamedTensors& tensors) {
  detail::replace_file(path, [&](const detail::File& file) { detail::write_pt(file, tensors); });
}

}  // namespace etude
