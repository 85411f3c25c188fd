// An exported loss with terms, against plain autograd on the joined batch. fixtures/make_terms.py has the step.
#include "support/exported.hpp"
#include "support/losses.hpp"

namespace testing {
namespace {

/// Utterances `first` to `last` of four, which have 2, 3, 11 and 14 frames.
etude::SpeechBatch uneven_utterances(int first, int last) {
  const at::Generator generator = etude::Rng(1).generator();
  Tensors speech;
  Tensors text;
  for (const std::int64_t frames : {2, 3, 11, 14}) {
    speech.push_back(torch::randn({frames, 20}, generator));
    text.push_back(torch::ones({frames + 1}, torch::kLong));
  }
  return {.speech = etude::pad({speech.begin() + first, speech.begin() + last}),
          .text = etude::pad({text.begin() + first, text.begin() + last})};
}

Tensors inputs_in(const etude::SpeechBatch& batch) {
  return {batch.speech.values, batch.speech.lengths, batch.text.values, batch.text.lengths};
}

struct JoinedUpdate {
  json weights;
  etude::Metrics means;
};

/// One step of SGD on all four utterances, with the loss times `factor`.
JoinedUpdate joined_update(double factor = 1) {
  const etude::ExportedModule model = etude::load_exported(exported_fixture("terms.pt2"));
  const etude::SpeechBatch batch = uneven_utterances(0, 4);
  const Tensor scores = torch::linear(batch.speech.values.tanh(), model->parameters()[0], model->parameters()[1]);
  Tensors real;
  for (std::int64_t i = 0; i < 4; ++i) {
    real.push_back(scores[i].narrow(0, 0, batch.speech.sizes[i]));
  }
  const Tensor frame = torch::cat(real).square().mean();
  const Tensor utterance = (scores.select(1, 0).flatten() - batch.text.lengths).square().mean();
  const Tensor loss = factor * ((0.7 * frame) + (0.3 * utterance));
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  loss.backward();
  optimizer.step();
  return {weights_of(model),
          {{"frame", frame.item<double>()}, {"loss", loss.item<double>()}, {"utterance", utterance.item<double>()}}};
}

struct TermsRun {
  template <class Model, class Data>
  void fit(const Model& trained, const Data& batches) {
    const etude::Summary summary =
        etude::Trainer{trained, etude::Sgd{{.lr = 0.1}}, etude::ConstantLr{}, on_cpu(), std::ref(*this)}.fit(
            batches, {.max_epoch = 1, .accum_grad = std::ssize(batches), .grad_clip = 0});
    means = summary.train.metrics;
  }

  void on_notice(const etude::Notice& notice) {
    warned = warned || notice.message.starts_with("the terms of the loss");
  }

  void check(const JoinedUpdate& truth) const {
    CHECK(distance(weights_of(model), truth.weights) < 1e-5);
    REQUIRE(means.size() == truth.means.size());
    for (const auto& [name, mean] : truth.means) {
      CHECK(means.at(name) == Approx(mean).epsilon(1e-5));
    }
  }

