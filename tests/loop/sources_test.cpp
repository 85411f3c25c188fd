// The kinds of data source that the trainer takes.
#include <forward_list>
#include <list>

#include "support/testing.hpp"

namespace testing {
namespace {

/// Has no size, and writes each batch over the one before.
struct Overwriting {
  std::vector<Batch> batches;
  std::vector<std::int64_t> epochs{};

  struct Iterator {
    const Overwriting* source;
    std::size_t index;
    Batch scratch;

    const Batch& operator*() const { return scratch; }
    bool operator!=(std::nullptr_t) const { return index < source->batches.size(); }
    void operator++() {
      if (++index < source->batches.size()) {
        scratch.x.copy_(source->batches[index].x);
        scratch.y.copy_(source->batches[index].y);
      }
    }
  };

  void set_epoch(std::int64_t epoch) { epochs.push_back(epoch); }
  Iterator begin() const { return {this, 0, {batches[0].x.clone(), batches[0].y.clone()}}; }
  static std::nullptr_t end() { return nullptr; }
};

struct Rows : torch::data::Dataset<Rows> {
  explicit Rows(Batch rows) : all(std::move(rows)) {}
  torch::data::Example<> get(std::size_t index) override {
    return {all.x[static_cast<std::int64_t>(index)], all.y[static_cast<std::int64_t>(index)]};
  }
  std::optional<std::size_t> size() const override { return all.size(); }
  Batch all;
};

TEST_CASE("a list, a bare iterator and a torch::data loader train as a vector does") {
  const std::vector<Batch> batches = make_batches({4, 4, 4, 4, 4, 4, 4});
  const etude::FitOptions options{.accum_grad = 2, .max_update = 5};
  const auto truth = make_net({.dropout = 0.3});
  Rig{}.fit(truth, options, batches);

  const auto net = make_net({.dropout = 0.3});
  SECTION("list") { Rig{}.fit(net, options, std::list(batches.begin(), batches.end())); }
  SECTION("iterator") {
    Overwriting source{batches};
    etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, on_cpu()}.fit(source, options);
    CHECK(source.epochs == std::vector<std::int64_t>{0, 1});
  }
  SECTION("torch::data, again after a run that left it in mid-epoch") {
    const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
        Rows(joined(batches)).map(torch::data::transforms::Stack<>()), torch::data::DataLoaderOptions(4).workers(2));
    const auto step = [](auto& module, const torch::data::Example<>& rows) {
      return module->forward({rows.data, rows.target});
    };
    for (const auto& model : {make_net(), net}) {
      etude::Trainer trainer{etude::with_loss(model, step), etude::Sgd{}, etude::ConstantLr{}, on_cpu()};
      CHECK(trainer.fit(loader, options).utterances == 36);
    }
  }
  CHECK(gap(snapshot(net), snapshot(truth)) == 0);
}

TEST_CASE("empty data is refused, before training where that can be known") {
  const auto dial = std::make_shared<Dial>();
  const std::vector<Reading> none;
  CHECK_THAT(refusal_of([&] { Rig{}.fit(dial, {}, none); }), ContainsSubstring("training data has no batches"));
  CHECK_THAT(refusal_of([&] { Rig{}.fit(dial, {}, std::vector<Reading>(2), none); }),
             ContainsSubstring("validation data has no batches"));
  CHECK(dial->value() == 0);
  CHECK_THAT(refusal_of([&] { Rig{}.fit(dial, {}, std::forward_list<Reading>()); }), ContainsSubstring("in epoch 1"));
}

struct Foreign {
  Tensor value;
};
Foreign to_device(const Foreign& batch, torch::Device device) { return {batch.value.to(device)}; }

struct InPlace {
  Tensor value;
  void to(torch::Device device) { value = value.to(device); }
};

struct WithSpeaker : etude::SpeechBatch {
  std::string speaker;
};

struct WithLabels : etude::SpeechBatch {
  Tensor labels;
};
WithLabels to_device(const WithLabels& batch, torch::Device device) {
  return {batch.to(device), batch.labels.to(device)};
}

struct Unpacking {
  Tensor value;
  std::vector<Tensor> to(torch::Device device) const { return {value.to(device)}; }
};

TEST_CASE("a batch that inherits its `to` reaches the device, and one whose `to` gives something else is refused") {
  const etude::Padded padded = etude::pad({torch::ones({3, 2})});
  const etude::SpeechBatch speech{{"a"}, padded, padded};
  const WithSpeaker moved = etude::to_device(WithSpeaker{speech, "ann"}, torch::kMeta);
  CHECK(moved.speech.values.is_meta());
  CHECK(moved.text.lengths.is_meta());
  CHECK(moved.speaker == "ann");

  const WithLabels labelled = etude::to_device(WithLabels{speech, torch::ones({1})}, torch::kMeta);
  CHECK(labelled.speech.values.is_meta());
  CHECK(labelled.labels.is_meta());

  CHECK(etude::to_device(Unpacking{padded.values}, torch::kCPU).value.is_same(padded.values));
  CHECK_THAT(error_of([&] { etude::to_device(Unpacking{padded.values}, torch::kMeta); }),
             ContainsSubstring("make it return the batch"));
}

TEST_CASE("a batch reaches its device by a member, by an overload, or as standard containers") {
  const Tensor one = torch::ones({1});
  const std::tuple batch{std::map<std::string, Tensor>{{"x", one}, {"undefined", Tensor()}},
                         std::vector{std::pair(Foreign{one}, std::optional(InPlace{one}))}, std::string("text"),
                         std::array{one, one}};
  const auto [map, pairs, text, array] = etude::to_device(batch, torch::kMeta);
  CHECK(map.at("x").is_meta());
  CHECK(pairs[0].first.value.is_meta());
  CHECK(pairs[0].second.value().value.is_meta());
  CHECK(array[1].is_meta());
  CHECK(text == "text");
  CHECK(std::get<0>(batch).at("x").is_cpu());
}

}  // namespace
}  // namespace testing
