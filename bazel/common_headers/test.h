// The same for tests.
#include <gmock/gmock.h>

#include <random>

#include "product.h"
