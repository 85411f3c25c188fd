// The passes, in their order: a larger pattern comes before the smaller ones that are parts of it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "etude/exported/detail/passes/attention.hpp"
#include "etude/exported/detail/passes/branch_layers.hpp"
#include "etude/exported/detail/passes/convolution.hpp"
#include "etude/exported/detail/passes/cross_entropy.hpp"
#include "etude/exported/detail/passes/ctc.hpp"
#include "etude/exported/detail/passes/feed_forward.hpp"
#include "etude/exported/detail/passes/masks.hpp"
#include "etude/exported/detail/passes/projections.hpp"
#include "etude/exported/detail/passes/residual.hpp"
#include "etude/exported/detail/passes/smoothing.hpp"

namespace etude::detail::pt2 {

/// What every graph gets.
inline Graph with_own_losses(Graph graph) { return rewrite(std::move(graph), {{CtcPass::fuse, fuse_cross_entropy}}); }

/// What a graph gets under KernelPolicy. A fused operator's result may have other strides than the plain ones'.
inline Graph with_fused_operators(Graph graph, bool on_gpu) {
  if (Aliases(graph).depends_on_strides()) {
    return graph;
  }
  const Passes for_cpu{{AttentionPass::fuse, fuse_subsampling, fuse_fsmn, fuse_conv1d, flatten_batch_norm,
                        fuse_feed_forward, fuse_activation, fuse_residual<1>, fuse_residual<0>}};
  // A LayerNorm is fused while its readers are still ATen's operators.
  const Passes for_gpu{{AttentionPass::fuse, fuse_subsampling, fuse_label_smoothing, fuse_layer_norm, fuse_branch_end,
                        fuse_fsmn, fuse_conv1d, flatten_batch_norm, fuse_feed_forward, fuse_activation,
                        join_projections, fuse_split_linear, fuse_linear},
                       {drop_repeated_masks},
                       {share_attention_biases, use_spare_parts, share_casts}};
  return rewrite(std::move(graph), on_gpu ? for_gpu : for_cpu);
}

inline void count_fused(const Graph& graph, std::map<std::string, std::int64_t>& counts) {
  for (const Node& node : graph.nodes) {
    if (node.target.starts_with("etude::")) {
      ++counts[node.target.substr(node.target.rfind(':') + 1)];
    }
    std::ranges::for_each(node.graphs, [&](const auto& nested) { count_fused(*nested, counts); });
  }
}

}  // namespace etude::detail::pt2
