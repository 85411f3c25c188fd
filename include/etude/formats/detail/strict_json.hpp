// Parses JSON that people have written, within limits.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail {

/// nlohmann's parser keeps the last of two equal keys, and with a callback takes quadratic time over a list of objects.
class StrictJson final : public nlohmann::json_sax<nlohmann::json> {
 public:
  static constexpr std::size_t kMaxDepth = 64;
  static constexpr std::int64_t kMaxValues = 1000000;

  /// A fault in the syntax, with the parser's words for it.
  struct Malformed : InputError {
    Malformed(const std::string& words, std::size_t place) : InputError(words), byte(place) {}
    std::size_t byte;
  };

  /// Any other fault is an InputError that does not name the file.
  static nlohmann::json parse(std::string_view text, bool comments = false, std::int64_t max_values = kMaxValues) {
    StrictJson builder;
    builder.max_values_ = max_values;
    nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true, comments);
    return std::move(builder.root_);
  }

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return put(value); }
  bool string(string_t& value) override { return put(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(nlohmann::json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(nlohmann::json::array()); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(string_t& name) override {
    const auto [entry, fresh] = open_.back()->get_ref<nlohmann::json::object_t&>().emplace(name, nullptr);
    if (!fresh) {
      throw InputError("the key \"" + name + "\" appears twice: keep one");
    }
    last_ = &entry->second;
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const nlohmann::json::exception& error) override {
    if (dynamic_cast<const nlohmann::json::out_of_range*>(&error) != nullptr) {
      throw InputError("a number is too large: correct it");
    }
    const std::string words = error.what();
    throw Malformed(words.substr(words.find(']') + 1), byte);
  }

 private:
  bool put(nlohmann::json value) {
    if (open_.size() > kMaxDepth || ++values_ > max_values_) {
      throw InputError(concat("the JSON is nested more than ", kMaxDepth, " deep, or has over ", max_values_,
                              " parts: check that this is the right file"));
    }
    if (!open_.empty() && open_.back()->is_array()) {
      last_ = &open_.back()->emplace_back();
    }
    *last_ = std::move(value);
    return true;
  }

  bool open(nlohmann::json empty) {
    put(std::move(empty));
    open_.push_back(last_);
    return true;
  }

  nlohmann::json root_;
  nlohmann::json* last_ = &root_;  // where the next value goes, or the last one went
  std::vector<nlohmann::json*> open_;
  std::int64_t values_ = 0;
  std::int64_t max_values_ = kMaxValues;
};

}  // namespace etude::detail
