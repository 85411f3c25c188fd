// The kinds of data source that the trainer takes.
#include <forward_list>
#include <list>

#include "support/saving.hpp"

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

/// Its batches come forwards or backwards, and a resume gives it the stored run's direction.
struct Reversible {
  mutable bool backwards = false;
  std::vector<Batch> forward_order = make_batches({2, 3, 4, 5});
  std::vector<Batch> backward_order{forward_order.rbegin(), forward_order.rend()};
  mutable std::vector<etude::Facts> restored{};

  auto begin() const { return (backwards ? backward_order : forward_order).begin(); }
  auto end() const { return (backwards ? backward_order : forward_order).end(); }
  etude::Facts fingerprint() const { return {{"direction", backwards ? "backwards" : "forwards"}}; }
  std::vector<etude::Reject> rejects() const {
    return std::vector<etude::Reject>(backwards ? 1 : 0, {"u99", "too long"});
  }
  void restore_order(const etude::Facts& saved) const {
    restored.push_back(saved);
    backwards = saved.at("direction") == "backwards";
  }
};

TEST_CASE("on a resume, a source may go back to the stored run's order of batches") {
  const TempDir dir;
  const int wrapper = GENERATE(0, 1, 2);
  const auto train = [&](const std::string& run, std::int64_t max_update, const Reversible& data,
                         const Reversible& valid) {
    SavingRig rig{.saving = {.dir = dir / run}};
    const etude::FitOptions options{.max_update = max_update};
    if (wrapper == 0) {
      return rig.fit(make_net(), options, data, valid);
    }
    const auto wrapped = [&](const Reversible& source) {
      return wrapper == 1 ? etude::per_rank(source) : etude::strided(source);
    };
    return rig.fit(make_net(), options, wrapped(data), etude::named("dev", wrapped(valid)));
  };
  const Reversible stored{.backwards = true};
  train("unbroken", 7, stored, Reversible{});
  train("broken", 2, stored, Reversible{});
  CHECK(stored.restored.empty());
  for (const std::int64_t max_update : {5, 7}) {  // the second resume reads a checkpoint that the first resume saved
    const Reversible data;
    const Reversible valid{.backwards = true};
    CHECK(train("broken", max_update, data, valid).rejected_utterances == 1);
    CHECK(data.restored == std::vector<etude::Facts>{stored.fingerprint()});
    CHECK(valid.restored == std::vector<etude::Facts>{Reversible{}.fingerprint()});
  }
  CHECK(gap(weights_in(dir / "broken/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
}

TEST_CASE("batches that are kept for loss terms are copied, also through a batch's own `to`") {
  const auto train = [](auto source) {
    const auto net = make_net();
    const auto step = [](auto& module, const Batch& batch) {
      return etude::StepOutput{.terms = {{"mse", {module->forward(batch).loss}}}};
    };
    const auto weigh = [](const Batch& /*batch*/) { return etude::TermWeights{{"mse", 1}}; };
    etude::Trainer{etude::with_term_weights(etude::with_loss(net, step), weigh), etude::Sgd{}, etude::ConstantLr{},
                   on_cpu()}
        .fit(source, {.max_epoch = 1, .accum_grad = 3});
    return snapshot(net);
  };
  const std::vector<Batch> batches = make_batches({4, 4, 4});
  CHECK(gap(train(Overwriting{batches}), train(batches)) == 0);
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
