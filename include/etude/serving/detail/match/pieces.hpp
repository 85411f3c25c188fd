// Finds tensors that are pieces of weights: rows of an embedding, a third of a joined projection, an LSTM's gates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "etude/serving/detail/match/forms.hpp"

namespace etude::detail {

/// A piece is a row of a matrix, or one of a vector's equal parts.
class WeightPieces {
 public:
  struct Result {
    /// Null unless the whole tensor is made of pieces.
    SourcePtr source{};
    /// A trained weight of which the tensor holds a piece that cannot be replaced with certainty.
    const TunedWeight* doubt = nullptr;
  };

  explicit WeightPieces(const TunedWeights& weights) : weights_(&weights) {}

  Result find(const ObservedTensor& observed) {
    const at::Tensor& values = observed.values();
    const at::Tensor squeezed = values.squeeze();
    Result result;
    // A GRU's biases are 6 parts of one row, and an LSTM's are 8.
    for (const std::int64_t parts : {1, 2, 3, 4, 6, 8}) {
      if (!result.source && squeezed.size(-1) % parts == 0) {
        search(observed, squeezed, squeezed.size(-1) / parts, false, result);
      }
    }
    if (!result.source && squeezed.dim() >= 2) {
      search(observed, squeezed.mT(), squeezed.size(-2), true, result);
    }
    return result;
  }

 private:
  /// Fewer values could be equal by chance.
  static constexpr std::int64_t kNarrowest = 4;

  struct Table {
    const TunedWeight* weight;
    at::Tensor values;  // float32
  };

  struct Piece {
    float first;
    std::uint32_t table;
    std::int64_t row;
  };

  /// All pieces of one width, sorted by their first values.
  struct Index {
    std::int64_t width;
    std::vector<Table> tables{};
    std::vector<Piece> pieces{};

    std::span<const float> values(const Piece& piece) const {
      return {tables[piece.table].values.const_data_ptr<float>() + (piece.row * width),
              static_cast<std::size_t>(width)};
    }

    at::Tensor after(const Piece& piece) const {
      return tables[piece.table].weight->after.reshape({-1, width})[piece.row];
    }
  };

  struct Run {
    const TunedWeight* weight;
    std::int64_t first;
    std::int64_t rows;
  };

  const Index& index_of(std::int64_t width) {
    const auto [place, is_new] = indexes_.try_emplace(width, Index{width});
    Index& index = place->second;
    for (std::size_t i = 0; is_new && i < weights_->size(); ++i) {
      const TunedWeight& weight = (*weights_)[i];
      if (!has_real_values(weight) || weight.before.numel() % width != 0) {
        continue;
      }
      const at::Tensor values = weight.before.squeeze();
      if (values.dim() == 1 || values.size(-1) == width) {
        index.tables.push_back({&weight, values.to(at::kFloat).contiguous()});
        add_pieces(index);
      }
    }
    if (is_new) {
      std::ranges::stable_sort(index.pieces, {}, &Piece::first);
    }
    return index;
  }

  /// Leaves out uniform pieces, which any mask or padding would match.
  static void add_pieces(Index& index) {
    Piece piece{0, static_cast<std::uint32_t>(index.tables.size() - 1), 0};
    for (const std::int64_t rows = index.tables.back().values.numel() / index.width; piece.row < rows; ++piece.row) {
      const std::span<const float> values = index.values(piece);
      piece.first = values.front();
      if (std::isfinite(piece.first) && std::ranges::adjacent_find(values, std::not_equal_to{}) != values.end()) {
        index.pieces.push_back(piece);
      }
    }
  }

  /// The largest difference; infinite if the piece does not fit.
  static float error_of(const ObservedTensor& observed, const float* stored, std::span<const float> piece) {
    float worst = 0;
    for (std::size_t i = 0; i < piece.size(); ++i) {
      const float error = std::abs(stored[i] - piece[i]);
      if (std::isnan(error) || error > observed.tolerance(piece[i])) {
        return std::numeric_limits<float>::infinity();
      }
      worst = std::max(worst, error);
    }
    return worst;
  }

  /// The pieces that fit best: several, if they are equal.
  static std::vector<Piece> nearest(const Index& index, const ObservedTensor& observed, const float* stored) {
    std::vector<Piece> best;
    if (!std::isfinite(*stored)) {
      return best;
    }
    const float reach = 2 * observed.tolerance(*stored);
    float least = std::numeric_limits<float>::max();
    for (auto piece = std::ranges::lower_bound(index.pieces, *stored - reach, {}, &Piece::first);
         piece != index.pieces.end() && piece->first <= *stored + reach; ++piece) {
      const float error = error_of(observed, stored, index.values(*piece));
      if (error < least) {
        best.clear();
        least = error;
      }
      if (error == least) {
        best.push_back(*piece);
      }
    }
    return best;
  }

  /// Splits the rows into runs of consecutive pieces; gives none if a row is no piece, or could be either of two.
  static std::vector<Run> runs_of(const Index& index, const ObservedTensor& observed, const at::Tensor& rows,
                                  Result& result) {
    std::vector<Run> runs;
    Piece next{};
    for (std::int64_t start = 0; start < rows.numel(); start += index.width, ++next.row) {
      const float* stored = rows.const_data_ptr<float>() + start;
      if (!runs.empty() && next.row * index.width < runs.back().weight->before.numel() &&
          std::isfinite(error_of(observed, stored, index.values(next)))) {
        ++runs.back().rows;
        continue;
      }
      const std::vector<Piece> found = nearest(index, observed, stored);
      bool is_certain = !found.empty();
      for (const Piece& piece : found) {
        const TunedWeight* weight = index.tables[piece.table].weight;
        result.doubt = weight->changed ? weight : result.doubt;
        is_certain = is_certain && (found.size() == 1 || index.after(piece).equal(index.after(found.front())));
      }
      if (!is_certain) {
        return {};
      }
      next = found.front();
      runs.push_back({index.tables[next.table].weight, next.row, 1});
    }
    return runs;
  }

  void search(const ObservedTensor& observed, const at::Tensor& laid_out, std::int64_t width, bool transposed,
              Result& result) {
    if (width < kNarrowest || index_of(width).pieces.empty()) {
      return;
    }
    const std::vector<Run> runs = runs_of(index_of(width), observed, laid_out.contiguous(), result);
    if (runs.empty()) {
      return;
    }
    std::vector<const TunedWeight*> weights;
    for (const Run& run : runs) {
      if (std::ranges::find(weights, run.weight) == weights.end()) {
        weights.push_back(run.weight);
      }
    }
    const auto make = [runs, width, transposed, shape = laid_out.sizes().vec()](WeightSide side) {
      std::vector<at::Tensor> parts;
      parts.reserve(runs.size());
      for (const Run& run : runs) {
        parts.push_back((run.weight->*side).reshape({-1, width}).narrow(0, run.first, run.rows));
      }
      const at::Tensor joined = at::cat(parts).reshape(shape);
      return transposed ? joined.mT() : joined;
    };
    if (observed.misfit(make(&TunedWeight::before), false) <= 1) {
      result.source = share_source({.weights = weights,
                                    .names = {weights.front()->name},
                                    .form = transposed ? "in pieces, transposed" : "in pieces",
                                    .make = make});
    }
  }

  const TunedWeights* weights_;
  std::map<std::int64_t, Index> indexes_;
};

}  // namespace etude::detail
