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

  void on_plan(const etude::RunPlan& plan) { planned_model = plan.model; }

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
  std::string planned_model{};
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

TEST_CASE("a step that cannot use an exported model's terms trains on its loss, unless batches are joined") {
  const bool split = GENERATE(false, true);
  const std::vector lists = split ? std::vector{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(2, 4))}
                                  : std::vector<Tensors>{inputs_in(uneven_utterances(0, 4))};
  TermsRun run;
  const json before = weights_of(run.model);
  double factor = 1;
  std::string error;
  SECTION("the trainer does not know the batch's type") {
    std::vector<FlatBatch> batches(lists.size());
    std::ranges::transform(lists, batches.begin(), [](const Tensors& list) { return FlatBatch{list}; });
    error = error_of([&] { run.fit(etude::with_loss(run.model, step_on_flat), batches); });
  }
  SECTION("the batch is not the model's inputs") {
    std::vector<Tensors> longer = lists;
    std::ranges::for_each(longer, [](Tensors& list) { list.push_back(torch::ones({1})); });
    const auto step = [](etude::ExportedModule& module, const Tensors& batch) {
      return module->step({batch.begin(), batch.end() - 1});
    };
    error = error_of([&] { run.fit(etude::with_loss(run.model, step), longer); });
  }
  SECTION("the step changes the loss") {
    const bool in_place = GENERATE(false, true);
    factor = 2;
    const auto step = [&](etude::ExportedModule& module, const Tensors& batch) {
      etude::StepOutput output = module->step(batch);
      output.loss = in_place ? output.loss.mul_(factor) : output.loss * factor;
      return output;
    };
    error = error_of([&] { run.fit(etude::with_loss(run.model, step), lists); });
  }
  CHECK(!run.warned);
  if (split) {
    CHECK_THAT(error, ContainsSubstring(factor == 1 ? "etude::with_term_weights" : "add to `terms` instead"));
    CHECK(distance(weights_of(run.model), before) == 0);
  } else {
    run.check(joined_update(factor));
  }
}

TEST_CASE("a step that changes an exported model's terms gives the update of the joined batch") {
  TermsRun run;
  const auto step = [](etude::ExportedModule& module, const Tensors& batch) {
    etude::StepOutput output = module->step(batch);
    for (auto& entry : output.terms) {
      entry.second.scale *= 2;
    }
    output.loss = Tensor();
    return output;
  };
  run.fit(etude::with_loss(run.model, step),
          std::vector{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(2, 4))});
  run.check(joined_update(2));
}

TEST_CASE("an exported loss whose terms all have one weight is exact with any batch and step") {
  const auto train = [](const std::vector<std::pair<int, int>>& parts) {
    std::vector<FlatBatch> batches;
    for (const auto& [first, last] : parts) {
      batches.push_back({inputs_in(uneven_utterances(first, last))});
      batches.back().inputs[1].fill_(1);  // as many frames as utterances
    }
    const auto step = [](etude::ExportedModule& module, const FlatBatch& batch) {
      etude::StepOutput output = module->step(batch.inputs);
      output.loss = output.loss * 2;
      return output;
    };
    TermsRun run;
    run.fit(etude::with_loss(run.model, step), batches);
    CHECK(!run.warned);
    return weights_of(run.model);
  };
  CHECK(distance(train({{0, 1}, {1, 4}}), train({{0, 4}})) < 1e-5);
}

