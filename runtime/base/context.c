/* The one context of the process. */
#include "base/context.h"

dt_runtime_context dt_context;
