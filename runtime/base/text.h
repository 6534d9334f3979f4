/* Short phrases for messages. They are returned by value: dt_shape_text(2, shape).chars. */
#ifndef DT_BASE_TEXT_H
#define DT_BASE_TEXT_H

#include <stdint.h>

typedef struct dt_text {
    char chars[400];
} dt_text;

/* What does not fit is replaced by "...". */
void dt_text_add(dt_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* "[5, 3]" */
dt_text dt_shape_text(int ndim, const int64_t *shape);

/* "12 B", "1.5 KiB", "64 MiB" */
dt_text dt_bytes_text(double bytes);

#endif
