#include <cstring>
#include <stdexcept>
#include <string>

#include "common/core/kernel.h"

namespace cvops {
namespace {

[[noreturn]] void reject_option(const char* name) {
  reject(("the launcher's " + std::string(name) + " is not the kernel's; rebuild cvops").c_str());
}

}  // namespace

void reject(const char* message) { throw std::invalid_argument(message); }
void fail(const char* message) { throw std::runtime_error(message); }

Options::Entry& Options::add() {
  if (count_ == kMostOptions) reject("too many options");
  return entries_[count_++];
}

const Options::Entry* Options::find(const char* name) const {
  for (const Entry* entry = entries_; entry < entries_ + count_; ++entry) {
    if (std::strcmp(entry->name, name) == 0) return entry;
  }
  return nullptr;
}

double Options::number(const char* name, int index) const {
  const Entry* entry = find(name);
  if (!entry || index >= entry->length) reject_option(name);
  return entry->numbers[index];
}

double Options::number_or(const char* name, double otherwise) const {
  return find(name) ? number(name) : otherwise;
}

int Options::choice(const char* name, std::initializer_list<const char*> choices) const {
  const char* text = find(name) ? find(name)->text : nullptr;
  for (size_t i = 0; text && i < choices.size(); ++i) {
    if (std::strcmp(choices.begin()[i], text) == 0) return i;
  }
  reject_option(name);
}

}  // namespace cvops
