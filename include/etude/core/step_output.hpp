// What a model returns for one batch.
#pragma once

#include <torch/types.h>

#include <concepts>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

namespace etude {

/// One number: any arithmetic value, or a tensor of one element, which may stay on its device.
class Number {
 public:
  /// From a number on the host.
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}
  /// From a tensor of one element, which is not read until it is needed.
  Number(at::Tensor tensor) : tensor_(std::move(tensor)), is_tensor_(true) {}

  /// Whether the number was given as a tensor.
  bool is_tensor() const { return is_tensor_; }
  /// The tensor; undefined for a number on the host.
  const at::Tensor& tensor() const { return tensor_; }
  /// The value. For a tensor on a GPU, this waits for the device.
  double value() const { return is_tensor_ ? tensor_.item<double>() : value_; }

 private:
  double value_ = 0;
  at::Tensor tensor_;
  bool is_tensor_ = false;
};

/// A stat whose two parts are summed apart and divided at the end, such as errors over reference words.
struct Ratio {
  /// Such as the errors.
  Number numerator = 0;
  /// Such as the words of the references.
  Number denominator = 0;
};

/// A figure to report: a Number, which is averaged by the step's weight, or a Ratio.
class Stat {
 public:
  Stat() = default;
  /// A mean over the batch, which is averaged by the batch's weight.
  template <std::convertible_to<Number> T>
  Stat(T value) : value_(std::move(value)) {}
  /// Two sums, which are divided at the end.
  Stat(Ratio ratio) : value_(std::move(ratio.numerator)), denominator_(std::move(ratio.denominator)) {}

  /// The number, or a Ratio's numerator.
  const Number& value() const { return value_; }
  /// A Ratio's denominator.
  const std::optional<Number>& denominator() const { return denominator_; }

 private:
  Number value_ = 0;
  std::optional<Number> denominator_;
};

/// One term of a loss whose terms are means over different things, such as one over tokens and one over utterances.
struct LossTerm {
  /// The batch's mean: a tensor of one element. It is not looked at if the term has no weight in this batch.
  at::Tensor loss{};
  /// The term's factor in the total loss.
  double scale = 1;
  /// The term's weight as the step has counted it, if the step has. This weight is only compared with `term_weights`.
  std::optional<Number> weight{};
};

/// What each term is a mean over in one batch. A model with terms has `TermWeights term_weights(const Batch&) const`,
/// which gets the batch on the host, before the update's first forward.
using TermWeights = std::map<std::string, double>;

/// The entry of TermWeights that weighs the loss as a whole, for a step that returns a loss in place of the terms.
inline constexpr const char* kWholeLoss = "";

/// Remembers a loss that is the scaled sum of some terms, to tell whether other code has changed that loss since.
class SumOfTerms {
 public:
  /// From the sum.
  explicit SumOfTerms(at::Tensor sum) : sum_(std::move(sum)), version_(version_of(sum_)) {}

  /// Whether `loss` is the same tensor, with no change in place.
  bool is(const at::Tensor& loss) const { return loss.is_same(sum_) && version_of(loss) == version_; }

 private:
  static std::int64_t version_of(const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  }

  at::Tensor sum_;
  std::int64_t version_;
};

/// A model's result for one batch.
struct StepOutput {
  /// The batch's mean loss: a tensor of one element. A validation step may leave it out.
  at::Tensor loss{};
  /// What `loss` is a mean over: the batch's utterances, tokens or frames. Zero leaves the batch out.
  Number weight = 1;
  /// Other figures to report, by name. An undefined tensor stands for "not measured in this batch".
  std::map<std::string, Stat> stats{};
  /// Which of several optimizers this update is for, from 0; by default all. An update's batches must agree.
  std::optional<std::int64_t> optim_idx{};
  /// The loss by terms, in place of `loss`. Each is weighted as `term_weights` says, and `weight` serves only the
  /// stats.
  std::map<std::string, LossTerm> terms{};
  /// Lets a step give both `terms` and their sum as `loss`, as an exported model does. The trainer takes the terms if
  /// their weights are known and `loss` is still their sum, and otherwise takes `loss`.
  std::optional<SumOfTerms> sum_of_terms{};
};

}  // namespace etude
