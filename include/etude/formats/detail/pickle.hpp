// Reads a Python pickle as plain data. A call in it is recorded, never made.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// One Python object. Objects may refer to each other in circles.
struct Pickled {
  enum class Kind : std::uint8_t {
    other,       ///< None, bytes and the like, whose values nothing here needs
    real,        ///< `number` is the place in the file of its eight bytes, which are big-endian
    integer,     ///< `number`; also a bool
    text,        ///< `text`
    global,      ///< `text` is "module.name"
    sequence,    ///< `items`
    dict,        ///< `entries`
    call,        ///< `items` are the callee and its arguments; an OrderedDict is a call with `entries`
    persistent,  ///< `items` holds the id
  };

  Kind kind = Kind::other;
  std::int64_t number = 0;
  std::string text{};
  std::vector<Pickled*> items{};
  std::vector<Pickled*> entries{};  // keys and values in turn
  Pickled* state = nullptr;         // what BUILD has given an object, such as its attributes
};

/// Reads pickles of protocols 2 to 5, one after another, from a stretch of a file. It owns the objects that it gives.
class Unpickler {
 public:
  Unpickler(const InputFile& file, std::uint64_t begin, std::uint64_t end) : file_(file), at_(begin), end_(end) {}

  std::uint64_t position() const { return at_; }
  const std::deque<Pickled>& objects() const { return objects_; }

  const Pickled& load() {
    stack_.clear();
    marks_.clear();
    memo_.clear();
    for (auto opcode = take_number<std::uint8_t>(); opcode != '.'; opcode = take_number<std::uint8_t>()) {
      if (++operations_ > kMaxOperations) {
        file_.fail("it holds millions of Python objects: save the state_dict alone");
      }
      if (!push_value(opcode) && !build(opcode) && !keep_books(opcode)) {
        file_.fail(concat("byte ", at_ - 1, " is no pickle opcode that etude reads: save the file with torch.save"));
      }
    }
    return *pop();
  }

 private:
  using Kind = Pickled::Kind;

  // Together these bound the memory, at about 700 MB. A tensor takes some 35 operations.
  static constexpr std::int64_t kMaxOperations = 4'000'000;
  static constexpr std::uint64_t kMaxTextBytes = std::uint64_t{64} << 20U;

  bool push_value(std::uint8_t opcode) {
    switch (opcode) {
      case 'N':  // NONE
        return push_other(0);
      case 'G':  // BINFLOAT
        take(8);
        return push({.kind = Kind::real, .number = static_cast<std::int64_t>(at_ - 8)});
      case 'C':  // SHORT_BINBYTES
        return push_other(take_number<std::uint8_t>());
      case 'B':   // BINBYTES
      case 0x8b:  // LONG4
        return push_other(take_number<std::uint32_t>());
      case 0x8e:  // BINBYTES8
      case 0x96:  // BYTEARRAY8
        return push_other(take_number<std::uint64_t>());
      case 0x88:  // NEWTRUE
      case 0x89:  // NEWFALSE
        return push_integer(opcode == 0x88 ? 1 : 0);
      case 'K':  // BININT1
        return push_integer(take_number<std::uint8_t>());
      case 'M':  // BININT2
        return push_integer(take_number<std::uint16_t>());
      case 'J':  // BININT
        return push_integer(take_number<std::int32_t>());
      case 0x8a:  // LONG1
        return push_long(take_number<std::uint8_t>());
      case 'U':   // SHORT_BINSTRING
      case 0x8c:  // SHORT_BINUNICODE
        return push_text(take_number<std::uint8_t>());
      case 'T':  // BINSTRING
      case 'X':  // BINUNICODE
        return push_text(take_number<std::uint32_t>());
      case 0x8d:  // BINUNICODE8
        return push_text(take_number<std::uint64_t>());
      case 'c': {  // GLOBAL
        const std::string module = take_line();
        return push_global(module, take_line());
      }
      default:
        return false;
    }
  }

  bool build(std::uint8_t opcode) {
    switch (opcode) {
      case ')':   // EMPTY_TUPLE
      case ']':   // EMPTY_LIST
      case 0x8f:  // EMPTY_SET
        return push({.kind = Kind::sequence});
      case '}':  // EMPTY_DICT
        return push({.kind = Kind::dict});
      case 0x85:  // TUPLE1
      case 0x86:  // TUPLE2
      case 0x87:  // TUPLE3
        return push({.kind = Kind::sequence, .items = pop_some(opcode - 0x84)});
      case 't':   // TUPLE
      case 0x91:  // FROZENSET
        return push({.kind = Kind::sequence, .items = pop_marked()});
      case 'a':  // APPEND
        return extend(&Pickled::items, pop_some(1));
      case 'e':   // APPENDS
      case 0x90:  // ADDITEMS
        return extend(&Pickled::items, pop_marked());
      case 's':  // SETITEM
        return extend(&Pickled::entries, pop_some(2));
      case 'u':  // SETITEMS
        return extend(&Pickled::entries, pop_marked());
      case 'R':   // REDUCE
      case 0x81:  // NEWOBJ
        return push({.kind = Kind::call, .items = pop_some(2)});
      case 0x92:  // NEWOBJ_EX
        return push({.kind = Kind::call, .items = pop_some(3)});
      case 'Q':  // BINPERSID
        return push({.kind = Kind::persistent, .items = pop_some(1)});
      case 0x93: {  // STACK_GLOBAL
        const std::vector<Pickled*> parts = pop_some(2);
        return push_global(parts[0]->text, parts[1]->text);
      }
      default:
        return false;
    }
  }

