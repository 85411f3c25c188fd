// Finds the weights in a file from Python's `torch.save`, and the tensors in one from `torch.jit.save`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/formats/detail/dtypes.hpp"
#include "etude/formats/detail/pickle.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/detail/zip.hpp"

namespace etude::detail {

/// The weights are under one of the usual keys of a training checkpoint, or else are the file's own dict. Dicts within
/// them give dotted names.
class PtReader {
 public:
  static TensorIndex index_of(const InputFile& file) {
    PtReader reader(file);
    file.read(0, 2, "the start") == "PK" ? reader.read_archive() : reader.read_stream();
    if (reader.index_.empty()) {
      file.fail("it holds no dict of tensors. For a whole model or a TorchScript module, save its state_dict()");
    }
    return std::move(reader.index_);
  }

  /// A tensor in a TorchScript file, under one of its names.
  struct ScriptTensor {
    std::string name{};
    StoredTensor stored{};
    /// For a tensor that is quantized, the place in the file of its scale, a big-endian double. Its zero point is 0.
    std::optional<std::uint64_t> scale{};
  };

  /// The tensors in the module's attributes, and then those among its code's constants.
  static std::vector<ScriptTensor> script_tensors_of(const InputFile& file) {
    PtReader reader(file);
    reader.zip_.emplace(file);
    reader.require_little_endian();
    std::vector<ScriptTensor> tensors;
    reader.read_script_record("data", tensors);
    reader.read_script_record("constants", tensors);
    return tensors;
  }

 private:
  using Kind = Pickled::Kind;
  using Items = std::span<Pickled* const>;

  static constexpr std::size_t kMaxNameBytes = std::size_t{64} << 20U;
  static constexpr std::size_t kMaxScriptTensors = 100'000;

  struct Storage {
    std::string key;
    at::ScalarType dtype;
  };

  explicit PtReader(const InputFile& file) : file_(file) {}

  void read_archive() {
    const ZipDirectory& zip = zip_.emplace(file_);
    const std::optional<Region> program = zip.find("data.pkl");
    if (!program) {
      file_.fail("it is a zip archive, but not one from torch.save: check the path");
    }
    require_little_endian();
    Unpickler pickle(file_, program->offset, program->offset + program->bytes);
    collect(unwrapped(pickle.load()), "", 0);
  }

  void require_little_endian() const {
    if (const auto order = zip_->find("byteorder"); order && order->bytes != std::string_view("little").size()) {
      file_.fail("it was saved on a big-endian machine: load and save it again in Python");
    }
  }

  /// Follows attributes, lists and dicts in their order. A module that has several names gets its first name.
  void read_script_record(const std::string& record, std::vector<ScriptTensor>& tensors) {
    const std::optional<Region> region = zip_->find(record + ".pkl");
    if (!region) {
      file_.fail("it is a zip archive, but no TorchScript module: name a file that torch.jit.save has written");
    }
    folder_ = record + "/";
    Unpickler pickle(file_, region->offset, region->offset + region->bytes);
    std::set<const Pickled*> seen;
    std::vector<std::pair<const Pickled*, std::string>> pending{{&pickle.load(), record == "data" ? "" : record}};
    while (!pending.empty()) {
      const auto [object, name] = pending.back();
      pending.pop_back();
      if (object->kind == Kind::call && object->items[0]->text.starts_with("torch._utils._rebuild_")) {
        file_.expect(tensors.size() < kMaxScriptTensors, "the list of its tensors");
        tensors.push_back(script_tensor_of(object->items[0]->text, object->items[1]->items, name));
      } else if (seen.insert(object).second) {
        push_parts(*object, name, pending);
      }
    }
  }

  /// A quantized tensor has (scheme, scale, zero point) after its strides.
  ScriptTensor script_tensor_of(const std::string& function, Items arguments, const std::string& name) const {
    const std::string what = "the tensor '" + name + "'";
    if (function.starts_with("torch._utils._rebuild_tensor")) {
      return {name, tensor_of(arguments, /*names_dtype=*/function.ends_with("_v3"), what)};
    }
    const Items scheme = function.ends_with("_qtensor") && arguments.size() > 4 ? Items(arguments[4]->items) : Items();
    if (scheme.size() != 3 || scheme[1]->kind != Kind::real || scheme[2]->kind != Kind::integer ||
        scheme[2]->number != 0 || storage_of(*arguments[0], what).dtype != at::kChar) {
      file_.fail(what + " is sparse, or quantized in another way than quantize_dynamic's default: convert into the " +
                 "module in floating point, and quantize the result");
    }
    return {name, tensor_of(arguments, /*names_dtype=*/false, what), scheme[1]->number};
  }

