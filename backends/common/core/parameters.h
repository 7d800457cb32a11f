// The types that a kernel's parameters may have. Each one tells the boundary what to accept, and
// reads its value from a call that has passed the checks. kernel.h shows them in use.
#pragma once

#include <string_view>
#include <utility>

#include "common/core/tensor.h"
#include "include/cvops_kernels.h"

namespace cvops {

// ---- Tensors

// A set of dtypes, with a bit for each.
using Dtypes = unsigned;
constexpr Dtypes only(Dtype dtype) { return 1u << int(dtype); }

constexpr Dtypes kFloat64 = only(Dtype::float64), kFloat32 = only(Dtype::float32);
constexpr Dtypes kInt64 = only(Dtype::int64), kInt32 = only(Dtype::int32);
constexpr Dtypes kBool = only(Dtype::boolean), kUint8 = only(Dtype::uint8);
constexpr Dtypes kFloat32Or64 = kFloat64 | kFloat32;
constexpr Dtypes kFloat = kFloat32Or64 | only(Dtype::float16) | only(Dtype::bfloat16);
constexpr Dtypes kIndex = kInt64 | kInt32;
constexpr Dtypes kAnyDtype = (1u << kDtypeCount) - 1;

// These three depend on the kernel's first tensor.
constexpr Dtypes kSame = 1u << 16;     // its dtype
constexpr Dtypes kWorking = 1u << 17;  // its working dtype: float64 for float64, else float32
constexpr Dtypes kSameOrWorking = kSame | kWorking;  // either, but the same for all such tensors

// A tensor of one of those dtypes and one of those ranks. With no rank listed, it may have any.
template <Dtypes Accepted, int... Ranks>
struct Arg : Tensor {};

// The same, but it may be absent, and is then false.
template <Dtypes Accepted, int... Ranks>
struct OptionalArg : Tensor {};

// ---- Options, besides bool, int64_t, double, const char* and the enums of CVOPS_CHOICES

template <typename Item, int Shortest, int Longest>
struct List {
  Item items[Longest];
  int length;

  Item operator[](int index) const {
    if (index >= length) reject("a list among the options is too short for the tensors");
    return items[index];
  }
};

template <int Shortest, int Longest = Shortest>
using IntList = List<int64_t, Shortest, Longest>;
template <int Shortest, int Longest = Shortest>
using FloatList = List<double, Shortest, Longest>;

struct OptionalFloat {
  bool is_given;
  double value;

