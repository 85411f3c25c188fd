// A flat buffer whose memory can come and go while views of it stay valid.
#pragma once

#include <torch/types.h>

#include <cstdint>

namespace etude::detail {

class FlatBuffer {
 public:
  FlatBuffer() = default;
  FlatBuffer(std::int64_t length, const at::TensorOptions& options) : whole_(at::empty({length}, options)) {}

  /// Views may be taken only while the memory is present.
  const at::Tensor& whole() const { return whole_; }
  bool present() const { return storage()->nbytes() > 0; }

  /// The content is arbitrary.
  void allocate() const {
    if (!present()) {
      storage()->set_data_ptr_noswap(storage()->allocator()->allocate(whole_.nbytes()));
      storage()->set_nbytes(whole_.nbytes());
    }
  }

  void release() const {
    storage()->set_data_ptr_noswap(c10::DataPtr(nullptr, storage()->device()));
    storage()->set_nbytes(0);
  }

  c10::StorageImpl* storage() const { return whole_.storage().unsafeGetStorageImpl(); }

 private:
  at::Tensor whole_;
};

}  // namespace etude::detail
