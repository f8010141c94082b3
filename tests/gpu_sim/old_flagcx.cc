// FlagCX up to 0.12, whose flagcxGetUniqueId has the same name as later, and another parameter.
#include <cstdlib>

extern "C" int flagcxGetUniqueId(void**) { std::abort(); }