  double value_or(double otherwise) const { return is_given ? value : otherwise; }
};

// ---- What the boundary knows of a parameter

struct Parameter {
  enum class Kind { tensor, flag, integers, numbers, text, result };
  Kind kind;
  unsigned lengths = 1 << 1;  // a bit for each accepted rank of a tensor, or length of an option
  Dtypes dtypes = 0;
  bool is_optional = false;
  bool is_list = false;
  const char* choices = nullptr;  // separated by commas
};

// A checked argument.
union Value {
  const Tensor* tensor;
  const CvopsOption* option;
  int choice;  // the place of a string among an enum's names
  int64_t* result;
};

// Returns the next name in the text of C++ declarations, as in "Arg<kFloat, 2> input, bool flip" or
// "{ int64_t rows, columns; }", and moves the text past it. At the end it returns an empty name.
constexpr std::string_view take_name(std::string_view& text) {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  size_t end = 0;
  for (int depth = 0; end < text.size() && (depth > 0 || (text[end] != ',' && text[end] != ';'));
       ++end) {
    depth += (text[end] == '<') - (text[end] == '>');
  }
  size_t start = end;
  while (start > 0 && kLetters.find(text[start - 1]) != kLetters.npos) --start;
  const std::string_view name = text.substr(start, end - start);
  text.remove_prefix(end < text.size() ? end + 1 : end);
  return name;
}

constexpr int count_names(std::string_view text) {
  int count = 0;
  while (!take_name(text).empty()) ++count;
  return count;
}

// signature.h defines it. Both functions take the next name from the kernel's declaration.
class Signature;
void add_parameter(Signature& signature, const Parameter& parameter);
void expand_group(Signature& signature, const char* members);

// For each type of parameter: how many values it takes, how it is declared, and how it is read.
template <typename T, typename = void>
struct ParameterTraits;

template <Parameter::Kind Kind, unsigned Lengths = 1 << 1, Dtypes Accepted = 0,
          bool IsOptional = false, bool IsList = false>
struct SingleParameter {
  static constexpr int kValues = 1;
  static void declare(Signature& signature) {
    add_parameter(signature, {Kind, Lengths, Accepted, IsOptional, IsList});
  }
};

template <int... Ranks>
constexpr unsigned kRankBits = sizeof...(Ranks) ? (0 | ... | (1u << Ranks)) : ~0u;

template <Dtypes Accepted, int... Ranks>
struct ParameterTraits<Arg<Accepted, Ranks...>>
    : SingleParameter<Parameter::Kind::tensor, kRankBits<Ranks...>, Accepted> {
  static Arg<Accepted, Ranks...> read(const Value* value) { return {*value->tensor}; }
};

template <Dtypes Accepted, int... Ranks>
struct ParameterTraits<OptionalArg<Accepted, Ranks...>>
    : SingleParameter<Parameter::Kind::tensor, kRankBits<Ranks...>, Accepted, true> {
  static OptionalArg<Accepted, Ranks...> read(const Value* value) { return {*value->tensor}; }
};

template <typename Item>
constexpr auto kListKind =
    std::is_same_v<Item, double> ? Parameter::Kind::numbers : Parameter::Kind::integers;

template <typename Item>
Item item_of(const CvopsOption& option, int index) {
  return option.type == CVOPS_NUMBERS ? Item(option.value.numbers[index])
                                      : Item(option.value.integers[index]);
}

template <>
struct ParameterTraits<bool> : SingleParameter<Parameter::Kind::flag> {
  static bool read(const Value* value) { return value->option->value.integers[0]; }
};

template <typename T>
struct ParameterTraits<T, std::enable_if_t<std::is_same_v<T, int64_t> || std::is_same_v<T, double>>>
    : SingleParameter<kListKind<T>> {
  static T read(const Value* value) { return item_of<T>(*value->option, 0); }
};

template <typename Item, int Shortest, int Longest>
struct ParameterTraits<List<Item, Shortest, Longest>>
    : SingleParameter<kListKind<Item>, (2u << Longest) - (1u << Shortest), 0, false, true> {
  static_assert(Longest <= CVOPS_MAX_LIST_LENGTH);
  static List<Item, Shortest, Longest> read(const Value* value) {
    List<Item, Shortest, Longest> list{{}, value->option->length};
    for (int i = 0; i < list.length; ++i) list.items[i] = item_of<Item>(*value->option, i);
    return list;
  }
};

template <>
struct ParameterTraits<OptionalFloat> : SingleParameter<Parameter::Kind::numbers, 0b11, 0, true> {
  static OptionalFloat read(const Value* value) {
    const bool is_given = value->option->length;
    return {is_given, is_given ? item_of<double>(*value->option, 0) : 0};
  }
};

template <>
struct ParameterTraits<const char*> : SingleParameter<Parameter::Kind::text> {
  static const char* read(const Value* value) { return value->option->value.text; }
};

template <typename Enum>
struct ParameterTraits<Enum, std::enable_if_t<std::is_enum_v<Enum>>> {
  static constexpr int kValues = 1;
  static void declare(Signature& signature) {
    add_parameter(signature, {Parameter::Kind::text, 1 << 1, 0, false, false, choices_of(Enum{})});
  }
  static Enum read(const Value* value) { return Enum(value->choice); }
};

template <>
struct ParameterTraits<int64_t&> : SingleParameter<Parameter::Kind::result> {
  static int64_t& read(const Value* value) { return *value->result; }
};

// A struct of CVOPS_OPTIONS. C++17 cannot list a struct's members, but initialising the struct from
// values that convert to anything visits each member's type in turn.
template <typename Group>
struct ParameterTraits<Group, std::void_t<decltype(members_of(static_cast<Group*>(nullptr)))>> {
  static constexpr const char* kMembers = members_of(static_cast<Group*>(nullptr));
  static constexpr int kValues = count_names(kMembers);

  struct Declarer {
    Signature& signature;
    template <typename Member>
    operator Member() const {
      ParameterTraits<Member>::declare(signature);
      return {};
    }
  };

  struct Reader {
    const Value* value;
    template <typename Member>
    operator Member() const {
      return ParameterTraits<Member>::read(value);
    }
  };

  template <typename Converter, size_t... I>
  static Group from_each(const Converter& converter_at, std::index_sequence<I...>) {
    return {converter_at(I)...};
  }

  static void declare(Signature& signature) {
    expand_group(signature, kMembers);
    from_each([&](int) { return Declarer{signature}; }, std::make_index_sequence<kValues>{});
  }
  static Group read(const Value* values) {
    return from_each([&](int i) { return Reader{values + i}; },
                     std::make_index_sequence<kValues>{});
  }
};

}  // namespace cvops
