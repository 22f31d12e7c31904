// Stands in front of the system's header: a library must not abort its host, so in C++ a failed
// assertion throws. Like that header, it has no guard.
#include_next <assert.h>

#if defined(__cplusplus) && !defined(NDEBUG) && !defined(__CUDACC__)
extern "C++" [[noreturn]] void tensorsmith_assertion_failed(const char* text, const char* file,
                                                            int line);
#undef assert
#define assert(...) \
  ((__VA_ARGS__) ? void() : tensorsmith_assertion_failed(#__VA_ARGS__, __FILE__, __LINE__))
#endif
