#pragma once

#include <cstddef>

namespace acme {

template <typename T>
void saturate_all(const T* x, T* y, size_t count, T top);

}