  void push_parts(const Pickled& object, const std::string& name,
                  std::vector<std::pair<const Pickled*, std::string>>& pending) {
    const auto push = [&](const Pickled* part, const std::string& key) {
      if (part != nullptr && (part->kind == Kind::call || !part->items.empty() || !part->entries.empty())) {
        pending.emplace_back(part, name + (name.empty() || key.empty() ? "" : ".") + key);
        name_bytes_ += pending.back().second.size() + 64;
        file_.expect(name_bytes_ < kMaxNameBytes, "the nesting of its objects");
      }
    };
    push(object.state, "");
    for (std::size_t i = object.entries.size(); i > 0; i -= 2) {
      const Pickled& key = *object.entries[i - 2];
      push(object.entries[i - 1], key.kind == Kind::integer ? std::to_string(key.number) : key.text);
    }
    for (std::size_t i = object.items.size(); i-- > 0;) {
      push(object.items[i], object.kind == Kind::sequence ? std::to_string(i) : "");
    }
  }

  /// The format before PyTorch 1.6: three pickles of preamble, the object, the storages' keys, and then the storages.
  void read_stream() {
    Unpickler pickle(file_, 0, file_.size());
    for (int preamble = 0; preamble < 3; ++preamble) {
      pickle.load();
    }
    const Pickled& root = pickle.load();
    const Pickled& keys = pickle.load();
    std::map<std::string, at::ScalarType> dtypes;
    for (const Pickled& object : pickle.objects()) {
      if (object.kind == Kind::persistent && object.items[0]->kind == Kind::sequence) {
        const Storage storage = storage_of(object, "a storage");
        dtypes[storage.key] = storage.dtype;
      }
    }
    std::uint64_t offset = pickle.position();
    for (const Pickled* key : keys.items) {
      const auto count = number_at<std::uint64_t>(file_.read(offset, 8, "a storage"));
      file_.expect(dtypes.contains(key->text) && count <= kMaxElements, "a storage");
      const Region region{offset + 8, count * at::elementSize(dtypes.at(key->text))};
      file_.expect_range(region.offset, region.bytes, "a storage");
      streamed_[key->text] = region;
      offset = region.offset + region.bytes;
    }
    collect(unwrapped(root), "", 0);
  }

  static const Pickled& unwrapped(const Pickled& root) {
    const Pickled* weights = &root;
    for (const std::string_view key : {"state_dict", "model_state_dict", "model", "module"}) {
      const auto& entries = weights->entries;
      for (std::size_t i = 0; i < entries.size(); i += 2) {
        if (entries[i]->text == key && !entries[i + 1]->entries.empty()) {
          weights = entries[i + 1];
        }
      }
    }
    return *weights;
  }

  void collect(const Pickled& dict, const std::string& prefix, int depth) {
    for (std::size_t i = 0; i < dict.entries.size(); i += 2) {
      const Pickled& key = *dict.entries[i];
      const std::string name = prefix + (key.kind == Kind::integer ? std::to_string(key.number) : key.text);
      // Dicts that hold each other could otherwise make any number of names.
      name_bytes_ += name.size() + 64;
      file_.expect(depth < 32 && name_bytes_ < kMaxNameBytes, "the nesting of its dicts");
      if (const Pickled& value = *dict.entries[i + 1]; value.kind == Kind::call && value.entries.empty()) {
        add_call(*value.items[0], value.items[1]->items, name, 0);
      } else {
        collect(value, name + ".", depth + 1);
      }
    }
  }

