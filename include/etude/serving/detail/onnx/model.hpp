// The tensors of an ONNX model, wherever they are stored, and the nodes that read each.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "etude/serving/detail/onnx/messages.hpp"

namespace etude::detail::onnx {

/// Protobuf reads no longer message.
inline constexpr std::uint64_t kMaxFileBytes = (std::uint64_t{1} << 31U) - 1;

/// Tensors that a conversion adds have names that start so.
inline constexpr std::string_view kAddedPrefix = "tuned";

struct Constant;

/// A node, with its first operands that are constants.
struct Node {
  std::string_view op{};
  std::string_view name{};
  /// The innermost module that made the node, as the dynamo exporter records it.
  std::string_view module{};
  std::array<const Constant*, 3> operands{};
  std::int64_t axis = 1;
  std::int64_t block_size = 0;
};

/// A node's operand that is a constant, directly or through Identity nodes; with no node, a graph's output.
struct Reader {
  const Node* node = nullptr;
  std::size_t slot = 0;
  /// The constant's name, as the reader spells it.
  std::string_view input{};
  /// Whether the operand can be changed to a new initializer of the main graph.
  bool can_move = false;
};

/// An initializer or a tensor attribute.
struct Constant : Tensor {
  std::size_t graph = 0;
  bool is_initializer = false;
  /// A Python list.
  std::string_view folded_from{};
  std::vector<Reader> readers{};
};

/// The whole file is in memory. Whatever is wrong with it is an InputError or one of protozero's exceptions.
class Model {
 public:
  explicit Model(const InputFile& file) : file_(&file) {
    if (file.size() > kMaxFileBytes) {
      file.fail("it has over 2 GiB, which no ONNX file can: name the .onnx file, not the file with its data");
    }
    bytes_ = file.read(0, file.size(), "it");
    std::size_t graphs = 0;
    for_each(bytes_, ModelField::kGraph, [&](std::string_view /*graph*/) { ++graphs; });
    file.expect(graphs == 1 && !text_field(bytes_, ModelField::kOpset).empty(), "the model");
    graph_ = text_field(bytes_, ModelField::kGraph);
    // Before version 4, each initializer is also an input.
    read_graph(graph_, {.can_move = int_field(bytes_, ModelField::kIrVersion) >= 4});
    for_each(bytes_, ModelField::kFunction, [&](std::string_view function) {
      Scope scope{.graph = ++graphs_};
      read_nodes(function, FunctionField::kNode, scope);
      for_each(function, FunctionField::kOutput, [&](std::string_view name) { add_reader(scope, {.input = name}); });
    });
  }

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model() = default;

  const InputFile& file() const { return *file_; }
  std::string_view bytes() const { return bytes_; }
  std::string_view graph() const { return graph_; }
  const std::deque<Constant>& constants() const { return constants_; }

  /// The values' names that start with `kAddedPrefix`.
  const std::set<std::string_view>& added_names() const { return added_names_; }

 private:
  static constexpr std::size_t kMaxDepth = 32;
  /// Tensors, names and readers together. The largest speech models have some 100,000.
  static constexpr std::size_t kMaxRecords = 2'000'000;

  /// A graph's names of constants. A null hides an outer graph's constant.
  struct Scope {
    const Scope* outer = nullptr;
    std::size_t depth = 0;
    std::size_t graph = 0;
    bool can_move = false;
    std::map<std::string_view, Constant*> names{};

    Constant* find(std::string_view name) const {
      if (const auto found = names.find(name); found != names.end()) {
        return found->second;
      }
      return outer ? outer->find(name) : nullptr;
    }
  };

  void count(std::size_t records = 1) {
    records_ += records;
    if (records_ > kMaxRecords) {
      file_->fail("it has more tensors and nodes than any model has: copy or save the file again");
    }
  }

  void note_name(std::string_view name) {
    if (name.starts_with(kAddedPrefix)) {
      count();
      added_names_.insert(name);
    }
  }

  void define(Scope& scope, std::string_view name, Constant* constant) {
    count();
    note_name(name);
    if (!name.empty()) {
      file_->expect(scope.names.emplace(name, constant).second || constant == nullptr, "the list of tensors");
    }
  }

  Constant& add_constant(const Scope& scope, std::string_view message, std::string_view name) {
    Constant& constant = constants_.emplace_back(Constant{parse_tensor(*file_, message, name), scope.graph});
    count(2 + (constant.shape.size() / 4));
    return constant;
  }

  [[noreturn]] void refuse_sparse() const {
    throw InputError(file_->name() + " has sparse tensors, which cannot be rewritten: convert into the dense model");
  }

