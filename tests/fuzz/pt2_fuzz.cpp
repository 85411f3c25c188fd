// An input that starts as a zip does is taken as a file. Changed bytes seldom leave valid JSON, so any other input is a
// list of changes to the values in a good file's JSON.
#include <caffe2/serialize/inline_container.h>

#include "etude/exported/exported_module.hpp"
#include "etude/formats/detail/zip.hpp"
#include "fuzz/fuzz.hpp"

namespace fuzz {

class Pt2Mutator {
 public:
  Pt2Mutator() {
    const etude::detail::InputFile file(ETUDE_SOURCE_DIR "/tests/exported/fixtures/sampler.pt2");
    const etude::detail::ZipDirectory zip(file);
    for (const std::string& name : zip.names_in("")) {
      const std::string bytes = file.read(zip.find(name)->offset, zip.find(name)->bytes, name);
      if (name.ends_with(".json")) {
        parsed_[name] = nlohmann::json::parse(bytes);
      } else if (name.starts_with("data/")) {
        raw_[name] = bytes;
      }
    }
    nlohmann::json& graph = parsed_["models/model.json"]["graph_module"]["graph"];
    graph["tensor_values"] = {{"x", graph["tensor_values"]["x"]}, {"lengths", graph["tensor_values"]["lengths"]}};
    parsed_["extra/etude.json"] = nlohmann::json::parse(
        R"({"version": 1, "outputs": ["a", "b"], "loss": "a", "weight": "b", "stats": ["a"], "min_batch": 1,
            "min_eval_batch": 1})");
    list_places(nlohmann::json::json_pointer());
  }

  /// Each five bytes choose a place, and what comes there: an odd value, or a copy of another place's.
  std::string changed(std::string_view changes) const {
    static const nlohmann::json odd = nlohmann::json::parse(
        R"j([null, true, -1, 0, 1, 2, 64, 4294967296, -9223372036854775808, 18446744073709551615, 1e300, "", ".", "a..b", "Add(Mul(Integer(", "Mul(Integer(0), Symbol('s'))", [], {}, [[]], {"as_none": true}])j");
    nlohmann::json all = parsed_;
    for (; changes.size() >= 5; changes.remove_prefix(5)) {
      const auto& place = places_[etude::detail::number_at<std::uint16_t>(changes) % places_.size()];
      const std::size_t other = etude::detail::number_at<std::uint16_t>(changes, 2);
      if (all.contains(place)) {
        all[place] = changes[4] % 2 == 0 ? odd[other % odd.size()] : parsed_[places_[other % places_.size()]];
      }
    }
    std::string bytes;
    caffe2::serialize::PyTorchStreamWriter archive([&](const void* data, std::size_t size) {
      bytes.append(static_cast<const char*>(data), size);
      return size;
    });
    std::map<std::string, std::string> members = raw_;
    for (const auto& item : all.items()) {
      members[item.key()] = item.value().dump();
    }
    for (const auto& [name, content] : members) {
      archive.writeRecord(name, content.data(), content.size());
    }
    archive.writeEndOfFile();
    return bytes;
  }

 private:
  void list_places(const nlohmann::json::json_pointer& place) {
    if (parsed_[place].is_structured()) {
      for (const auto& item : parsed_[place].items()) {
        places_.push_back(place / item.key());
        list_places(place / item.key());
      }
    }
  }

  nlohmann::json parsed_;
  std::map<std::string, std::string> raw_;
  std::vector<nlohmann::json::json_pointer> places_;
};

}  // namespace fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const fuzz::Pt2Mutator mutator;
  std::string bytes(reinterpret_cast<const char*>(data), size);
  if (!bytes.starts_with("PK")) {
    bytes = mutator.changed(std::string_view(bytes).substr(0, 20));
  }
  try {
    etude::ExportedModule model =
        etude::load_exported(fuzz::file_of(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()));
    model->fused_operators();  // which runs the passes
    model->recompute({"layers.*"});
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}
