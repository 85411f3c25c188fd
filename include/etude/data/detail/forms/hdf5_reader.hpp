// The definition for etude/data/hdf5.hpp.
#pragma once

#include <hdf5.h>

#include <array>
#include <memory>
#include <mutex>
#include <string>

#include "etude/data/hdf5.hpp"

namespace etude {

namespace detail {

/// While it lives, this thread alone uses HDF5, which is seldom built for threads, and HDF5 prints no errors.
class Hdf5Scope {
 public:
  Hdf5Scope() : lock_(mutex_) {
    H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_);
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  }
  ~Hdf5Scope() { H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_); }

 private:
  static inline std::recursive_mutex mutex_;
  std::scoped_lock<std::recursive_mutex> lock_;
  H5E_auto2_t printer_ = nullptr;
  void* printer_data_ = nullptr;
};

/// An open object of any kind; `id` is negative if opening has failed.
struct Hdf5Handle {
  explicit Hdf5Handle(hid_t opened) : id(opened) {}
  Hdf5Handle(const Hdf5Handle&) = delete;
  Hdf5Handle& operator=(const Hdf5Handle&) = delete;
  ~Hdf5Handle() {
    const Hdf5Scope scope;
    H5Idec_ref(id);
  }

  hid_t id;
};

inline RawMatrix find_in_hdf5(hid_t file, const std::string& path, const std::string& key) {
  const Hdf5Scope scope;
  // A link may lead into another file, where the offset would mean something else.
  H5L_info_t link{};
  const bool own = H5Lget_info(file, key.c_str(), &link, H5P_DEFAULT) >= 0 && link.type == H5L_TYPE_HARD;
  const Hdf5Handle matrix(own ? H5Dopen2(file, key.c_str(), H5P_DEFAULT) : -1);
  if (matrix.id < 0) {
    throw InputError("'" + key + "' is not in " + path + ": compute the features again");
  }
  const Hdf5Handle type(H5Dget_type(matrix.id));
  const Hdf5Handle space(H5Dget_space(matrix.id));
  const haddr_t offset = H5Dget_offset(matrix.id);
  std::array<hsize_t, 2> shape{};
  if (offset == HADDR_UNDEF || H5Tequal(type.id, H5T_IEEE_F32LE) <= 0 || H5Sget_simple_extent_ndims(space.id) != 2 ||
      H5Sget_simple_extent_dims(space.id, shape.data(), nullptr) < 0 || shape[0] == 0) {
    throw InputError("'" + key + "' in " + path + " is not an fp32 matrix in one piece. Convert the features with " +
                     "`lhotse copy-feats -t numpy_files CUTS.jsonl.gz NEW_CUTS.jsonl.gz NEW_FOLDER`");
  }
  return {offset, shape[0], shape[1]};
}

}  // namespace detail

inline Hdf5Lookup open_hdf5(const std::filesystem::path& path) {
  const detail::Hdf5Scope scope;
  const auto file = std::make_shared<const detail::Hdf5Handle>(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT));
  if (file->id < 0) {
    throw InputError("cannot open " + path.string() + " as an HDF5 file: check the path, or copy it again");
  }
  return [file, path](const std::string& key) { return detail::find_in_hdf5(file->id, path, key); };
}

}  // namespace etude
