// On macOS, these give each binary a `new` and `delete` that no other binary shares. PyPI's Clang
// links its own C++ library statically, but exports that library's operators. The loader would then
// replace them with the system's, whose std::bad_alloc no handler here would recognise.
#ifdef __APPLE__

#include <cstdlib>
#include <new>

void* operator new(size_t bytes) {
  if (void* data = std::malloc(bytes ? bytes : 1)) return data;
  throw std::bad_alloc();
}
void* operator new[](size_t bytes) { return operator new(bytes); }
void operator delete(void* data) noexcept { std::free(data); }
void operator delete[](void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }
void operator delete[](void* data, size_t) noexcept { std::free(data); }

void* operator new(size_t bytes, std::align_val_t alignment) {
  void* data;
  if (posix_memalign(&data, size_t(alignment), bytes) == 0) return data;
  throw std::bad_alloc();
}
void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
void operator delete(void* data, size_t, std::align_val_t) noexcept { std::free(data); }

// The compiler declares these operators as visible, and no attribute can change that.
asm(".irp name, Znwm, Znam, ZdlPv, ZdaPv, ZdlPvm, ZdaPvm, "
    "ZnwmSt11align_val_t, ZdlPvSt11align_val_t, ZdlPvmSt11align_val_t\n"
    ".private_extern __\\name\n"
    ".endr");

#endif
