// A checkpoint policy with a store of its own: the whole run, from all ranks, in one MessagePack file that each save
// replaces. It suits a small model, and a place that takes one object, such as a row of a database.
#pragma once

#include <algorithm>
#include <cstdint>
#include <etude/core/policy.hpp>
#include <etude/formats/files.hpp>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace example {

inline nlohmann::json to_record(const etude::RunState& state) {
  nlohmann::json tensors = nlohmann::json::array();
  for (const auto& [part, shards] : state.parts) {
    for (const auto& [name, shard] : shards) {
      const torch::Tensor dense = shard.tensor.detach().cpu().contiguous();
      const auto* bytes = static_cast<const std::uint8_t*>(dense.data_ptr());
      nlohmann::json item{
          {"part", part}, {"name", name}, {"dtype", dense.scalar_type()}, {"shape", dense.sizes().vec()}};
      item["bytes"] = nlohmann::json::binary({bytes, bytes + dense.nbytes()});
      if (shard.slice) {  // under a policy that shards
        item["slice"] = {{"shape", shard.slice->shape}, {"begin", shard.slice->begin}};
      }
      tensors.push_back(std::move(item));
    }
  }
  return {{"values", state.values}, {"tensors", std::move(tensors)}};
}

inline etude::RunState from_record(const nlohmann::json& record) {
  etude::RunState state{.values = record.at("values")};
  for (const nlohmann::json& item : record.at("tensors")) {
    etude::TensorShard& shard = state.parts[item.at("part")][item.at("name")];
    shard.tensor =
        torch::empty(item.at("shape").get<std::vector<std::int64_t>>(), item.at("dtype").get<torch::Dtype>());
    const std::vector<std::uint8_t>& bytes = item.at("bytes").get_binary();
    TORCH_CHECK(bytes.size() == shard.tensor.nbytes(), "the checkpoint's tensor ", item.at("name"), " is damaged");
    std::ranges::copy(bytes, static_cast<std::uint8_t*>(shard.tensor.data_ptr()));
    if (item.contains("slice")) {
      shard.slice = {item["slice"].at("shape"), item["slice"].at("begin")};
    }
  }
  return state;
}

/// One call to `fit`. Only rank 0 touches the file, so the ranks need no shared disk.
class SingleFileCheckpointer : public etude::Checkpointer {
 public:
  SingleFileCheckpointer(etude::Run& run, etude::StateAccess state, std::filesystem::path path, std::int64_t interval)
      : run_(run), state_(std::move(state)), ranks_(run.world()), path_(std::move(path)), interval_(interval) {
    nlohmann::json records;
    if (ranks_.rank() == 0 && std::filesystem::exists(path_)) {
      records = nlohmann::json::from_msgpack(std::ifstream(path_, std::ios::binary));
    }
    std::vector<etude::RunState> writers;
    for (const nlohmann::json& record : ranks_.broadcast_object(std::move(records))) {
      writers.push_back(from_record(record));
    }
    if (!writers.empty()) {
      state_.restore(etude::LoadedState(path_, writers), /*allow_changed_data=*/false);
    }
  }

  void save_if_due(etude::SavePoint point, bool requested) override {
    const bool within_epoch = point == etude::SavePoint::update || point == etude::SavePoint::last_update;
    if (within_epoch && !requested && !run_.every(interval_)) {
      return;
    }
    const etude::RunState own = state_.capture();
    std::vector<nlohmann::json> records =
        ranks_.all_gather_object(ranks_.rank() < own.writers ? to_record(own) : nullptr);
    if (ranks_.rank() == 0) {
      records.resize(own.writers);
      std::string bytes;
      nlohmann::json::to_msgpack(records, bytes);
      etude::save_text(path_, bytes);  // a reader sees the old file or the new one
    }
    ranks_.barrier();  // if that has failed, all ranks hear of it here
  }

 private:
  etude::Run& run_;
  etude::StateAccess state_;
  etude::Communicator ranks_;
  std::filesystem::path path_;
  std::int64_t interval_;
};

/// Saves every `interval` updates, after each epoch, on request, and at the end.
struct SingleFileCheckpointPolicy {
  using category = etude::CheckpointCategory;

  std::filesystem::path path;
  std::int64_t interval = 1000;

  std::unique_ptr<etude::Checkpointer> make_checkpointer(etude::Run& run, const etude::StateAccess& state) const {
    return std::make_unique<SingleFileCheckpointer>(run, state, path, interval);
  }
};

}  // namespace example
