/* Short phrases for messages. */
#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void dt_text_add(dt_text *text, const char *format, ...) {
    size_t used = strlen(text->chars);
    size_t room = sizeof text->chars - used;
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(text->chars + used, room, format, arguments);
    va_end(arguments);
    if (wanted > 0 && (size_t)wanted >= room) {
        memcpy(text->chars + sizeof text->chars - sizeof "...", "...", sizeof "...");
    }
}

dt_text dt_shape_text(int ndim, const int64_t *shape) {
    dt_text text = {"["};
    for (int d = 0; d < ndim; d++) {
        dt_text_add(&text, "%s%" PRId64, d ? ", " : "", shape[d]);
    }
    dt_text_add(&text, "]");
    return text;
}

dt_text dt_bytes_text(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = 0;
    while (bytes >= 1024 && unit < 6) {
        bytes /= 1024;
        unit++;
    }
    dt_text text = {""};
    dt_text_add(&text, "%.4g %s", bytes, units[unit]);
    return text;
}
