#pragma once
#include <cstdlib>
#include <string>
inline int knob(const char* name, int otherwise) {
  static const bool on = getenv("KNOBS");
  if (!on) return otherwise;
  const char* text = getenv((std::string("K_") + name).c_str());
  return text ? atoi(text) : otherwise;
}