  void read_graph(std::string_view graph, Scope scope) {
    if (scope.depth > kMaxDepth) {
      file_->fail(concat("its graphs are nested over ", kMaxDepth, " deep: copy or save the file again"));
    }
    scope.graph = ++graphs_;
    for_each(graph, GraphField::kSparse, [&](std::string_view /*tensor*/) { refuse_sparse(); });
    for_each(graph, GraphField::kInitializer, [&](std::string_view tensor) {
      Constant& constant = add_constant(scope, tensor, text_field(tensor, TensorField::kName));
      constant.is_initializer = true;
      define(scope, constant.name, &constant);
    });
    for_each(graph, GraphField::kInput,
             [&](std::string_view value) { define(scope, text_field(value, ValueField::kName), nullptr); });
    read_nodes(graph, GraphField::kNode, scope);
    for_each(graph, GraphField::kOutput,
             [&](std::string_view value) { add_reader(scope, {.input = text_field(value, ValueField::kName)}); });
    for_each(graph, GraphField::kValueInfo, [&](std::string_view value) {
      const auto list = entry_of(value, ValueField::kMetadata, "pkg.onnxscript.optimizer.folded_from");
      if (Constant* constant = scope.find(text_field(value, ValueField::kName)); constant && list) {
        constant->folded_from = *list;
        count(std::ranges::count(*list, '\'') / 16);
      }
    });
  }

  /// Constants come first, since some tools leave the nodes unsorted.
  void read_nodes(std::string_view graph, std::uint32_t field, Scope& scope) {
    for_each(graph, field, [&](std::string_view node) { read_tensors(node, scope); });
    for_each(graph, field, [&](std::string_view node) {
      if (Constant* constant = passed_on(node, scope)) {
        define(scope, text_field(node, NodeField::kOutput), constant);
      }
    });
    for_each(graph, field, [&](std::string_view node) {
      if (!passed_on(node, scope) || !scope.find(text_field(node, NodeField::kOutput))) {
        read_operands(node, scope);
      }
      for_each(node, NodeField::kAttribute, [&](std::string_view attribute) {
        for (const std::uint32_t number : {AttributeField::kGraph, AttributeField::kGraphs}) {
          for_each(attribute, number, [&](std::string_view inner) {
            read_graph(inner, {.outer = &scope, .depth = scope.depth + 1, .can_move = scope.can_move});
          });
        }
      });
    });
  }

  /// The constant that an Identity node gives another name.
  static Constant* passed_on(std::string_view node, const Scope& scope) {
    return text_field(node, NodeField::kOp) == "Identity" ? scope.find(text_field(node, NodeField::kInput)) : nullptr;
  }

  void read_tensors(std::string_view node, Scope& scope) {
    const bool is_constant = text_field(node, NodeField::kOp) == "Constant";
    const std::string_view output = text_field(node, NodeField::kOutput);
    for_each(node, NodeField::kOutput, [&](std::string_view name) { note_name(name); });
    for_each(node, NodeField::kAttribute, [&](std::string_view attribute) {
      for_each(attribute, AttributeField::kSparse, [&](std::string_view /*tensor*/) { refuse_sparse(); });
      for (const std::uint32_t number : {AttributeField::kTensor, AttributeField::kTensors}) {
        for_each(attribute, number, [&](std::string_view tensor) {
          Constant& constant = add_constant(scope, tensor, output);
          if (is_constant) {
            define(scope, output, &constant);
          }
        });
      }
    });
  }

  void read_operands(std::string_view message, const Scope& scope) {
    Node* node = nullptr;
    std::size_t slot = 0;
    for_each(message, NodeField::kInput, [&](std::string_view input) {
      if (const Constant* constant = scope.find(input)) {
        node = node ? node : &add_node(message);
        if (slot < node->operands.size()) {
          node->operands[slot] = constant;
        }
        add_reader(scope, {node, slot, input, scope.can_move});
      }
      ++slot;
    });
  }

  Node& add_node(std::string_view message) {
    count();
    Node& node = nodes_.emplace_back(Node{text_field(message, NodeField::kOp), text_field(message, NodeField::kName)});
    std::string_view last;  // the list ends with the operator's own name
    for_each_listed(entry_of(message, NodeField::kMetadata, "pkg.torch.onnx.name_scopes").value_or(""),
                    [&](std::string_view scope) { node.module = std::exchange(last, scope); });
    for_each(message, NodeField::kAttribute, [&](std::string_view attribute) {
      const std::string_view name = text_field(attribute, AttributeField::kName);
      if (name == "axis" || name == "block_size") {
        (name == "axis" ? node.axis : node.block_size) = int_field(attribute, AttributeField::kInt).value_or(0);
      }
    });
    return node;
  }

  void add_reader(const Scope& scope, const Reader& reader) {
    if (Constant* constant = scope.find(reader.input)) {
      count();
      constant->readers.push_back(reader);
    }
  }

  const InputFile* file_;
  std::string bytes_;
  std::string_view graph_;
  std::deque<Constant> constants_;
  std::deque<Node> nodes_;
  std::set<std::string_view> added_names_;
  std::size_t graphs_ = 0;
  std::size_t records_ = 0;
};

}  // namespace etude::detail::onnx