TEST_CASE("a step that leaves a batch out, or changes its lengths, needs weights that say so") {
  const std::vector lists{inputs_in(uneven_utterances(0, 2)), inputs_in(uneven_utterances(0, 4))};
  const bool leaves_out = GENERATE(false, true);
  TermsRun run;
  const auto step = [&](etude::ExportedModule& module, Tensors batch) {
    batch[1] = leaves_out ? batch[1] : batch[1] - 1;
    etude::StepOutput output = module->step(batch);
    output.weight = leaves_out && batch[0].size(0) == 2 ? 0 : batch[0].size(0);
    return output;
  };
  CHECK_THAT(error_of([&] { run.fit(etude::with_loss(run.model, step), lists); }),
             ContainsSubstring(leaves_out ? "weights of 0" : "other weights than the batch"));
  if (leaves_out) {
    const auto weigh = [&](const Tensors& batch) {
      etude::TermWeights weights = run.model->term_weights(batch);
      for (auto& entry : weights) {
        entry.second *= batch[0].size(0) == 2 ? 0 : 1;
      }
      return weights;
    };
    run.fit(etude::with_term_weights(etude::with_loss(run.model, step), weigh), lists);
    run.check(joined_update());
  }
}

TEST_CASE("a stored run whose terms lack their weights goes on, with a warning") {
  const TempDir dir;
  const std::vector<FlatBatch> batches{{inputs_in(uneven_utterances(0, 2))}, {inputs_in(uneven_utterances(2, 4))}};
  TermsRun run;
  const auto fit = [&](std::int64_t epochs, bool hides_terms) {
    const auto step = [&](etude::ExportedModule& module, const FlatBatch& batch) {
      const etude::StepOutput output = module->step(batch.inputs);
      return hides_terms ? etude::StepOutput{output.loss, output.weight} : output;
    };
    return etude::Trainer{etude::with_loss(run.model, step),
                          etude::Sgd{{.lr = 0.1}},
                          etude::ConstantLr{},
                          on_cpu(),
                          etude::CheckpointPolicy{{.dir = dir.path()}},
                          std::ref(run)}
        .fit(batches, {.max_epoch = epochs, .accum_grad = 2});
  };
  fit(1, /*hides_terms=*/true);
  const json stored = weights_of(run.model);
  CHECK(!run.warned);
  fit(2, /*hides_terms=*/false);
  CHECK(run.warned);
  CHECK(distance(weights_of(run.model), stored) > 0);
}

TEST_CASE("a released file's mean over tokens, which has no weight, is weighed by its labels") {
  const at::Generator generator = etude::Rng(1).generator();
  std::vector<Tensors> lists;
  for (const auto& [rows, tokens] : {std::pair{8, 4}, {1, 60}}) {
    lists.push_back(
        {torch::randn({rows, tokens, 4}, generator), torch::randint(3, {rows, tokens}, generator, torch::kLong)});
  }
  lists[0][1].select(1, 3).fill_(-100);
  TermsRun run{.model = etude::load_exported(exported_fixture("unweighted.pt2"))};
  CHECK(run.model->forward(lists[0]).size() == 1);
  run.fit(etude::with_loss(run.model, step_on_list), lists);

  const etude::ExportedModule truth = etude::load_exported(exported_fixture("unweighted.pt2"));
  const Tensor scores = torch::linear(torch::cat({lists[0][0].flatten(0, 1), lists[1][0][0]}), truth->parameters()[0],
                                      truth->parameters()[1]);
  const Tensor loss = torch::cross_entropy_loss(scores, torch::cat({lists[0][1].flatten(), lists[1][1][0]}));
  loss.backward();
  torch::optim::SGD(truth->parameters(), 0.1).step();
  run.check({weights_of(truth), {{"loss", loss.item<double>()}}});
}

TEST_CASE("the plan names an exported model's Python class") {
  TermsRun run;
  run.fit(etude::with_loss(run.model, step_on_list), std::vector<Tensors>{inputs_in(uneven_utterances(0, 4))});
  CHECK(run.planned_model == "Linear");
  CHECK(etude::load_exported(exported_fixture())->python_class() == "Sampler");
}

TEST_CASE("a file whose terms lack their weights is refused") {
  ExportedCopy copy(exported_fixture("terms.pt2"));
  copy.parsed.erase("models/eval_term_weights.json");
  CHECK_THAT(refusal_of([&] { etude::load_exported(copy.write()); }), ContainsSubstring("weights of its loss terms"));
}

}  // namespace
}  // namespace testing
