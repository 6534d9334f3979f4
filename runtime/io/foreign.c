/* Recognising the files that people pass by mistake. */
#include "io/foreign.h"

#include <string.h>

#include "base/numbers.h"

static const struct {
    const char *start;
    const char *kind;
    const char *advice;
} kinds[] = {
    {"version https://git-lfs", "a Git LFS pointer", "; fetch the data with \"git lfs pull\""},
    {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or an .npz file",
     "; convert it in Python"},
    {"\x93NUMPY", "an .npy file", ""},
    {"GGUF", "a GGUF file", ""},
    {"\x89HDF", "an HDF5 file", ""},
    {"\x1f\x8b\x08", "a gzip file", "; unpack it first"},
    {"<!DOCTYPE", "a web page", "; the download may have failed"},
    {"<!doctype", "a web page", "; the download may have failed"},
    {"<html", "a web page", "; the download may have failed"},
};

/* The opcode PROTO, a protocol from 2 to 5, and another opcode. */
static bool is_pickle(const char *start, size_t bytes) {
    return bytes >= 3 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && start[2] != 0;
}

dt_status dt_refuse_foreign(const char *start, size_t bytes, const char *expected) {
    if (bytes == 0) {
        return dt_bad_file("the file is empty");
    }
    for (int i = 0; i < DT_COUNT(kinds); i++) {
        size_t length = strlen(kinds[i].start);
        if (bytes >= length && memcmp(start, kinds[i].start, length) == 0) {
            return dt_bad_file("this is %s, not %s%s", kinds[i].kind, expected, kinds[i].advice);
        }
    }
    if (is_pickle(start, bytes)) {
        return dt_bad_file("this is a Python pickle, not %s; convert it in Python", expected);
    }
    return DT_OK;
}
