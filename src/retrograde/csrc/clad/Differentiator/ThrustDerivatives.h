// retrograde has the built-in derivatives within itself.
#include "Differentiator.h"