  etude::ExportedModule model = etude::load_exported(exported_fixture("terms.pt2"));
  etude::Metrics means{};
  bool warned = false;
};

etude::StepOutput step_on_list(etude::ExportedModule& module, const Tensors& batch) { return module->step(batch); }

etude::StepOutput step_on_flat(etude::ExportedModule& module, const FlatBatch& batch) {
  return module->step(batch.inputs);
}

TEST_CASE("an exported model's terms give the update of the joined batch") {
  const std::vector speech{uneven_utterances(0, 1), uneven_utterances(1, 2), uneven_utterances(2, 4)};
  const std::vector lists{inputs_in(speech[0]), inputs_in(speech[1]), inputs_in(speech[2])};
  TermsRun run;
  SECTION("from lists of its inputs") { run.fit(etude::with_loss(run.model, step_on_list), lists); }
  SECTION("from speech batches") {
    const auto step = [](etude::ExportedModule& module, const etude::SpeechBatch& batch) {
      return module->step(inputs_in(batch));
    };
    run.fit(etude::with_loss(run.model, step), speech);
  }
  SECTION("from another type of batch, with a function for the weights") {
    const auto weigh = [&](const FlatBatch& batch) { return run.model->term_weights(batch.inputs); };
    run.fit(etude::with_term_weights(etude::with_loss(run.model, step_on_flat), weigh),
            std::vector<FlatBatch>{{lists[0]}, {lists[1]}, {lists[2]}});
  }
  run.check(joined_update());
  CHECK(!run.warned);
}

TEST_CASE("an exported model's terms are weighed over the ranks", "[ranks]") {
  const auto ranks = etude::testing::run_on_ranks(2, [](const etude::World& world) {
    const etude::ExportedModule model = etude::load_exported(exported_fixture("terms.pt2"));
    etude::Trainer{etude::with_loss(model, step_on_list), etude::Sgd{{.lr = 0.1}}, etude::ConstantLr{},
                   etude::FsdpPolicy{world}}
        .fit(std::vector{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(2, 4))},
             {.max_epoch = 1, .grad_clip = 0});
    return json{{"fsdp", weights_of(model)}};
  });
  for_each_result(ranks, [](const json& result) { CHECK(distance(result, joined_update().weights) < 1e-5); });
}

TEST_CASE("a step that cannot use an exported model's terms trains on its loss, and is warned if batches are joined") {
  const bool split = GENERATE(false, true);
  const std::vector lists = split ? std::vector{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(2, 4))}
                                  : std::vector<Tensors>{inputs_in(uneven_utterances(0, 4))};
  TermsRun run;
  double factor = 1;
  SECTION("the trainer does not know the batch's type") {
    std::vector<FlatBatch> batches(lists.size());
    std::ranges::transform(lists, batches.begin(), [](const Tensors& list) { return FlatBatch{list}; });
    run.fit(etude::with_loss(run.model, step_on_flat), batches);
  }
  SECTION("the batch is not the model's inputs") {
    std::vector<Tensors> longer = lists;
    std::ranges::for_each(longer, [](Tensors& list) { list.push_back(torch::ones({1})); });
    const auto step = [](etude::ExportedModule& module, const Tensors& batch) {
      return module->step({batch.begin(), batch.end() - 1});
    };
    run.fit(etude::with_loss(run.model, step), longer);
  }
  SECTION("the step changes the loss") {
    const bool in_place = GENERATE(false, true);
    factor = 2;
    const auto step = [&](etude::ExportedModule& module, const Tensors& batch) {
      etude::StepOutput output = module->step(batch);
      output.loss = in_place ? output.loss.mul_(factor) : output.loss * factor;
      return output;
    };
    run.fit(etude::with_loss(run.model, step), lists);
  }
  CHECK(run.warned == split);
  if (split) {  // a weight by utterances is right for that term alone
    CHECK(run.means.at("utterance") == Approx(joined_update().means.at("utterance")).epsilon(1e-5));
    CHECK(distance(weights_of(run.model), joined_update(factor).weights) > 1e-3);
    CHECK(distance(weights_of(run.model), joined_update(factor).weights) < 0.1);
  } else {
    run.check(joined_update(factor));
  }
}

TEST_CASE("a step that leaves a batch out, or changes its lengths, is obeyed and warned") {
  const std::vector lists{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(2, 4))};
  const bool leaves_out = GENERATE(false, true);
  TermsRun run;
  const json before = weights_of(run.model);
  const auto step = [&](etude::ExportedModule& module, Tensors batch) {
    batch[1] = leaves_out ? batch[1] : batch[1] - 1;
    etude::StepOutput output = module->step(batch);
    output.weight = leaves_out ? 0 : 2;
    return output;
  };
  run.fit(etude::with_loss(run.model, step), lists);
  CHECK(run.warned);
  CHECK((distance(weights_of(run.model), before) == 0) == leaves_out);
}

TEST_CASE("a file whose terms lack their weights is refused") {
  ExportedCopy copy(exported_fixture("terms.pt2"));
  copy.parsed.erase("models/eval_term_weights.json");
  CHECK_THAT(refusal_of([&] { etude::load_exported(copy.write()); }), ContainsSubstring("weights of its loss terms"));
}

}  // namespace
}  // namespace testing
