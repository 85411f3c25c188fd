// Picks the constants that may hold weights, and refuses the kinds of quantization that cannot be repeated.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/serving/detail/onnx/model.hpp"

namespace etude::detail::onnx {

/// A floating tensor, or an integer tensor with its scales and zero points.
struct Weight {
  const Constant* values = nullptr;
  const Constant* scales = nullptr;
  /// May be absent, as zeros.
  const Constant* zero_points = nullptr;
  /// The shape in which the scales broadcast.
  Shape channels{};
};

class WeightFinder {
 public:
  explicit WeightFinder(const Model& model) : model_(&model) {
    for (const Constant& constant : model.constants()) {
      by_name_.emplace(std::pair(constant.graph, constant.name), &constant);
      for (const Reader& reader : constant.readers) {
        if (reader.node) {
          require_dynamic(constant, reader);
        }
      }
    }
  }

  std::vector<Weight> find() && {
    std::vector<Weight> weights;
    for (const Constant& constant : model_->constants()) {
      if (const Reader* reader = integer_reader(constant); reader && constant.count() > 0) {
        weights.push_back(quantized(constant, *reader->node));
      }
    }
    for (const Constant& constant : model_->constants()) {
      // An attribute that is no Constant's has no readers: ConstantOfShape's, for one.
      if (at::isFloatingType(constant.dtype) && !parts_.contains(&constant) &&
          (constant.is_initializer || !constant.readers.empty())) {
        weights.push_back({.values = &constant});
      }
    }
    return weights;
  }

 private:
  [[noreturn]] void refuse(const Constant& constant, const std::string& problem) const {
    throw InputError(concat(model_->file().name(), ": the tensor ", constant.name, " ", problem,
                            ". Convert into the float model, and quantize the result"));
  }

  void require_dynamic(const Constant& constant, const Reader& reader) const {
    const std::string_view op = reader.node->op;
    if ((op == "QuantizeLinear" && reader.slot == 1) || op.starts_with("QLinear") || op == "QGemm") {
      refuse(constant,
             concat("belongs to a static quantization (", op, "), whose scales were calibrated with the old weights"));
    }
    constexpr std::array<std::string_view, 5> kBlocked{"GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4",
                                                       "MatMulNBits", "QMoE"};
    if (std::ranges::find(kBlocked, op) != kBlocked.end() ||
        (op == "DequantizeLinear" && reader.node->block_size != 0)) {
      refuse(constant, concat("is quantized in blocks (", op, "), which cannot be rewritten"));
    }
    if (op == "DequantizeLinear" && reader.slot == 0 && !is_8_bit(constant)) {
      refuse(constant, "is quantized to another type than int8 or uint8, which cannot be rewritten");
    }
  }

  static bool is_8_bit(const Constant& constant) { return constant.dtype == at::kByte || constant.dtype == at::kChar; }

  /// The first reader that takes the constant as a quantized weight.
  const Reader* integer_reader(const Constant& constant) const {
    const auto takes_weight = [&](const Reader& reader) {
      constexpr std::array<std::string_view, 5> kSecond{"ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger",
                                                        "MatMulIntegerToFloat", "QAttention"};
      const std::string_view op = reader.node ? reader.node->op : "";
      return (reader.slot == 1 && std::ranges::find(kSecond, op) != kSecond.end()) ||
             (op == "DequantizeLinear" && reader.slot == 0) ||
             (op == "DynamicQuantizeLSTM" && (reader.slot == 1 || reader.slot == 2)) ||
             (!op.empty() && beside(constant, "_scale") != nullptr);
    };
    const auto found =
        is_8_bit(constant) ? std::ranges::find_if(constant.readers, takes_weight) : constant.readers.end();
    return found == constant.readers.end() ? nullptr : &*found;
  }

  /// The quantizer turns "w" into "w_quantized", "w_scale" and "w_zero_point".
  const Constant* beside(const Constant& constant, std::string_view suffix) const {
    constexpr std::string_view kQuantized = "_quantized";
    if (!constant.name.ends_with(kQuantized)) {
      return nullptr;
    }
    const std::string name =
        std::string(constant.name.substr(0, constant.name.size() - kQuantized.size())).append(suffix);
    const auto found = by_name_.find({constant.graph, name});
    return found == by_name_.end() ? nullptr : found->second;
  }

  /// Each column has a scale, but for a convolution's outputs and an LSTM's directions.
  static Shape channels_of(const Shape& shape, const Shape& scales, const Node& node) {
    Shape channels(shape.size(), 1);
    const std::int64_t count = c10::multiply_integers(scales);
    const auto rank = std::ssize(shape);
    std::int64_t axis = node.op == "ConvInteger" ? 0 : rank - 1;
    if (node.op == "DequantizeLinear") {
      axis = node.axis < 0 ? node.axis + rank : node.axis;
    }
    if (node.op == "DynamicQuantizeLSTM" && rank == 3) {
      channels = {shape[0], 1, count == shape[0] ? 1 : shape[2]};
    } else if (count > 1 && axis >= 0 && axis < rank) {
      channels[axis] = shape[axis];
    }
    return channels;
  }

  Weight quantized(const Constant& values, const Node& node) {
    const bool by_operands = node.op == "DequantizeLinear";
    Weight weight{&values, by_operands ? node.operands[1] : beside(values, "_scale"),
                  by_operands ? node.operands[2] : beside(values, "_zero_point")};
    if (!weight.scales || (!weight.zero_points && !by_operands) ||
        (weight.scales->dtype != at::kFloat && weight.scales->dtype != at::kHalf)) {
      refuse(values, "is quantized, but its scales and zero points are not stored as quantize_dynamic stores them");
    }
    weight.channels = channels_of(values.shape, weight.scales->shape, node);
    for (const Constant* part : {weight.scales, weight.zero_points}) {
      if (part != nullptr &&
          (std::cmp_not_equal(part->count(), c10::multiply_integers(weight.channels)) ||
           (part == weight.zero_points && part->dtype != values.dtype) || !parts_.insert(part).second)) {
        refuse(values, concat("is quantized, but ", part->name, " does not fit it, or serves another tensor too"));
      }
    }
    return weight;
  }

  const Model* model_;
  std::map<std::pair<std::size_t, std::string_view>, const Constant*> by_name_;
  std::set<const Constant*> parts_;
};

}  // namespace etude::detail::onnx