  bool keep_books(std::uint8_t opcode) {
    switch (opcode) {
      case 0x80:  // PROTO
      case 0x95:  // FRAME
        take(opcode == 0x80 ? 1 : 8);
        return true;
      case '(':  // MARK
        marks_.push_back(stack_.size());
        return true;
      case '0':  // POP
        pop();
        return true;
      case 'b': {  // BUILD
        const std::vector<Pickled*> parts = pop_some(2);
        parts[0]->state = parts[1];
        stack_.push_back(parts[0]);
        return true;
      }
      case '1':  // POP_MARK
        pop_marked();
        return true;
      case 'q':  // BINPUT
        return remember(take_number<std::uint8_t>());
      case 'r':  // LONG_BINPUT
        return remember(take_number<std::uint32_t>());
      case 0x94:  // MEMOIZE
        return remember(memo_.size());
      case 'h':  // BINGET
        return recall(take_number<std::uint8_t>());
      case 'j':  // LONG_BINGET
        return recall(take_number<std::uint32_t>());
      default:
        return false;
    }
  }

  void expect(bool ok) const { file_.expect(ok, "the pickle"); }

  bool push(Pickled object) {
    stack_.push_back(&objects_.emplace_back(std::move(object)));
    return true;
  }

  bool push_integer(std::int64_t number) { return push({.kind = Kind::integer, .number = number}); }

  bool push_other(std::uint64_t bytes) {
    expect(bytes <= end_ - at_);
    at_ += bytes;
    return push({});
  }

  bool push_long(std::size_t bytes) {
    if (bytes > 8) {
      return push_other(bytes);
    }
    std::string digits = take(bytes);
    digits.resize(8, bytes > 0 && static_cast<unsigned char>(digits.back()) >= 0x80 ? '\xff' : '\0');
    return push_integer(number_at<std::int64_t>(digits));
  }

  bool push_text(std::uint64_t bytes) {
    charge(bytes);
    return push({.kind = Kind::text, .text = take(bytes)});
  }

  bool push_global(const std::string& module, const std::string& name) {
    charge(module.size() + name.size());
    return push({.kind = Kind::global, .text = module + "." + name});
  }

  void charge(std::uint64_t bytes) {
    expect(bytes <= kMaxTextBytes - text_bytes_);
    text_bytes_ += bytes;
  }

  bool extend(std::vector<Pickled*> Pickled::* list, const std::vector<Pickled*>& more) {
    expect(!stack_.empty() && (list == &Pickled::items || more.size() % 2 == 0));
    (stack_.back()->*list).insert((stack_.back()->*list).end(), more.begin(), more.end());
    return true;
  }

  bool remember(std::uint64_t key) {
    expect(!stack_.empty());
    memo_[key] = stack_.back();
    return true;
  }

  bool recall(std::uint64_t key) {
    expect(memo_.contains(key));
    stack_.push_back(memo_.at(key));
    return true;
  }

  Pickled* pop() { return pop_some(1).front(); }

  std::vector<Pickled*> pop_some(std::size_t count) {
    expect(count <= stack_.size());
    std::vector<Pickled*> top(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return top;
  }

  std::vector<Pickled*> pop_marked() {
    expect(!marks_.empty() && marks_.back() <= stack_.size());
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop_some(stack_.size() - mark);
  }

  std::string take(std::uint64_t count) {
    expect(count <= end_ - at_);
    if (at_ < buffered_from_ || at_ + count > buffered_from_ + buffer_.size()) {
      buffer_ = file_.read(at_, std::min(end_ - at_, count + 65536), "the pickle");
      buffered_from_ = at_;
    }
    return buffer_.substr(std::exchange(at_, at_ + count) - buffered_from_, count);
  }

  template <class T>
  T take_number() {
    return number_at<T>(take(sizeof(T)));
  }

  std::string take_line() {
    std::string line;
    for (char next = take_number<char>(); next != '\n'; next = take_number<char>()) {
      line += next;
      expect(line.size() < 4096);
    }
    return line;
  }

  const InputFile& file_;
  std::uint64_t at_;
  std::uint64_t end_;
  std::string buffer_;
  std::uint64_t buffered_from_ = 0;
  std::int64_t operations_ = 0;
  std::uint64_t text_bytes_ = 0;
  std::deque<Pickled> objects_;
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, Pickled*> memo_;
};

}  // namespace etude::detail
