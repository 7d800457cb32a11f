#pragma once
#include <cstdlib>
inline int knob(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}