  void add_call(const Pickled& callee, Items arguments, const std::string& name, int depth) {
    const std::string& function = callee.text;
    if (!function.starts_with("torch._utils._rebuild_") && !function.starts_with("torch._tensor._rebuild_")) {
      return;
    }
    const std::string what = "the tensor '" + name + "'";
    file_.expect(depth < 4 && arguments.size() >= 3, what);
    if (function.starts_with("torch._utils._rebuild_parameter")) {
      file_.expect(arguments[0]->kind == Kind::call, what);
      add_call(*arguments[0]->items[0], arguments[0]->items[1]->items, name, depth + 1);
    } else if (function.starts_with("torch._tensor._rebuild_from_type")) {
      add_call(*arguments[0], arguments[2]->items, name, depth + 1);
    } else if (function.starts_with("torch._utils._rebuild_tensor")) {
      index_[name] = tensor_of(arguments, /*names_dtype=*/function.ends_with("_v3"), what);
    } else {
      file_.fail(what + " is sparse, quantized or without data (" + function + "): save it as a plain tensor");
    }
  }

  /// The arguments are the storage, the offset, the shape, the strides, two for autograd, perhaps a dtype, and flags.
  StoredTensor tensor_of(Items arguments, bool names_dtype, const std::string& what) const {
    const std::size_t flags = names_dtype ? 7 : 6;
    file_.expect(arguments.size() >= (names_dtype ? 7 : 4) && arguments[1]->kind == Kind::integer, what);
    if (arguments.size() > flags && !arguments[flags]->entries.empty()) {
      file_.fail(what + " is a conjugate or negative view: save a .clone() of it");
    }
    const Storage storage = storage_of(*arguments[0], what);
    StoredTensor stored{.dtype = names_dtype ? dtype_of(&DtypeNames::python, *arguments[6], what) : storage.dtype,
                        .shape = numbers_of(*arguments[2], what),
                        .strides = numbers_of(*arguments[3], what)};
    const Region region = region_of(storage.key, what);
    const std::optional<std::uint64_t> extent = extent_of(stored.shape, stored.strides);
    const std::uint64_t first = extent == 0U ? 0 : arguments[1]->number;
    const std::size_t width = at::elementSize(stored.dtype);
    file_.expect(extent && first <= kMaxElements && (first + *extent) * width <= region.bytes, what);
    stored.offset = region.offset + (first * width);
    stored.bytes = *extent * width;
    return stored;
  }

  /// The id is ("storage", its class, its key, its device, its length), in the old format with a view after them.
  Storage storage_of(const Pickled& object, const std::string& what) const {
    file_.expect(object.kind == Kind::persistent && object.items[0]->items.size() >= 5, what);
    const Items id = object.items[0]->items;
    file_.expect(id[2]->text.size() <= 256 && (id.size() == 5 || id[5]->items.empty()), what);
    if (id[1]->text == "torch.QInt8Storage") {
      return {id[2]->text, at::kChar};
    }
    const bool untyped = id[1]->text == "torch.storage.UntypedStorage";
    return {id[2]->text, untyped ? at::kByte : dtype_of(&DtypeNames::storage, *id[1], what)};
  }

  Region region_of(const std::string& key, const std::string& what) const {
    const std::optional<Region> region = zip_ ? zip_->find(folder_ + key) : std::nullopt;
    file_.expect(region || streamed_.contains(key), what);
    return region ? *region : streamed_.at(key);
  }

  at::ScalarType dtype_of(std::string_view DtypeNames::* format, const Pickled& global, const std::string& what) const {
    const DtypeNames* type = dtype_called(format, std::string_view(global.text).substr(global.text.rfind('.') + 1));
    if (type == nullptr) {
      file_.fail(what + " has the type " + global.text + ", which etude cannot read: convert it");
    }
    return type->dtype;
  }

  Shape numbers_of(const Pickled& tuple, const std::string& what) const {
    file_.expect(tuple.kind == Kind::sequence && tuple.items.size() <= kMaxDimensions, what);
    Shape numbers;
    for (const Pickled* item : tuple.items) {
      file_.expect(item->kind == Kind::integer, what);
      numbers.push_back(item->number);
    }
    return numbers;
  }

  const InputFile& file_;
  std::optional<ZipDirectory> zip_;
  std::string folder_ = "data/";  // of the storages
  std::map<std::string, Region> streamed_;
  std::size_t name_bytes_ = 0;
  TensorIndex index_;
};

}  // namespace etude::detail
