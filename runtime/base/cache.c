/* The count of the caches' bytes. */
#include "base/cache.h"

dt_cache_usage dt_caches;
